"""The graph passes, in order. Each takes a valid graph and gives one with the same signature."""

from __future__ import annotations

from collections.abc import Callable, Collection

from hostler.ir.gc_pause import no_collection
from hostler.ir.graph import Graph
from hostler.transforms import decompose, patterns
from hostler.transforms.effects import order_effects
from hostler.transforms.expand.rules import expand
from hostler.transforms.guards import guard
from hostler.transforms.simple_ops import use_simple_ops
from hostler.transforms.simplify import simplify

PASSES: dict[str, Callable[[Graph], Graph]] = {
    "inline-reserved": decompose.inline_reserved,
    "find-patterns": patterns.optimize,
    "expand": expand,
    "inline-composites": decompose.inline_composites,
    "order-effects": order_effects,
    "simplify": simplify,
    "simple-ops": use_simple_ops,
    "guard-ops": guard,
}
# These serve other runtimes, so only an export asks for them.
ON_REQUEST = ("simple-ops", "guard-ops")


@no_collection()
def prepare(
    graph: Graph, find_composites: bool = True, last: str | None = None, extra: Collection[str] = ()
) -> Graph:
    """The graph as lowering takes it, or as the pass `last` leaves it.

    Without `find_composites` it is for a target that has none. `extra` has the passes of
    `ON_REQUEST` to run. Nothing can be differentiated after this.
    """
    skipped = {"inline-composites" if find_composites else "find-patterns", *ON_REQUEST}
    skipped -= {*extra, last}
    for name, run in PASSES.items():
        if name not in skipped:
            graph = run(graph)
            if name in ON_REQUEST and not find_composites:
                graph = decompose.inline_composites(graph)
        if name == last:
            break
    return graph
