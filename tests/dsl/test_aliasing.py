"""Assignment changes one array: never an argument, a result or what a derivative has saved."""

import numpy as np
import pytest

import hostler as hl


def scaled_by(w):
    f = hl.custom_jvp(lambda a: a * w)
    f.defjvp(lambda primals, tangents: (f(*primals), tangents[0] * w))
    return f


def scaled_in_reverse_by(w):
    f = hl.custom_vjp(lambda a: a * w)
    f.defvjp(lambda a: (f(a), None), lambda _, cotangent: (cotangent * w,))
    return f


@pytest.mark.parametrize("make", [hl.asarray, np.asarray])
def test_the_result_of_stop_gradient_is_an_array_of_its_own(make):
    x = make([1.0, 2.0])
    y = hl.stop_gradient({"x": x})["x"]
    y += 1
    assert (x.tolist(), y.tolist()) == ([1, 2], [2, 3])


@pytest.mark.parametrize("wrap", [hl.checkpoint, hl.custom_jvp, hl.custom_vjp])
def test_a_wrapped_function_assigns_to_its_own_arguments_eagerly_as_under_jit(wrap):
    def bump(x):
        x += 1
        return x

    def both(x):
        return wrap(bump)(x), x

    for run in (both, hl.jit(both)):
        assert [y.tolist() for y in run(hl.asarray([1.0, 2.0]))] == [[2, 3], [1, 2]]


def test_a_pullback_outlives_assignments_to_the_primal_and_the_output():
    x = hl.asarray([0.0, 1.0])
    y, pullback = hl.vjp(hl.exp, x)
    x[0] = 9
    y += 5
    np.testing.assert_allclose(pullback(hl.ones(2))[0], np.exp([0, 1]), rtol=1e-6)


@pytest.mark.parametrize("scale", [scaled_by, scaled_in_reverse_by])
def test_a_rule_reads_a_captured_array_as_it_was_at_the_call(scale):
    def loss(x):
        w = np.full(3, 2, np.float32)
        y = scale(w)(x)
        w *= 5
        return (y * y).sum()

    assert hl.grad(loss)(hl.ones(3)).tolist() == [8, 8, 8]
    assert hl.hessian(loss)(hl.ones(3)).tolist() == (8 * np.eye(3)).tolist()


@pytest.mark.parametrize("scale", [scaled_by, scaled_in_reverse_by])
def test_a_rule_uses_the_weight_that_its_function_captured(scale):
    w = hl.arange(2000.0)
    artifact = hl.export(hl.grad(lambda x: (scale(w)(x) ** 2).sum()), "f32[2000]")
    assert len(artifact.weights) == 1
    assert 'dense<"0x' not in artifact.mlir() and "dense_resource" not in artifact.mlir()


def test_arguments_that_are_not_differentiated_go_by_number_or_by_name():
    for option in ({"nondiff_argnums": 1}, {"nondiff_argnames": ["how"]}):
        f = hl.custom_jvp(lambda x, how: x, **option)
        f.defjvp(lambda how, primals, tangents: (primals[0], tangents[0] * len(how)))
        assert hl.grad(f, np.int64(0))(1.0, "abc") == 3
    with pytest.raises(hl.ArgumentError, match="nondiff_argnums"):
        hl.grad(hl.custom_vjp(hl.sin, nondiff_argnums=(3,)))(1.0)
    with pytest.raises(hl.ArgumentError, match="static_argnums"):
        hl.checkpoint(hl.sin, static_argnums=1)(1.0)
    with pytest.raises(hl.DTypeError, match="argnums"):
        hl.grad(hl.sin, argnums=None)(1.0)


def test_a_rule_sees_its_variables_as_they_were_at_the_call():
    def layers(x):
        for k in (2.0, 3.0):
            f = hl.custom_vjp(lambda v: v * k)  # noqa: B023
            f.defvjp(lambda v: (f(v), None), lambda _, cotangent: (cotangent * k,))  # noqa: B023
            x = f(x)
        return x

    assert hl.value_and_grad(layers)(1.0) == (6, 6)
    assert hl.hessian(lambda x: layers(x) ** 2)(1.0) == 72


def test_an_argument_that_a_rule_would_not_get_is_refused():
    with pytest.raises(hl.ArgumentError, match="'scale'"):
        hl.custom_vjp(lambda x, *, scale=2.0: x * scale)(1.0, scale=5.0)
    with pytest.raises(hl.ArgumentError, match="defjvp"):
        hl.custom_jvp(lambda x, n: x * n, nondiff_argnums=1).defjvps(lambda t, y, x, n: t * n)
