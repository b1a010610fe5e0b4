"""Derivatives of `scan`. Going back is a second scan, over what the first one saved."""

from __future__ import annotations

from hostler.ir import ops
from hostler.ir.builder import inline
from hostler.ir.emit import prims, regions
from hostler.ir.graph import Value
from hostler.transforms import loops
from hostler.transforms.dependence import (
    HAS_DERIVATIVE,
    Flags,
    both,
    feeding_loop,
    flagged,
    unflagged,
)
from hostler.transforms.derivatives.forward import push_forward
from hostler.transforms.derivatives.reverse import split
from hostler.transforms.derivatives.sums import empty_sums, finished_sums, inline_adding
from hostler.transforms.derivatives.tables import (
    FORWARD,
    REVERSE,
    Pullback,
    Tangents,
    Values,
    or_zeros,
    present,
)


@FORWARD.rule(ops.Scan)
def _forward(op: ops.Scan, operands: Values, ts: Tangents) -> tuple[Values, Tangents]:
    count, varying = op.carry_count, HAS_DERIVATIVE.loop_operands(op, present(ts))
    carried, row_flags, _ = op.split(varying)
    stacked = HAS_DERIVATIVE.outputs(op.body, varying)[count:]
    (carry, xs, captures), (carry_ts, xs_ts, capture_ts) = op.split(operands), op.split(ts)

    def step(state: Values, rows: Values) -> tuple[Values, Values]:
        tangents = unflagged(state[count:] + rows[len(xs) :], carried + row_flags) + capture_ts
        ys, out = push_forward(op.body, state[:count] + rows[: len(xs)] + captures, tangents)
        return (
            ys[:count] + or_zeros(flagged(out[:count], carried), flagged(ys[:count], carried)),
            ys[count:] + or_zeros(flagged(out[count:], stacked), flagged(ys[count:], stacked)),
        )

    first = carry + or_zeros(flagged(carry_ts, carried), flagged(carry, carried))
    last, ys = regions.scan(
        step, first, [*xs, *filter(None, xs_ts)], op.length, op.reverse, op.unroll
    )
    tangents = unflagged(last[count:], carried) + unflagged(ys[len(stacked) :], stacked)
    return last[:count] + ys[: len(stacked)], tangents


def _carries_before(op: ops.Scan, first: Value, after: Value) -> Value:
    if op.reverse:
        return prims.concat([after, first[None]], 0)[1:]
    return prims.concat([first[None], after], 0)[: op.length]


@REVERSE.rule(ops.Scan)
def _reverse(
    op: ops.Scan, operands: Values, wanted: Flags, given: Flags
) -> tuple[Values, Pullback]:
    count, input_count = op.carry_count, len(operands)
    active = both(HAS_DERIVATIVE.loop_operands(op, wanted), feeding_loop(op, given))
    carried, _, summed = op.split(active)
    needed = (*carried, *given[count:])
    halves = split(op.body, active, needed)
    carry, xs, captures = op.split(operands)

    # A saved value that is a row of xs or a capture is at hand already. The others are stacked.
    per_step = range(input_count + count, input_count + len(halves.forward.outputs))
    also = [s for s in halves.sources if s < count or input_count <= s < input_count + count]
    # Where each next carry is stacked anyway, the carries that the steps began with follow from it.
    outputs = halves.forward.outputs
    place = {outputs[s - input_count]: s for s in (*per_step, *also) if s >= input_count}
    shifted = {s: place[outputs[s]] for s in also if s < count and outputs[s] in place}
    stacked_sources = [*per_step, *(s for s in also if s not in shifted)]

    def forward(state: Values, rows: Values) -> tuple[Values, Values]:
        inputs = state + rows + captures
        listed = inputs + inline(halves.forward, inputs)
        return listed[input_count : input_count + count], [listed[s] for s in stacked_sources]

    last, stacks = regions.scan(forward, carry, xs, op.length, op.reverse, op.unroll)
    ys = last + stacks[: len(given) - count]
    by_row = dict(enumerate(xs, count)) | dict(zip(stacked_sources, stacks, strict=True))
    by_row |= {s: _carries_before(op, carry[s], by_row[after]) for s, after in shifted.items()}
    row_sources = [source for source in halves.sources if source in by_row]
    carried_count, summed_count = sum(carried), sum(summed)

    def backward(state: Values, rows: Values) -> tuple[Values, Values]:
        saved: dict[int, Value] = dict(enumerate(operands)) | dict(
            zip(row_sources, rows, strict=False)
        )
        arguments = (
            state[:carried_count] + rows[len(row_sources) :] + [saved[s] for s in halves.sources]
        )
        found = inline_adding(halves.backward, arguments, state[carried_count:])
        first_sum = len(found) - summed_count
        return found[:carried_count] + found[first_sum:], found[carried_count:first_sum]

    def pullback(cts: Tangents) -> Tangents:
        filled = or_zeros(flagged(cts, needed), flagged(ys, needed))
        state = filled[:carried_count] + empty_sums(flagged(captures, summed))
        rows = [by_row[source] for source in row_sources] + filled[carried_count:]
        state, by_step = loops.scan_with_late_products(
            backward, state, rows, op.length, not op.reverse, op.unroll
        )
        sums = finished_sums(state[carried_count:], flagged(captures, summed))
        return unflagged(state[:carried_count] + by_step + sums, active)

    return ys, pullback
