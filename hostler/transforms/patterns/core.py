"""The walk that applies patterns."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from hostler.ir import ops
from hostler.ir.builder import current
from hostler.ir.graph import Graph, Node, Value
from hostler.transforms.dead_code import remove_dead_code
from hostler.transforms.rewrite import rebuild


class Match(NamedTuple):
    """`build(*operands)` gives the results of a node, in place of it and of the `inner` nodes."""

    operands: Sequence[Value]
    inner: Collection[Node]
    build: Callable[..., Sequence[Value]]


class Pattern(NamedTuple):
    """`find` looks back from a node of a class in `roots`, in graphs that hold an op of `needs`.

    An `early` pattern is also applied before a derivative is taken, which would hide it.
    """

    needs: frozenset[type[ops.Op]]
    roots: tuple[type[ops.Op], ...]
    find: Callable[[Node], Match | None]
    early: bool = False


# Where two fit one node, the earlier wins. Of two that overlap, the one that ends later wins.
PATTERNS: list[Pattern] = []


def optimize(graph: Graph, early: bool = False) -> Graph:
    """The graph with every match replaced, or the graph itself if it has none."""
    patterns = [p for p in PATTERNS if p.needs & graph.op_classes and (p.early or not early)]
    if not patterns:
        return graph
    return graph.derived((optimize, early), lambda: _apply(graph, patterns, early))


def _apply(graph: Graph, patterns: list[Pattern], early: bool) -> Graph:
    graph = remove_dead_code(graph)
    matches = _matches(graph, patterns)
    if not matches and all(optimize(region, early) is region for region in graph.regions):
        return graph
    renamed: dict[Value, Value] = {}

    def visit(node: Node, operands: list[Value]) -> Sequence[Value]:
        renamed.update(zip(node.operands, operands, strict=True))
        if match := matches.get(node):
            return match.build(*(renamed[x] for x in match.operands))
        op = node.op.map_regions(lambda region: optimize(region, early))
        return current().add(op, operands, [y.type for y in node.results])

    return remove_dead_code(rebuild(graph, visit))


def _matches(graph: Graph, patterns: list[Pattern]) -> dict[Node, Match]:
    """The matches whose inner nodes nothing else reads."""
    readers: dict[Node | None, list[Node | None]] = defaultdict(list)
    for node in graph.nodes:
        for operand in node.operands:
            readers[operand.node].append(node)
    for output in graph.outputs:
        readers[output.node].append(None)
    matches, taken = {}, set[Node]()
    for node in reversed(graph.nodes):
        for pattern in patterns:
            if node in taken or not isinstance(node.op, pattern.roots):
                continue
            match = pattern.find(node)
            if match and all(
                reader is node or reader in match.inner
                for inner in match.inner
                for reader in readers[inner]
            ):
                matches[node] = match
                taken.update([node, *match.inner])
    return matches
