"""Which values depend on a chosen set of inputs. Loops are solved to a fixed point."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from hostler.ir import dtypes, ops
from hostler.ir.graph import Graph, Node

T = TypeVar("T")
Flags = tuple[bool, ...]

_FLAT = (ops.StopGradient, ops.Floor, ops.Ceil, ops.Round, ops.Bitcast)


def either(first: Iterable[bool], second: Iterable[bool]) -> Flags:
    return tuple(a or b for a, b in zip(first, second, strict=True))


def flagged(items: Iterable[T], flags: Iterable[bool]) -> list[T]:
    return [item for item, flag in zip(items, flags, strict=True) if flag]


def unflagged(items: Iterable[T], flags: Iterable[bool]) -> list[T | None]:
    """Undoes `flagged`: the items where the flags are set, and None elsewhere."""
    remaining = iter(items)
    return [next(remaining) if flag else None for flag in flags]


@dataclass(frozen=True)
class Dependence:
    """If `smooth`, only what a derivative flows through counts: no integers, steps or choices."""

    smooth: bool

    def outputs(self, graph: Graph, inputs: Sequence[bool]) -> Flags:
        def compute() -> Flags:
            marked = set(flagged(graph.inputs, inputs))
            for node in graph.nodes:
                flags = tuple([operand in marked for operand in node.operands])
                if any(flags):
                    marked.update(flagged(node.results, self.results(node, flags)))
            return tuple(output in marked for output in graph.outputs)

        return graph.derived((self, tuple(inputs)), compute)

    def results(self, node: Node, operands: Flags) -> Flags:
        """The flags of a node's results, given that some operand has one."""
        op = node.op
        if isinstance(op, ops.While):
            return self.loop_operands(op, operands)[: op.carry_count]
        if isinstance(op, ops.Scan):
            settled = self.loop_operands(op, operands)
            return settled[: op.carry_count] + self.outputs(op.body, settled)[op.carry_count :]
        if isinstance(op, ops.Call | ops.Checkpoint):
            return self.outputs(op.body, operands)
        if isinstance(op, ops.Cond) and not operands[0]:
            by_branch = [self.outputs(branch, operands[1:]) for branch in op.branches]
            return tuple(map(any, zip(*by_branch, strict=True)))
        if isinstance(op, ops.Barrier):
            return operands
        if not self.smooth:
            return (True,) * len(node.results)
        if isinstance(op, ops.Sort):
            return operands[: op.count]
        if isinstance(op, _FLAT):
            return (False,)
        return tuple([result.type.dtype in dtypes.INEXACT for result in node.results])

    def loop_operands(self, op: ops.While | ops.Scan, operands: Flags) -> Flags:
        """The flags of a loop's operands, with those of the carry as they are in any step."""
        count = op.carry_count
        while True:
            carry = either(operands[:count], self.outputs(op.body, operands)[:count])
            if isinstance(op, ops.While) and self.outputs(op.condition, operands)[0]:
                carry = (True,) * count
            if carry == operands[:count]:
                return operands
            operands = carry + operands[count:]


VARIES = Dependence(smooth=False)
HAS_DERIVATIVE = Dependence(smooth=True)
