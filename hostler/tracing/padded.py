"""A graph for inputs that are padded to fixed capacities."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from hostler.errors import Error
from hostler.ir import symbolic
from hostler.ir.gc_pause import no_collection
from hostler.ir.graph import Graph
from hostler.runtime.bucket_plan import CannotPad
from hostler.transforms import patterns
from hostler.transforms.padding import NoRule, pad_graph
from hostler.transforms.pipeline import prepare
from hostler.transforms.simplify import simplify


@no_collection()
def padded_graph(
    read: Callable[[], Graph], capacities: Mapping[str, int], exact: Mapping[str, int]
) -> Graph:
    """`read()` gives the graph. The result is ready to lower."""
    try:
        # Masks would hide the patterns.
        graph = symbolic.with_sizes(patterns.optimize(simplify(read())), exact)
        graph = pad_graph(graph, capacities)
    except NoRule as refusal:
        where = f" at {refusal.location}" if refusal.location else ""
        raise CannotPad(refusal.names, f"{refusal.op}{where} cannot be padded") from None
    except Error as error:
        if not capacities:
            raise
        raise CannotPad(list(capacities), error.message) from None
    return prepare(graph)
