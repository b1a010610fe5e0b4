"""Derivatives of `cond`. Only the branch that ran is differentiated, so no other can give a NaN."""

from __future__ import annotations

import functools
from collections import Counter

from hostler.ir import ops
from hostler.ir.builder import emit_all, inline
from hostler.ir.emit import prims, regions
from hostler.ir.types import TensorType
from hostler.transforms.dependence import HAS_DERIVATIVE, Flags, flagged, unflagged
from hostler.transforms.derivatives.forward import forward_graph
from hostler.transforms.derivatives.reverse import Split, split
from hostler.transforms.derivatives.tables import (
    FORWARD,
    REVERSE,
    Pullback,
    Tangents,
    Values,
    or_zeros,
    present,
)


@FORWARD.rule(ops.Cond)
def _forward(op: ops.Cond, xs: Values, ts: Tangents) -> tuple[Values, Tangents]:
    given = present(ts[1:])
    wanted = HAS_DERIVATIVE.any_branch(op, given)
    both = op.map_regions(lambda branch: forward_graph(branch, given, wanted))
    results = emit_all(both, *xs, *filter(None, ts))
    return results[: len(wanted)], unflagged(results[len(wanted) :], wanted)


@REVERSE.rule(ops.Cond)
def _reverse(op: ops.Cond, xs: Values, wanted: Flags, given: Flags) -> tuple[Values, Pullback]:
    selector, operands, count = xs[0], xs[1:], len(given)
    splits = [split(branch, wanted[1:], given) for branch in op.branches]
    # What branches save shares result slots, each of one type, which the others fill with zeros.
    slots = [_slots(halves, count) for halves in splits]
    every_slot = list(dict.fromkeys(slot for own in slots for slot in own))

    def forward(number: int) -> Values:
        results = inline(splits[number].forward, operands)
        saved = dict(zip(slots[number], results[count:], strict=True))
        return results[:count] + [saved.get(slot) or prims.zeros(slot[0]) for slot in every_slot]

    numbers = range(len(splits))
    results = regions.cond(selector, [functools.partial(forward, number) for number in numbers])
    ys, saved = results[:count], dict(zip(every_slot, results[count:], strict=True))

    def pullback(cts: Tangents) -> Tangents:
        filled = or_zeros(flagged(cts, given), flagged(ys, given))

        def backward(number: int) -> Values:
            own = splits[number].saved(operands, ys + [saved[slot] for slot in slots[number]])
            return inline(splits[number].backward, filled + own)

        found = regions.cond(selector, [functools.partial(backward, number) for number in numbers])
        return unflagged(found, wanted)

    return ys, pullback


def _slots(halves: Split, count: int) -> list[tuple[TensorType, int]]:
    used: Counter[TensorType] = Counter()
    slots = []
    for type in halves.forward.output_types[count:]:
        slots.append((type, used[type]))
        used[type] += 1
    return slots
