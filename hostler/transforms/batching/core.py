"""The walk that batches a graph, and the table of its rules."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hostler.errors import TraceError
from hostler.ir.builder import closed_graph, copy_node, inline, interpret
from hostler.ir.dims import Size
from hostler.ir.emit import prims, regions
from hostler.ir.graph import Graph, Node, Value
from hostler.ir.table import RuleTable
from hostler.ir.types import TensorType
from hostler.transforms.dependence import VARIES, Flags, flagged, unflagged

# (op, lanes, operands, which operands are batched) -> the results, one value or a list. They are
# batched as `VARIES` says, which for an op without regions is all of them.
BATCHING = RuleTable()


@dataclass(frozen=True)
class Lanes:
    size: Size

    def type(self, lane: TensorType, batched: bool = True) -> TensorType:
        return lane.with_shape((self.size, *lane.shape)) if batched else lane

    def repeat(self, x: Value) -> Value:
        return prims.spread(x, (self.size, *x.shape), 0)

    def widen(
        self, values: Sequence[Value], batched: Sequence[bool], wanted: Sequence[bool] | None = None
    ) -> list[Value]:
        """The values, with all of them batched, or at least those wanted."""
        wanted = [True] * len(values) if wanted is None else wanted
        listed = zip(values, batched, wanted, strict=True)
        return [self.repeat(x) if want and not has else x for x, has, want in listed]

    def run(
        self,
        graph: Graph,
        arguments: Sequence[Value],
        batched: Sequence[bool],
        wanted: Sequence[bool] | None = None,
    ) -> list[Value]:
        """Adds the batched graph to the current one. All outputs are batched, or those wanted."""

        def visit(node: Node, pairs: list[tuple[Value, bool]]) -> list[tuple[Value, bool]]:
            operands, flags = [x for x, _ in pairs], tuple([flag for _, flag in pairs])
            if not any(flags):
                return [(result, False) for result in copy_node(node, operands)]
            rule = BATCHING.find(type(node.op))
            if rule is None:
                raise TraceError(f"vmap has no rule for {node.op.name}", location=node.location)
            results = rule(node.op, self, operands, flags)
            results = [results] if isinstance(results, Value) else results
            return list(zip(results, VARIES.results(node, flags), strict=True))

        outputs = interpret(graph, list(zip(arguments, batched, strict=True)), visit)
        return self.widen([x for x, _ in outputs], [flag for _, flag in outputs], wanted)

    def graph(self, graph: Graph, batched: Flags, wanted: Flags | None = None) -> Graph:
        """The batched graph, on its own."""
        types = map(self.type, graph.input_types, batched)
        return graph.derived(
            (self, batched, wanted),
            lambda: closed_graph(lambda *xs: self.run(graph, xs, batched, wanted), types),
        )

    def through(
        self,
        equivalent: Callable[..., Sequence[Value]],
        operands: Sequence[Value],
        batched: Flags,
        wanted: Flags | None = None,
    ) -> list[Value]:
        """Batches an op as `equivalent`, a function of one lane's operands, would be batched."""
        types = [
            regions.row_type(x) if has else x.type for x, has in zip(operands, batched, strict=True)
        ]
        return self.run(closed_graph(equivalent, types), operands, batched, wanted)

    def in_turn(
        self, function: Callable[..., Sequence[Value]], operands: Sequence[Value], batched: Flags
    ) -> list[Value]:
        """Runs a function of one lane's operands on one lane after another."""

        def step(_: list[Value], rows: list[Value]) -> tuple[list[Value], Sequence[Value]]:
            own = zip(unflagged(rows, batched), operands, strict=True)
            return [], function(*[row or shared for row, shared in own])

        return regions.scan(step, [], flagged(operands, batched), self.size)[1]


def at_each_position(
    body: Graph, arrays: Sequence[Value], captures: Sequence[Value]
) -> list[Value]:
    """Applies a graph of (scalars, captures) to every position of arrays of one shape."""
    shape, size = arrays[0].shape, arrays[0].type.size
    if not shape:
        return inline(body, [*arrays, *captures])
    flat = [prims.reshape(x, (size,)) for x in arrays]
    batched = [True] * len(arrays) + [False] * len(captures)
    return [prims.reshape(y, shape) for y in Lanes(size).run(body, [*flat, *captures], batched)]
