"""The graph passes, in order."""

from __future__ import annotations

from hostler.ir.gc_pause import no_collection
from hostler.ir.graph import Graph
from hostler.transforms import patterns
from hostler.transforms.effects import order_effects
from hostler.transforms.expand.rules import expand
from hostler.transforms.simplify import simplify


@no_collection()
def prepare(graph: Graph, find_composites: bool = True) -> Graph:
    """The graph as lowering takes it. Nothing can be differentiated after this."""
    return simplify(order_effects(expand(patterns.optimize(graph) if find_composites else graph)))
