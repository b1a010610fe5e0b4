"""`trace`: a function as a graph, and a graph as a function again."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from hostler.dsl import tracing, values
from hostler.dsl.array import Array
from hostler.dsl.launch import describe_argument, parameter_for
from hostler.dsl.staging import user_facing
from hostler.dsl.tracing import Parameter, Traced
from hostler.ir import constraints, ops
from hostler.ir.builder import Captured, emit_all, inline
from hostler.ir.errors import DTypeError, ShapeError, TraceError
from hostler.ir.graph import Graph, Value
from hostler.ir.specs import Bounds, parse_type
from hostler.ir.types import TensorType
from hostler.runtime import trees
from hostler.runtime.pjrt import TreeDef
from hostler.transforms.rewrite import rewrite


class Program(Graph):
    """A graph that also knows the trees of its function, and the arrays for its trailing inputs."""

    def __init__(self, graph: Graph, captured: Sequence[Any], result_tree: TreeDef) -> None:
        super().__init__(graph.inputs, graph.nodes, graph.outputs)
        self.captured = tuple(captured)
        self.result_tree = result_tree


def parameter_from_spec(spec: Any, bounds: Bounds | None) -> Parameter:
    if isinstance(spec, str):
        return parse_type(spec, bounds)
    if isinstance(spec, Array):
        return tracing.parameter_of(spec)
    return spec if isinstance(spec, TensorType) else parameter_for(describe_argument(spec)[0])


def trace_specs(
    function: Callable[..., Any], specs: tuple[Any, ...], bounds: Bounds | None = None
) -> tuple[Traced, TreeDef]:
    """Traces a function on its own. Also gives the tree of its arguments."""
    leaves, structure = trees.flatten(specs)
    parameters = [parameter_from_spec(leaf, bounds) for leaf in leaves]
    constraints.solve([p.shape for p in parameters if isinstance(p, TensorType)])
    names = tracing.leaf_names(function, specs, {})
    traced = tracing.trace(
        lambda *xs: function(*structure.unflatten(xs)), parameters, names, isolated=True
    )
    return traced, structure


def _without_python_rule(op: ops.Op, operands: list[Value]) -> list[Value] | None:
    return (
        emit_all(op.replace(rule=None), *operands) if isinstance(op, ops.CustomDerivative) else None
    )


@user_facing
def trace(function: Callable[..., Any], /, *specs: Any, bounds: Bounds | None = None) -> Graph:
    """The graph of a function, for arguments given as specs.

    A spec is a string such as "f32[batch,784]", an example array, or a tree of them. `bounds`
    maps a named size to its lowest and highest value. Captured arrays of up to 1,024 elements
    become literals, and larger ones trailing inputs, which the graph supplies when it is called.
    """
    traced, _ = trace_specs(as_function(function), specs, bounds)
    graph = traced.graph
    count = len(graph.inputs) - len(traced.captures)
    arrays = [value.array for value in traced.captures if isinstance(value, Captured)]
    large = [array for array in arrays if array.size > values.MAX_LITERAL_ELEMENTS]

    def with_literals(*inputs: Array) -> list[Value]:
        remaining = iter(inputs[count:])
        trailing = [next(remaining) if x.size > values.MAX_LITERAL_ELEMENTS else x for x in arrays]
        return inline(traced.graph, [values.to_value(x) for x in (*inputs[:count], *trailing)])

    if len(large) < len(arrays):
        types = [*graph.input_types[:count], *(TensorType(x.shape, x.dtype) for x in large)]
        names = [value.name or "" for value in graph.inputs[:count]] + [""] * len(large)
        graph = tracing.trace(
            with_literals, types, names, isolated=True, notes=[values.NO_CAPTURES]
        ).graph
    if any(issubclass(op, ops.CustomDerivative) for op in graph.op_classes):
        graph = rewrite(graph, _without_python_rule)
    return Program(graph, large, traced.result_tree)


def as_function(function: Callable[..., Any] | Graph) -> Callable[..., Any]:
    """The function itself, or one that adds the graph to the current trace."""
    if isinstance(function, Graph):
        return functools.partial(_apply_graph, function)
    if not callable(function):
        raise TraceError(f"a function or a graph is needed, not a {type(function).__name__}")
    return function


def _apply_graph(graph: Graph, *args: Any) -> Any:
    captured = graph.captured if isinstance(graph, Program) else ()
    leaves = trees.leaves(args)
    if len(leaves) + len(captured) != len(graph.inputs):
        raise TraceError(
            f"the graph takes {len(graph.inputs) - len(captured)} arrays, not {len(leaves)}"
        )
    operands = []
    for index, (leaf, wanted) in enumerate(zip([*leaves, *captured], graph.inputs, strict=True)):
        weak = (
            isinstance(values.kind_of(leaf), type)
            and values.result_dtype(leaf, wanted) == wanted.dtype
        )
        operands.append(values.to_value(leaf, wanted.dtype if weak else None))
        if (given := operands[-1].type) is not wanted.type:
            error = DTypeError if given.shape == wanted.shape else ShapeError
            raise error(f"the argument {wanted.name or index!r} must be {wanted.type}, not {given}")
    results = [Array(value) for value in inline(graph, operands)]
    if isinstance(graph, Program):
        return graph.result_tree.unflatten(results)
    return results[0] if len(results) == 1 else tuple(results)
