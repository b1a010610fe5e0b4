"""What a graph needs of its symbolic sizes, and the graph with other sizes in their place."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from hostler.errors import DTypeError, Error, ShapeError
from hostler.ir import constraints, dims, dtypes, ops
from hostler.ir.builder import Builder, emit_all, interpret
from hostler.ir.constraints import Constraint
from hostler.ir.dims import Dim, Size
from hostler.ir.graph import Graph, Node, Value
from hostler.ir.types import TensorType


def own_nodes(graph: Graph) -> Iterator[Node]:
    """Every node, here or in a region, whose sizes are this graph's."""
    pending, seen = [graph], {id(graph)}
    while pending:
        for node in pending.pop().nodes:
            yield node
            if node.op.region_fields and not node.op.own_sizes:
                pending += [region for region in node.op.regions if id(region) not in seen]
                seen.update(map(id, node.op.regions))


def node_symbols(node: Node) -> Iterator[dims.Symbol]:
    """The named sizes in a node's attributes and results, but not within its regions."""
    pending: list[Any] = [*node.op.attributes.values(), *(x.type for x in node.results)]
    while pending:
        held = pending.pop()
        if isinstance(held, Dim):
            yield from dims.symbols_of(held)
        elif isinstance(held, tuple):
            pending += held
        elif isinstance(held, TensorType) and not held.is_static:
            pending += held.shape


def constraints_of(graph: Graph) -> tuple[Constraint, ...]:
    """What the type rules assumed of sizes that only a call can tell."""
    if all(type.is_static for type in graph.input_types):
        return ()
    found: dict[Size, Constraint] = {}
    for node in own_nodes(graph):
        with constraints.collecting() as assumed:
            for type in node.op.result_types(*[operand.type for operand in node.operands]):
                for size in type.shape:
                    constraints.fits(0, size)
        for small, large in assumed:
            what = "the code" if isinstance(node.op, ops.RequireSize) else node.op.name
            reason = f"{what} at {node.location}"
            found.setdefault(large - small, Constraint(small, large, reason))
        if isinstance(node.op, ops.Composite):
            for need in constraints_of(body_at(node.op, [x.type for x in node.operands])):
                found.setdefault(need.large - need.small, need)
    return tuple(found.values())


def bind_arguments(
    names: Sequence[str],
    declared: Sequence[TensorType],
    given: Sequence[TensorType],
    needs: Sequence[Constraint],
) -> dict[str, Size]:
    """The value of each named size in a call. Raises unless the arguments fit."""
    for name, wanted, type in zip(names, declared, given, strict=True):
        if wanted.rank != type.rank or wanted.dtype != type.dtype:
            error = DTypeError if wanted.rank == type.rank else ShapeError
            raise error(f"the argument {name!r} must be {wanted}, not {type}")
    shapes = [[type.shape for type in types] for types in (declared, given)]
    return constraints.bind_checked(names, shapes[0], shapes[1], needs)


def with_sizes(graph: Graph, sizes: Mapping[str, Size]) -> Graph:
    """The graph with each named size replaced, by a number or by other named sizes."""
    if not sizes:
        return graph
    return _map_sizes(graph, lambda size: dims.substitute(size, sizes), tuple(sizes.items()))


def _map_sizes(graph: Graph, change: Callable[[Size], Size], key: object) -> Graph:
    def substitute(held: Any) -> Any:
        if isinstance(held, Dim):
            return change(held)
        if isinstance(held, TensorType):
            return held.with_shape(substitute(held.shape))
        if isinstance(held, Graph):
            return _map_sizes(held, change, key)
        if isinstance(held, tuple):
            return getattr(held, "_make", tuple)(map(substitute, held))
        return held

    def visit(node: Node, operands: list[Value]) -> list[Value]:
        op = node.op
        if dataclasses.is_dataclass(op) and not op.own_sizes:
            op = op.replace(**{name: substitute(held) for name, held in op.attributes.items()})
        return emit_all(op, *operands)

    def rebuild() -> Graph:
        with Builder(isolated=True) as builder:
            inputs = [builder.input(substitute(x.type), x.name) for x in graph.inputs]
            return builder.finish(interpret(graph, inputs, visit))

    return graph.derived((_map_sizes, key), rebuild)


def body_at(op: ops.Composite, operands: Sequence[TensorType]) -> Graph:
    """A composite's body, in the sizes of the graph that holds these operands."""
    same = op.body.input_types == tuple(operands)
    return op.body if same else with_sizes(op.body, op.sizes_at(operands))


def fresh_names(types: Sequence[TensorType]) -> dict[Size, Size]:
    """A name for each symbolic size of these types, such as s0 for `batch*n`, with its bounds."""
    names: dict[Size, Size] = {}
    for size in dict.fromkeys(s for type in types for s in type.shape if isinstance(s, Dim)):
        low, high = int(max(dims.lower_bound(size), 0)), dims.upper_bound(size)
        names[size] = Dim.named(f"s{len(names)}", low, None if math.isinf(high) else int(high))
    return names


def self_contained(graph: Graph) -> tuple[Graph, list[TensorType]]:
    """The graph as a composite's body, which must read all its sizes off its inputs.

    If it uses a size that no input shows, it gains empty inputs that do. Their types come second.
    """
    shapes = [type.shape for type in graph.input_types]
    used = [s for shape in shapes for size in shape for s in dims.symbols_of(size)]
    used += [symbol for node in own_nodes(graph) for symbol in node_symbols(node)]
    with contextlib.suppress(ShapeError):
        if {found.symbol for found in constraints.solve(shapes)}.issuperset(used):
            return graph, []
    # It may use a size such as batch*n only as a whole.
    names = fresh_names(graph.input_types)
    with contextlib.suppress(KeyError, Error):
        return _map_sizes(graph, names.__getitem__, tuple(names.items())), []
    unseen = [size for size in map(dims.from_atom, dict.fromkeys(used)) if size not in names]
    extra = [TensorType((size, 0), dtypes.bool_) for size in unseen]
    inputs = [*graph.inputs, *(Value(type, None) for type in extra)]
    return Graph(inputs, graph.nodes, graph.outputs), extra
