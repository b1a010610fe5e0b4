"""Assignment changes one array: never an argument, a result or what a derivative has saved."""

import operator
import subprocess
import sys
import types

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
    assert y[0] == 6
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


def add_squares(total, x):
    total += x * x


def sum_of_squares(x, total):
    add_squares(total, x)
    return total.sum()


# Each gives the value of `function(x, total)`, where it is not traced on `total`.
AS_AN_ARGUMENT = {
    "grad": lambda function, x, total: hl.value_and_grad(function)(x, total)[0],
    "a keyword": lambda function, x, total: hl.value_and_grad(function)(x, total=total)[0],
    "hessian": lambda function, x, total: hl.hessian(function)(x, total)[0, 0] * 2.5,
    "vmap": lambda function, x, total: hl.vmap(function, (0, None))(x[None], total)[0],
    "checkpoint": lambda function, x, total: hl.checkpoint(function)(x, total),
    "cond": lambda function, x, total: hl.cond(True, function, function, x, total),
}
IN_A_CLOSURE = {
    "grad": lambda function, x: hl.value_and_grad(function)(x)[0],
    "jvp": lambda function, x: hl.jvp(function, (x,), (x,))[0],
    "vmap": lambda function, x: hl.vmap(function)(x[None])[0],
    "jit": lambda function, x: hl.jit(function)(x),
    "checkpoint": lambda function, x: hl.jit(hl.checkpoint(function))(x),
    "cond": lambda function, x: hl.cond(True, function, function, x),
    "scan": lambda function, x: hl.scan(lambda _, row: (None, function(row)), None, x[None])[1][0],
    "while_loop": lambda f, x: hl.while_loop(lambda y: y < 1, lambda _: f(x) + (x[0] - 1), 0.0),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("make", [hl.zeros, np.zeros])
@pytest.mark.parametrize("name", AS_AN_ARGUMENT)
def test_a_helper_changes_an_argument_that_is_not_transformed(name, make):
    def run(x, total):
        wrapped = AS_AN_ARGUMENT[name]
        return hl.jit(wrapped, static_argnums=0)(sum_of_squares, x, total)

    x, total = hl.asarray([1.0, 2.0]), make(2, "f4")
    assert float(run(x, total)) == 5
    if (name, make) != ("checkpoint", np.zeros):
        assert float(AS_AN_ARGUMENT[name](sum_of_squares, x, total)) == 5
    assert total.tolist() == [0, 0]


def test_a_function_assigns_to_elements_of_an_argument_that_is_not_differentiated():
    def loss(x, table):
        table[0] = x * x
        return table.sum()

    table = hl.ones(2)
    assert hl.value_and_grad(loss)(3.0, table) == (10, 6) and table.tolist() == [1, 1]


@pytest.mark.parametrize("name", IN_A_CLOSURE)
def test_a_change_to_an_array_from_outside_holds_within_the_function_and_warns(name):
    def run(x, total):
        return IN_A_CLOSURE[name](lambda x: sum_of_squares(x, total), x), total

    for outer in (run, hl.jit(run)):
        with pytest.warns(UserWarning, match="undone") as caught:
            value, total = outer(hl.asarray([1.0, 2.0]), hl.zeros(2))
        assert (float(value), total.tolist(), caught[0].filename) == (5, [0, 0], __file__)


def test_a_branch_returns_the_array_that_it_changed():
    total = hl.zeros(2)
    with pytest.warns(UserWarning, match="undone"):
        found = hl.cond(True, lambda: add_squares(total, 2) or total, lambda: total)
    assert (found.tolist(), total.tolist()) == ([4, 4], [0, 0])


def test_an_error_in_the_function_leaves_its_argument_whole():
    total = hl.zeros(2)
    with pytest.raises(ZeroDivisionError):
        hl.grad(lambda x, total: sum_of_squares(x, total) + 1 / 0)(hl.ones(2), total)
    assert total.tolist() == [0, 0]


def test_a_numpy_array_that_cannot_take_the_change_warns():
    with pytest.warns(UserWarning, match="does not change a NumPy array"):
        sum_of_squares(hl.ones(2), np.zeros(2))

    def add_twice(total, x):
        assert total.shape == x.shape
        total += x
        total += x * x

    with pytest.warns(UserWarning, match="is lost") as caught:
        add_twice(np.zeros(2), hl.ones(2))
    assert len(caught) == 2


@pytest.mark.filterwarnings("error")
def test_a_write_that_the_next_step_of_a_loop_reads_does_not_warn():
    def sums(x):
        total, found = x * 1, []
        while len(found) < 3:
            found.append(float(total[0]))
            total += x
        return found

    assert sums(hl.ones(2)) == [1, 2, 3]


@pytest.mark.parametrize(
    "statement",
    ["u[0][1] = 5", "u[0][1] += 5", "u.T[0] = 5", "u.reshape(-1)[0] = 5", "hl.ravel(u)[1:] = 5"],
)
def test_a_write_to_a_temporary_view_warns(statement):
    for run in (lambda f: f, hl.jit):
        with pytest.warns(UserWarning, match="temporary"):
            run(lambda u: exec(statement, {"u": u, "hl": hl}))(hl.zeros((2, 2)))


def add_to_each_row(u):
    for row in u:
        row += 1


def set_in_each_row(u):
    for row in u:
        row[0] = 1


def centre_each_row(u):
    for row in u:
        row -= row.mean()


def set_twice(u):
    row = u[0]
    row[1] = 5
    row[0] = 4


@pytest.mark.parametrize(
    "write",
    [add_to_each_row, set_in_each_row, centre_each_row, set_twice, lambda u: add_squares(u[0], 1)],
)
def test_a_write_to_a_row_that_nothing_reads_warns(write):
    with pytest.warns(UserWarning, match="temporary"):
        write(hl.zeros((2, 2)))


@pytest.mark.filterwarnings("error")
def test_a_write_to_an_array_that_its_holder_keeps_does_not_warn():
    def through(holder, items):
        holder.field[0] = 1
        items[0][1] = 2

    holder, rows = types.SimpleNamespace(field=hl.zeros(2)), [hl.zeros(2)]
    add_to_each_row(rows)
    set_in_each_row(rows)
    through(holder, rows)
    assert (holder.field.tolist(), rows[0].tolist()) == ([1, 0], [1, 2])


def test_the_first_assignment_of_a_process_warns_too():
    code = "import hostler as hl; u = hl.zeros((2, 2)); hl.ravel(u)[0] = 5"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "temporary" in done.stderr


@pytest.mark.filterwarnings("error")
def test_ordinary_assignments_do_not_warn():
    def program(x):
        held = types.SimpleNamespace(field=x + 0, items=[x + 0], named={"a": x + 0})
        held.field[0] = held.items[0][0] = held.named["a"][0] = 5
        held.items[0][1] += 1
        held.field += x
        local, start = x[:], np.zeros(2)
        local[1] = 3
        operator.setitem(local, 0, 4)
        start += start + x

        def step(_, carry):
            same = x.reshape(2)
            same += 1
            carry[0] += same[0]
            return carry

        return hl.fori_loop(0, 2, step, held.field + held.items[0] + local + start)

    for run in (program, hl.jit(program)):
        assert run(hl.ones(2)).tolist() == [20, 8]
