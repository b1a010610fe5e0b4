"""`export`: functions as an artifact, with the arrays that they capture as its weights."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from hostler.artifact import versions
from hostler.artifact.artifact import Artifact, check_portable, check_weight_name, frozen_copy
from hostler.artifact.bundle import Contents
from hostler.artifact.portable import compile_graph
from hostler.artifact.signature import Entry, Port, Signature, symbols
from hostler.compiler import modules
from hostler.errors import ArgumentError, user_facing
from hostler.ir import symbolic, verifier
from hostler.ir.graph import Graph, Value
from hostler.ir.ops import Split, check_split
from hostler.ir.specs import Bounds
from hostler.ir.types import TensorType
from hostler.runtime import placement, tree_json, trees
from hostler.runtime.array import Array
from hostler.runtime.conversion import Weak
from hostler.runtime.sharding import NamedSharding, PartitionSpec
from hostler.tracing import program, tracer, values, weight_names
from hostler.tracing.tracer import Traced
from hostler.transforms.pipeline import prepare

Exportable = Callable[..., Any] | Graph


@user_facing
def export(
    function: Exportable | Mapping[str, Any],
    /,
    *specs: Any,
    target: str = versions.DEFAULT_TARGET,
    bounds: Bounds | None = None,
    in_shardings: Any = None,
    out_shardings: Any = None,
    weight_shardings: Mapping[str, Any] | None = None,
) -> Artifact:
    """Compiles a function, or a graph, to a portable artifact for StableHLO version `target`.

    A spec is a string such as "f32[batch,784]", an example array, or a tree of them. A graph
    needs none. `bounds` maps a named size to its lowest and highest value. Arrays that the
    function captures become weights, named after the variables that hold them.

    `{"encode": (f, *specs), "decode": (g, *specs)}` gives entry points that share their weights.

    `in_shardings` and `out_shardings` are as for `jit`, in a dict by name for several entry points.
    `weight_shardings` maps names of weights to specs. An example array or a weight that is sharded
    brings its own. Only axis names are kept: `hl.load` chooses the mesh.
    """
    target = versions.as_target(target)
    plans = {
        name: (given, *(own or (program.specs_of(given) if isinstance(given, Graph) else ())))
        for name, (given, *own) in _plans(function, specs).items()
    }
    traces = {name: _trace(plan[0], plan[1:], bounds) for name, plan in plans.items()}
    known = {s.name for traced, *_ in traces.values() for s in symbols(traced.graph.input_types)}
    if unknown := sorted(set(bounds or ()) - known):
        raise ArgumentError(f"bounds names the size {unknown[0]!r}, which no spec has")
    captures = [x for traced, *_ in traces.values() for x in traced.captures]
    weights, names = _weights([plan[0] for plan in plans.values()], captures)
    weight_splits = _weight_splits(weight_shardings or {}, weights, names)
    ins, outs = (_by_entry(given, function) for given in (in_shardings, out_shardings))
    entries = {}
    for name, (traced, parameters, weak) in traces.items():
        verifier.verify(traced.graph)
        signature = _signature(traced, parameters, weak, [names[x] for x in traced.captures])
        signature = _with_shardings(
            signature, traced, plans[name][1:], ins.get(name), outs.get(name), weight_splits
        )
        prepared = prepare(
            traced.graph, not versions.is_newer(versions.FIRST_WITH_COMPOSITES, target)
        )
        bytecode = compile_graph(prepared, target, locations=True)
        check_portable(bytecode)
        entries[name] = Entry(bytecode, signature)
    return Artifact(Contents(entries, weights, target))


def _plans(function: Any, specs: tuple[Any, ...]) -> dict[str, tuple[Any, ...]]:
    if not isinstance(function, Mapping):
        return {"main": (function, *specs)}
    plans = {n: tuple(p) if isinstance(p, tuple | list) else (p,) for n, p in function.items()}
    if specs or not plans or not all(plans.values()):
        raise ArgumentError('write several entry points as {"name": (function, *specs), ...}')
    for name in plans:
        if not isinstance(name, str) or not name or not name.isprintable():
            raise ArgumentError(f"the name of an entry point is printable text, not {name!r}")
    return plans


def _trace(
    given: Exportable, specs: tuple[Any, ...], bounds: Bounds | None
) -> tuple[Traced, list[tuple[str, Any]], list[bool]]:
    """The trace, the name and numbered tree of each parameter, and which leaves are weak."""
    function = program.as_function(given)
    traced, structure = program.trace_specs(function, specs, bounds)
    names = tracer.leaf_names(function, [0] * len(specs), {})
    leaves = trees.leaves(specs)
    weak = [isinstance(program.parameter_from_spec(leaf, bounds), Weak) for leaf in leaves]
    return traced, list(zip(names, tree_json.numbered(structure), strict=True)), weak


def _signature(
    traced: Traced, parameters: list[tuple[str, Any]], weak: list[bool], weights: list[str]
) -> Signature:
    graph = traced.graph
    inputs = []
    for index, (value, is_weak) in enumerate(zip(graph.inputs, weak, strict=False)):
        fits = tuple(dtype for position, dtype, _ in traced.int_uses if position == index)
        inputs.append(Port(value.name or f"arg{index}", value.type, is_weak, fits))
    result_names = ["result" + path for path in trees.paths(traced.result_tree)]
    return Signature(
        tuple(inputs),
        tuple(map(Port, result_names, graph.output_types)),
        tuple((name, tree_json.to_json(tree)) for name, tree in parameters),
        tree_json.to_json(tree_json.numbered(traced.result_tree)),
        tuple(weights),
        symbolic.constraints_of(graph),
    )


def _by_entry(given: Any, function: Any) -> Mapping[str, Any]:
    if not isinstance(function, Mapping):
        return {"main": given}
    if given is not None and not (isinstance(given, Mapping) and given.keys() <= function.keys()):
        raise ArgumentError(f"give the shardings in a dict, by entry point: {list(function)}")
    return given or {}


def _split(wish: Any, like: Any, type: TensorType, what: str) -> Split | None:
    if wish is None and isinstance(like, Array) and isinstance(like.sharding, NamedSharding):
        wish = like.sharding
    if wish is None:
        return None
    check_split(split := placement.spec_of(wish)._split, type, what)
    return split


def _with_shardings(
    signature: Signature,
    traced: Traced,
    specs: tuple[Any, ...],
    in_shardings: Any,
    out_shardings: Any,
    weights: Mapping[str, Split],
) -> Signature:
    inputs = zip(
        signature.inputs,
        placement.argument_shardings(in_shardings, specs),
        trees.leaves(specs),
        strict=True,
    )
    wishes = placement.wishes(out_shardings, traced.result_tree, "out_shardings")
    outputs = zip(signature.outputs, wishes, [None] * len(wishes), strict=True)
    ins, outs = (
        tuple(p._replace(sharding=_split(w, like, p.type, repr(p.name))) for p, w, like in ports)
        for ports in (inputs, outputs)
    )
    own = tuple((name, split) for name, split in weights.items() if name in signature.weights)
    return dataclasses.replace(signature, inputs=ins, outputs=outs, weight_shardings=own)


def _weight_splits(
    given: Mapping[str, Any], weights: Mapping[str, Any], names: Mapping[Any, str]
) -> dict[str, Split]:
    if not isinstance(given, Mapping) or not all(
        isinstance(wish, PartitionSpec | NamedSharding) for wish in given.values()
    ):
        raise ArgumentError("weight_shardings maps the name of a weight to a PartitionSpec")
    for name in given:
        check_weight_name(name, weights)
    found = {
        name: _split(given.get(name), capture.array, capture.type, f"the weight {name!r}")
        for capture, name in names.items()
    }
    return {name: split for name, split in sorted(found.items()) if split}


def _weights(
    functions: Sequence[Any], captures: Sequence[Any]
) -> tuple[dict[str, Any], dict[Value, str]]:
    """Each distinct array by name, and the name that each capture has."""
    found = weight_names.find_names(functions, [capture.source for capture in captures])
    weights: dict[str, Any] = {}
    names: dict[Value, str] = {}
    by_source: dict[int, str] = {}
    unnamed = 0
    for capture in captures:
        source = id(capture.source)
        # A NumPy capture is the trace's own snapshot already.
        is_snapshot = isinstance(capture.array, np.ndarray)
        array = capture.array if is_snapshot else frozen_copy(capture.array)
        if source not in by_source or not values.same_bits(weights[by_source[source]], array):
            stem = found.get(source, "").encode(errors="replace").decode()
            if stem in ("", "__metadata__"):
                stem, unnamed = f"constant{unnamed}", unnamed + 1
            by_source[source] = modules.unused_name(stem, weights)
            weights[by_source[source]] = array.view()
            weights[by_source[source]].flags.writeable = False
        names[capture] = by_source[source]
    return dict(sorted(weights.items())), names
