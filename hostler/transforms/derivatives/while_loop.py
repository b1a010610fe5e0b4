"""Derivatives of `while`, whose trip count is unknown and whose memory must be static.

Going forward, count the steps. Going back, keep a fixed stack of earlier carries, and replay from
the nearest. Where to put the next checkpoint follows Griewank's binomial schedule: s slots and at
most r replays of any step cover C(s + r, s) steps.

Each checkpoint copies the carry. Where a step's residuals are far smaller, as when it writes one
row of a table, the schedule counts blocks of steps, whose residuals together are one carry's worth.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from hostler.ir import dims, dtypes, ops
from hostler.ir.builder import inline
from hostler.ir.dims import Size
from hostler.ir.emit import prims, regions
from hostler.ir.graph import Value
from hostler.transforms.dependence import (
    HAS_DERIVATIVE,
    Flags,
    both,
    feeding_loop,
    flagged,
    unflagged,
)
from hostler.transforms.derivatives.forward import push_forward
from hostler.transforms.derivatives.reverse import Split, linearize, split
from hostler.transforms.derivatives.sums import accumulate, empty_sums, finished_sums, inline_adding
from hostler.transforms.derivatives.tables import (
    FORWARD,
    REVERSE,
    Pullback,
    Tangents,
    Values,
    or_zeros,
    present,
)
from hostler.transforms.rewrite import without_effects

_MOST_STEPS = 2**31 - 1
# Past this many replays, which only a few slots need, the schedule is no longer the best one.
_MOST_REPLAYS = 255
_SHORTEST_BLOCK = 8


@FORWARD.rule(ops.While)
def _forward(op: ops.While, xs: Values, ts: Tangents) -> tuple[Values, Tangents]:
    count = op.carry_count
    carried = HAS_DERIVATIVE.loop_operands(op, present(ts))[:count]

    def step(*state: Value) -> Values:
        tangents = unflagged(state[count:], carried) + ts[count:]
        ys, out = push_forward(op.body, [*state[:count], *xs[count:]], tangents)
        return ys + or_zeros(flagged(out, carried), flagged(ys, carried))

    def going(*state: Value) -> Value:
        return inline(op.condition, [*state[:count], *xs[count:]])[0]

    first = xs[:count] + or_zeros(flagged(ts[:count], carried), flagged(xs[:count], carried))
    last = regions.while_loop(going, step, first, op.checkpoints)
    return last[:count], unflagged(last[count:], carried)


@functools.cache
def coverage(slots: int) -> np.ndarray[Any, Any]:
    """Row s, column r + 2: the steps that s slots cover with r replays. Before r = 0 it is 0."""
    replays = next(
        (r for r in range(_MOST_REPLAYS) if math.comb(slots + r, r) >= _MOST_STEPS), _MOST_REPLAYS
    )
    columns = [np.zeros(slots + 1, np.int64)] * 2 + [np.ones(slots + 1, np.int64)]
    for _ in range(replays):
        columns.append(np.minimum(np.cumsum(columns[-1]), _MOST_STEPS))
    return np.stack(columns, 1).astype(np.int32)


def _next_stride(table: Value, steps: Value, slots: Value) -> Value:
    """How far on the next checkpoint goes, with `steps` to reverse from one that fills a slot."""
    own, fewer = prims.get_row(table, slots), prims.get_row(table, slots - 1)
    column = prims.reduce_sum(prims.convert(own[:-1] < steps, dtypes.int32))
    stride = prims.maximum(prims.get_row(own, column - 2), steps - prims.get_row(fewer, column))
    return prims.clamp(stride, 1, steps - 1)


def _residuals(halves: Split, carry_count: int) -> dict[int, Value]:
    """By their sources, the saved values that change from step to step."""
    inputs = halves.forward.inputs
    listed = [*inputs, *halves.forward.outputs]
    return {s: listed[s] for s in halves.sources if not carry_count <= s < len(inputs)}


def _block_length(halves: Split, carry: Values) -> Size:
    residuals = _residuals(halves, len(carry)).values()
    whole, step = (sum(x.type.size * x.dtype.itemsize for x in xs) for xs in (carry, residuals))
    length = whole // dims.max_size(step, 4)
    return 1 if dims.always_at_most(length, _SHORTEST_BLOCK - 1) else dims.max_size(length, 1)


def _undo_block(
    halves: Split,
    room: Size,
    steps: Value,
    carry: Values,
    captures: Values,
    totals: Values,
    carried_count: int,
) -> Values:
    """Runs up to `room` steps from this carry, keeping their residuals, and then reverses them."""
    count, residuals = len(carry), _residuals(halves, len(carry))

    def forward(index: Value, *state: Value) -> Values:
        inputs = [*state[:count], *captures]
        outputs = inline(halves.forward, inputs)
        rows = [[*inputs, *outputs][source] for source in residuals]
        return outputs[:count] + [
            prims.set_row(x, index, row) for x, row in zip(state[count:], rows, strict=True)
        ]

    empty = [prims.full((room, *x.shape), 0, x.dtype) for x in residuals.values()]
    stacks = regions.for_loop(0, steps, forward, carry + empty)[count:]

    def backward(done: Value, *totals: Value) -> Values:
        rows = (prims.get_row(stack, steps - 1 - done) for stack in stacks)
        saved = dict(enumerate(captures, count)) | dict(zip(residuals, rows, strict=True))
        arguments = [*totals[:carried_count], *(saved[source] for source in halves.sources)]
        return inline_adding(halves.backward, arguments, list(totals[carried_count:]))

    return regions.for_loop(0, steps, backward, totals)


@REVERSE.rule(ops.While)
def _reverse(op: ops.While, xs: Values, wanted: Flags, given: Flags) -> tuple[Values, Pullback]:
    count, slots = op.carry_count, op.checkpoints
    active = both(HAS_DERIVATIVE.loop_operands(op, wanted), feeding_loop(op, given))
    carried, carried_count = active[:count], sum(active[:count])
    first, captures, body = xs[:count], xs[count:], without_effects(op.body)
    zero = prims.constant(0, dtypes.int32)
    trips, *ys = regions.while_loop(
        lambda _, *carry: inline(op.condition, [*carry, *captures])[0],
        lambda done, *carry: [done + 1, *inline(op.body, [*carry, *captures])],
        [zero, *first],
        slots,
    )

    def replay(_: Value, *carry: Value) -> Values:
        return inline(body, [*carry, *captures])

    def pullback(cts: Tangents) -> Tangents:
        table = prims.constant(coverage(slots), dtypes.int32)
        halves = split(body, active, carried)
        block = _block_length(halves, first)

        def undo_step(left: Value, top: Value, *rest: Value) -> Values:
            """Reverses block `left - 1`. The stack holds blocks' numbers and first carries."""
            stack, totals = rest[: count + 1], list(rest[count + 1 :])

            def push_next(top: Value, at: Value, *held: Value) -> Values:
                stride = _next_stride(table, left - at, slots - top)
                entry = [at + stride, *regions.for_loop(0, stride * block, replay, held[:count])]
                pushed = [
                    prims.set_row(s, top + 1, x) for s, x in zip(held[count:], entry, strict=True)
                ]
                return [top + 1, *entry, *pushed]

            nearest = [prims.get_row(column, top) for column in stack]
            top, _, *held = regions.while_loop(
                lambda _, at, *__: at < left - 1, push_next, [top, *nearest, *stack], slots
            )
            if block == 1:
                _, step_back = linearize(body, [*held[:count], *captures], active, carried)
                found = flagged(step_back(unflagged(totals[:carried_count], carried)), active)
                sums = map(accumulate, totals[carried_count:], found[carried_count:])
                totals = or_zeros(found[:carried_count], totals[:carried_count])
                totals += filter(None, sums)
            else:
                steps = prims.minimum(trips - (left - 1) * block, block)
                totals = _undo_block(
                    halves, block, steps, held[:count], captures, totals, carried_count
                )
            return [left - 1, top - 1, *held[count:], *totals]

        # One row more than the slots: the carry that is about to be reversed passes through it.
        stack = [prims.spread(x, (slots + 1, *x.shape), 0) for x in (zero, *first)]
        totals = or_zeros(flagged(cts, carried), flagged(ys, carried))
        summed = flagged(captures, active[count:])
        totals += empty_sums(summed)
        last = regions.while_loop(
            lambda left, *_: left > 0,
            undo_step,
            [(trips + (block - 1)) / block, zero, *stack, *totals],
            slots,
        )
        totals = last[count + 3 :]
        sums = finished_sums(totals[carried_count:], summed)
        return unflagged(totals[:carried_count] + sums, active)

    return ys, pullback
