"""Loops that read and write rows of a table cost in proportion to its rows, and so do gradients."""

import re

import numpy as np
import pytest

import hostler as hl
from hostler.ir import ops
from hostler.transforms.expand.rules import expand
from hostler.transforms.simplify import simplify
from tests import interpreter

WIDTH = 48


def swapped(i, table, x):
    return table.at[hl.stack([i, i - 1])].set(hl.sin(x * table[hl.stack([i - 1, i])]))


def read_after_the_write(i, table, x):
    new = table.at[i].set(x)
    return new.at[i - 1].add(hl.sin(table[i] * new[i - 2]))


STEPS = {
    "fill": lambda i, table, x: table.at[i].set(hl.sin(x * i)),
    "recurrence": lambda i, table, x: table.at[i].set(hl.sin(x * table[i - 1] + table[i - 2])),
    "add": lambda i, table, x: table.at[i].add(hl.sin(x * table[i - 1])),
    "part of a column": lambda i, table, x: table.at[i, 3].multiply(hl.cos(x[0] * table[i - 1, 3])),
    "column": lambda i, table, x: table.at[:, i % WIDTH].set(hl.sin(x[0] * table[:, i % 7])),
    "in a jitted helper": hl.jit(lambda i, table, x: table.at[i].set(hl.sin(x * table[i - 1]))),
    "index arrays": swapped,
    "read after the write": read_after_the_write,
}
LOOPS = {
    "fori_loop": lambda body, table: hl.fori_loop(2, table.shape[0], body, table),
    "while_loop": lambda body, table: hl.fori_loop(2, hl.asarray(table.shape[0]), body, table),
}


def loss_of(step, loop):
    return lambda table, x: (LOOPS[loop](lambda i, t: STEPS[step](i, t, x), table) ** 2).sum()


def copies_in_innermost_loops(hlo, shape):
    """How often XLA's final program copies an array of this shape, where a loop takes a step."""
    computations = dict(re.findall(r"^%([\w.-]+) .*?\{\n(.*?)^\}", hlo, re.MULTILINE | re.DOTALL))
    bodies = [computations[name] for name in re.findall(r"body=%([\w.-]+)", hlo)]
    assert bodies
    pattern = re.escape(f"f64[{shape[0]},{shape[1]}]") + r"\S* copy\("
    return sum(len(re.findall(pattern, body)) for body in bodies if " while(" not in body)


@pytest.mark.parametrize(
    ("step", "loop"), [*((step, "fori_loop") for step in STEPS), ("recurrence", "while_loop")]
)
def test_a_loop_over_rows_never_copies_its_table(step, loop, rng):
    table, x = rng.normal(size=(101, WIDTH)), rng.uniform(0.1, 0.5, WIDTH)
    artifact = hl.export(hl.value_and_grad(loss_of(step, loop), (0, 1)), table, x)
    assert "barrier" not in artifact.mlir()
    model = hl.load(artifact, device="cpu")
    assert copies_in_innermost_loops(model["main"].optimized_hlo(table, x), table.shape) == 0
    along = [rng.normal(size=a.shape) for a in (table, x)]
    ahead, behind = (float(model(table + h * along[0], x + h * along[1])[0]) for h in (1e-6, -1e-6))
    slope = sum(np.vdot(g, d) for g, d in zip(model(table, x)[1], along, strict=True))
    assert slope == pytest.approx((ahead - behind) / 2e-6, rel=1e-6)


def two_rows_of_the_input(loop):
    def step(i, table, x):
        return table.at[i].set(hl.sin(x[i] * x[i - 1] + table[i - 1]) + x[hl.stack([i])][0])

    return lambda x, _: LOOPS[loop](lambda i, t: step(i, t, x), x).sum()


def cheapest_path(x, weights):
    def row(i, table):
        def cell(j, t):
            return t.at[i, j].set(x[i, j] * weights[j] + hl.minimum(t[i - 1, j], t[i, j - 1]))

        return hl.fori_loop(1, 3, cell, table).at[i, 0].add(x[i, 1])

    return (hl.fori_loop(1, x.shape[0], row, x) ** 2).sum()


LOSSES = {
    **{f"recurrence, {loop}": loss_of("recurrence", loop) for loop in LOOPS},
    **{f"rows of the input, {loop}": two_rows_of_the_input(loop) for loop in LOOPS},
    "nested loops": cheapest_path,
}


@pytest.mark.parametrize("loss", LOSSES)
def test_sums_over_steps_agree_with_finite_differences(loss, rng):
    at, along = ([rng.normal(size=(30, WIDTH)), rng.uniform(0.1, 0.5, WIDTH)] for _ in range(2))
    function = hl.jit(hl.value_and_grad(LOSSES[loss], (0, 1)))
    moved = ([x + h * d for x, d in zip(at, along, strict=True)] for h in (1e-7, -1e-7))
    ahead, behind = (float(function(*xs)[0]) for xs in moved)
    slope = sum(np.vdot(g, d) for g, d in zip(function(*at)[1], along, strict=True))
    assert slope == pytest.approx((ahead - behind) / 2e-7, rel=1e-5)


@pytest.mark.parametrize("loss", LOSSES)
def test_the_gradient_does_linear_work(loss, monkeypatch, rng):
    """Counts the elements that the gradient's nodes make, where a write makes only its window."""
    apply, made = interpreter._apply, []

    def counted(node, *operands):
        if not node.op.region_fields:
            writes = isinstance(node.op, ops.DynamicUpdate | ops.Scatter)
            made.append((node.operands[1] if writes else node.results[0]).type.size)
        return apply(node, *operands)

    def work(rows):
        arguments = rng.normal(size=(rows, WIDTH)), rng.normal(size=WIDTH)
        made.clear()
        graph = hl.trace(hl.grad(LOSSES[loss], (0, 1)), *arguments)
        interpreter.interpret(simplify(expand(graph)), *arguments)
        return sum(made)

    monkeypatch.setattr(interpreter, "_apply", counted)
    assert work(320) < 9 * work(40)


@pytest.mark.parametrize("rows", [2, 3, 40])
def test_blocks_of_steps_give_the_derivatives_of_single_steps(rows, rng):
    table, x = rng.normal(size=(rows, WIDTH)), rng.uniform(0.1, 0.5, WIDTH)

    def derivatives(loop):
        def function(table, x):
            gradient = hl.grad(loss_of("recurrence", loop), 1)
            return hl.jvp(lambda x: gradient(table, x), (x,), (x,))

        return hl.load(hl.export(function, f"f64[n,{WIDTH}]", x, bounds={"n": (1, None)}))(table, x)

    np.testing.assert_allclose(derivatives("while_loop"), derivatives("fori_loop"), rtol=1e-10)


@pytest.mark.parametrize("rows", [2, 5000])
def test_a_small_loop_may_hold_a_barrier_beside_a_loop_over_rows(rows):
    def function(x, table):
        def fill(i, held):
            return held[0].at[i].set(1.0), held[1] + held[0][i + 1]

        small = hl.fori_loop(0, 3, lambda _, x: hl.checkpoint(lambda x: x * x)(x), x)
        return small.sum() + hl.fori_loop(0, rows - 1, fill, (table, table[0]))[1]

    gradient = hl.jit(hl.value_and_grad(function))(np.float32([1, 2]), np.ones(rows, np.float32))
    assert (gradient[0], gradient[1].tolist()) == (257 + rows, [8, 1024])
