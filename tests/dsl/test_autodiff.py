"""What the derivative and batching transforms promise, beyond each op's own rule."""

import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_allclose

import hostler as hl
from hostler.ir import ops
from hostler.transforms.simplify import simplify


def summed(function):
    return hl.grad(lambda *xs: hl.sum(function(*xs)))


def root_or_zero(x):
    return hl.cond(x > 0, hl.sqrt, hl.zeros_like, x)


EDGES = {
    "branch not taken": (hl.vmap(root_or_zero), [-1, 4], [0, 0.25]),
    "where not taken": (lambda x: hl.where(x > 0, x * hl.log(x), 0), [0, -1, 1], [0, 0, 1]),
    "power at 0": (lambda x: x ** hl.arange(4.0), 0, 1),
    "power by integers at 0": (lambda x: x ** hl.arange(4), 0, 1),
    "zero in a product": (hl.prod, [5, 0, 2], [0, 10, 0]),
    "tie of two": (lambda x: hl.maximum(x[0], x[1]), [5, 5], [0.5, 0.5]),
    "tie in a reduction": (hl.max, [1, 5, 5], [0, 0.5, 0.5]),
    "repeated indices": (lambda x: x[np.array([1, 1, 0])] * hl.asarray([2, 3, 4]), [7, 8], [4, 5]),
    "clamped index": (lambda x: x.at[5].get(mode="clip"), [1, 2], [0, 1]),
    "empty target": (
        lambda u: hl.ops.scatter(hl.zeros(0, dtype=u.dtype), [[0]], u, [0], "add"),
        [3],
        [0],
    ),
    "the last write wins": (
        lambda u: hl.zeros(2, dtype=u.dtype).at[np.array([1, 1])].set(u),
        [3, 4],
        [0, 1],
    ),
    "scan of no steps": (lambda x: hl.scan(lambda c, _: (hl.sqrt(c), None), x, length=0)[0], 0, 1),
    "while of no steps": (lambda x: hl.while_loop(lambda c: c > 0, hl.sqrt, x), 0, 1),
    "unused output": (lambda x: hl.scan(lambda c, _: (2 * c, hl.sqrt(c)), x, length=2)[0], 0, 4),
}


@pytest.mark.parametrize("name", EDGES)
def test_gradients_at_edge_values(name):
    function, x, expected = EDGES[name]
    assert_allclose(summed(function)(np.array(x, float)), expected)


def power_by_loop(x, count, checkpoints=32):
    def step(state):
        return state[0] + 1, state[1] * x

    return hl.while_loop(lambda state: state[0] < count, step, (0, 1.0), checkpoints=checkpoints)[1]


@pytest.mark.parametrize("dtype", [hl.float16, hl.float32, hl.float64])
def test_a_loop_gradient_keeps_the_dtype(dtype):
    gradient = hl.grad(power_by_loop)(hl.asarray(2, dtype=dtype), 3)
    assert (gradient.dtype, float(gradient)) == (dtype, 12)


@pytest.mark.parametrize("checkpoints", [1, 2, 5, 32, 2000])
def test_while_gradients_are_right_for_any_length_and_any_stack(checkpoints):
    gradient = hl.jit(hl.grad(lambda x, count: power_by_loop(x, count, checkpoints)))
    for count in (0, 1, 2, 5, 6, 32, 33, 34, 100, 1000):
        assert float(gradient(np.float64(1.001), count)) == pytest.approx(
            count * 1.001 ** (count - 1), rel=1e-12
        )


def test_more_checkpoints_take_more_memory_and_more_steps_do_not():
    def temporary_bytes(count, checkpoints):
        gradient = hl.jit(
            summed(
                lambda x: hl.while_loop(
                    lambda c: c[0] < count,
                    lambda c: (c[0] + 1, hl.sin(c[1])),
                    (0, x),
                    checkpoints=checkpoints,
                )[1]
            )
        )
        return gradient.explain(np.ones(10_000, np.float32)).temporary_bytes

    assert temporary_bytes(1000, 4) == temporary_bytes(100_000, 4) < temporary_bytes(1000, 32) / 2


def test_each_lane_takes_its_own_steps_and_shared_weights_get_no_nan():
    counts, x = np.int32([0, 3, 7]), np.array([1.5, -2.0, 1.1])
    expected = counts * x ** (counts - 1.0)
    assert_allclose(hl.vmap(hl.grad(power_by_loop))(x, counts), expected)
    assert_allclose(summed(hl.vmap(power_by_loop))(x, counts), expected)
    scaled_root = hl.vmap(
        lambda w, x: root_or_zero(w * x) + hl.cond(x > 0, lambda: hl.sqrt(w * x), lambda: 0.0),
        (None, 0),
    )
    assert_allclose(
        [summed(scaled_root)(1.0, hl.asarray(lanes)) for lanes in ([-1.0, 4], [-1.0, -4])], [2, 0]
    )


def test_a_loop_in_a_branch_does_not_run_for_the_other_lanes():
    def steps_to_zero(n):
        return hl.cond(
            n >= 0,
            lambda: hl.while_loop(lambda c: c[0] != 0, lambda c: (c[0] - 1, c[1] + 2), (n, 0))[1],
            lambda: -1,
        )

    assert hl.vmap(steps_to_zero)(np.float64([3, -0.5, 0])).tolist() == [6, -1, 0]


def test_transforms_compose_to_third_order_through_a_loop():
    def f(x):
        return power_by_loop(x, 5, checkpoints=2)

    x = np.float64(1.5)
    assert_allclose(hl.grad(hl.jit(hl.jacfwd(hl.grad(f))))(x), 60 * x**2)
    assert_allclose(hl.vmap(hl.grad(hl.grad(f)))(np.array([x, 2])), [20 * x**3, 160])


@dataclasses.dataclass
class Layer:
    w: object
    b: object


def test_trees_argnums_and_aux(rng):
    w, b, x = rng.normal(size=(2, 3)), rng.normal(size=2), rng.normal(size=3)

    def loss(layer, mode, x, *, scale):
        y = layer.w @ x + layer.b
        return scale * (y**2).sum() / 2, {mode: y}

    (value, aux), (by_layer, by_x) = hl.value_and_grad(loss, (0, -1), has_aux=True)(
        Layer(w, b), "train", x, scale=2
    )
    y = w @ x + b
    for actual, expected in [
        (value, y @ y),
        (aux["train"], y),
        (by_layer.w, 2 * np.outer(y, x)),
        (by_layer.b, 2 * y),
        (by_x, 2 * y @ w),
    ]:
        assert_allclose(actual, expected)


@pytest.mark.parametrize("jacobian", [hl.jacfwd, hl.jacrev])
def test_jacobians_of_trees_put_output_axes_first(rng, jacobian):
    w, x = rng.normal(size=(2, 3)), rng.normal(size=3)
    found = jacobian(lambda p: {"y": p["w"] @ p["x"], "s": p["x"].sum()})({"w": w, "x": x})
    assert_allclose(found["y"]["x"], w)
    assert_allclose(found["y"]["w"], np.eye(2)[:, :, None] * x)
    assert_allclose(found["s"]["w"], np.zeros((2, 3)), strict=True)
    assert_allclose(hl.hessian(lambda x: ((w @ x) ** 2).sum())(x), 2 * w.T @ w)


def test_complex_gradients_are_plain_transposes():
    z = np.complex128(1 + 2j)
    assert_allclose(hl.grad(hl.sin, holomorphic=True)(z), np.cos(z))
    assert_allclose(hl.grad(lambda z: hl.abs(z) ** 2)(z), 2 * np.conj(z))


def count(op_class, function, *specs):
    return sum(
        isinstance(node.op, op_class) for node in simplify(hl.trace(function, *specs)).walk()
    )


def test_an_argument_that_is_not_differentiated_costs_nothing():
    def loss(w, x):
        return hl.tanh(hl.cond(x[0, 0] > 0, lambda: x @ w, lambda: x)).sum()

    specs = "f32[3,3]", "f32[5,3]"
    assert [count(ops.DotGeneral, hl.grad(loss, which), *specs) for which in (0, (0, 1))] == [2, 3]


def test_a_scan_saves_only_what_its_backward_pass_reads():
    def stacked_results(body):
        gradient = summed(lambda x: hl.scan(lambda c, _: (body(c), None), x, length=9)[0])
        scans = [
            n for n in simplify(hl.trace(gradient, "f32[4]")).walk() if isinstance(n.op, ops.Scan)
        ]
        return sum(len(node.results) - node.op.carry_count for node in scans)

    def deep(c):
        return hl.sin(hl.sin(hl.sin(c)))

    bodies = [lambda c: 2 * c + 1, lambda c: hl.exp(2 * c + 1) + 3, deep, hl.checkpoint(deep)]
    assert list(map(stacked_results, bodies)) == [0, 1, 3, 1]


@pytest.mark.parametrize("reverse", [False, True])
def test_a_recurrence_stacks_its_states_once(reverse):
    def gradient(w, xs):
        def states(w):
            return hl.scan(lambda h, x: (hl.tanh(h * w + x),) * 2, w, xs, reverse=reverse)[1].sum()

        return hl.grad(states)(w), hl.jacfwd(states)(w)

    nodes = simplify(hl.trace(lambda *a: gradient(*a)[0], "f64[]", "f64[5]")).nodes
    forward = next(node for node in nodes if isinstance(node.op, ops.Scan))
    assert len(forward.results) - forward.op.carry_count == 1
    exported = hl.load(hl.export(gradient, "f64[]", "f64[n]"))
    for length in (0, 1, 5):
        assert_allclose(*exported(np.float64(0.7), np.linspace(-1, 1, length)))


def test_checkpoint_changes_no_derivative():
    def f(x):
        return hl.sin(x * hl.sin(x))

    for transform in (hl.grad, hl.jacfwd, hl.hessian):
        assert_allclose(transform(hl.checkpoint(f))(np.float64(0.7)), transform(f)(np.float64(0.7)))


def test_stop_gradient_holds_a_tree_still():
    assert float(hl.grad(lambda x: x * hl.stop_gradient({"x": x})["x"])(3.0)) == 3


@hl.custom_jvp
def softplus(x):
    return hl.log(1 + hl.exp(x))


@softplus.defjvp
def _(primals, tangents):
    return softplus(*primals), tangents[0] / (1 + hl.exp(-primals[0]))


@hl.custom_vjp
def doubled_slope(x, scale):
    return hl.sin(x) * scale


doubled_slope.defvjp(
    lambda x, scale: (doubled_slope(x, scale), (x, scale)),
    lambda saved, ct: (2 * ct * hl.cos(saved[0]) * saved[1], ct * hl.sin(saved[0])),
)


def test_a_custom_jvp_serves_both_modes_under_every_transform():
    x = np.array([-1.0, 0.5, 1000.0])
    logistic = 1 / (1 + np.exp(-x))

    def in_a_loop(x):
        return hl.scan(lambda _, v: (None, softplus(v)), None, x)[1]

    assert_allclose(summed(hl.jit(hl.vmap(softplus)))(x), logistic)
    assert_allclose(hl.load(hl.export(summed(in_a_loop), "f64[n]"))(x), logistic)
    assert_allclose(hl.vmap(hl.hessian(softplus))(x), logistic * (1 - logistic), atol=1e-15)


def test_a_custom_vjp_serves_both_modes_under_every_transform():
    x, scale = np.array([0.3, 1.2]), np.float64(3)
    by_x, by_scale = hl.grad(lambda *a: hl.vmap(doubled_slope, (0, None))(*a).sum(), (0, 1))(
        x, scale
    )
    assert_allclose([*by_x, by_scale], [*6 * np.cos(x), np.sin(x).sum()])
    assert_allclose(hl.jacfwd(doubled_slope)(x[0], scale), 6 * np.cos(x[0]))
    assert_allclose(hl.hessian(doubled_slope)(x[0], scale), -6 * np.sin(x[0]))


def test_a_rule_may_close_over_traced_values_and_take_python_ones():
    def clipped_gradient(x, limit):
        @hl.custom_vjp
        def identity(x):
            return x

        identity.defvjp(lambda x: (x, None), lambda _, ct: (hl.clip(ct, -limit, limit),))
        return identity(x) ** 2

    assert hl.jit(hl.vmap(hl.grad(clipped_gradient)))(np.ones(2), np.array([0.5, 9])).tolist() == [
        0.5,
        2,
    ]
    applied = hl.custom_jvp(lambda f, x: f(x), nondiff_argnums=(0,))
    applied.defjvp(lambda f, primals, tangents: (f(*primals), 5 * tangents[0]))
    assert float(hl.grad(lambda x: applied(hl.sin, x))(1.0)) == 5


def test_vmap_axes_keywords_and_nesting(rng):
    a, b = rng.normal(size=(3, 4)), rng.normal(size=(5, 3))
    outer = hl.vmap(hl.vmap(hl.vecdot, (1, None)), (None, 0), 1)
    assert_allclose(outer(a, b), a.T @ b.T)
    function = hl.vmap(
        lambda p, *, k: (p["x"] * k, p["shared"]), ({"x": -1, "shared": None},), (0, None)
    )
    scaled, shared = function({"x": a, "shared": b}, k=np.arange(4.0))
    assert_allclose(scaled, a.T * np.arange(4)[:, None])
    assert_allclose(shared, b)


def closes_over_its_argument(x):
    inner = hl.custom_jvp(lambda y: x * y)
    inner.defjvp(lambda primals, tangents: (inner(*primals), x * tangents[0]))
    return inner(x)


BAD = {
    r"returns a scalar, and this one returns f32\[3\]": lambda: hl.grad(hl.sin)(hl.ones(3)),
    r"by 'n', which is i32\[\]": lambda: hl.grad(lambda n: n * 2.0)(3),
    r"real floating output, not i32": lambda: hl.grad(hl.argmax)(hl.ones(3)),
    r"'a' has 3, and 'b' has 4": lambda: hl.vmap(lambda a, b: a)(hl.ones(3), hl.ones(4)),
    r"axis 0 of 'a', which is f32\[\]": lambda: hl.vmap(lambda a: a)(1.0),
    r"differs between lanes": lambda: hl.vmap(hl.sin, out_axes=None)(hl.ones(3)),
    r"must be f32\[3\], not f32\[2\]": lambda: hl.jvp(hl.sin, (hl.ones(3),), (hl.ones(2),)),
    r"argnums 1, but 1 positional": lambda: hl.grad(hl.sin, 1)(1.0),
    r"must return \(output, aux\)": lambda: hl.grad(hl.sin, has_aux=True)(1.0),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_names_the_cause_and_the_users_line(message):
    with pytest.raises(hl.Error, match=message) as caught:
        BAD[message]()
    assert caught.value.location == (__file__, BAD[message].__code__.co_firstlineno)


def test_a_rule_that_misses_a_differentiated_value_is_refused():
    with pytest.raises(hl.TraceError, match="does not cover"):
        hl.grad(closes_over_its_argument)(2.0)


def test_a_loop_sums_the_gradient_of_a_narrow_float_in_float32():
    def scanned(w):
        return hl.scan(lambda c, _: (c + w[0] + w.sum(), None), w[1] * 0, length=1024)[0]

    def repeated(w):
        def step(c):
            return c[0] + 1, c[1] + w[c[0] * 0] + w.sum()

        return hl.while_loop(lambda c: c[0] < 1024, step, (0, w[1] * 0))[1]

    for f in (scanned, repeated):
        found = hl.grad(f)(hl.ones(2, dtype=hl.bfloat16))
        assert (found.dtype, found.tolist()) == (hl.bfloat16, [2048, 1024])


@pytest.mark.parametrize(("dtype", "x"), [(hl.float16, 300), (hl.float32, 1e30)])
def test_slopes_hold_where_a_square_would_overflow(dtype, x):
    large = hl.asarray(x, dtype=dtype)
    np.testing.assert_allclose(float(hl.grad(hl.asinh)(large)), 1 / x, rtol=2e-3)
    np.testing.assert_allclose(float(hl.grad(hl.atan2)(large, large)), 0.5 / x, rtol=2e-3)
    np.testing.assert_allclose(float(hl.grad(hl.atan2)(1 / large, 1 / large)), x / 2, rtol=2e-3)
