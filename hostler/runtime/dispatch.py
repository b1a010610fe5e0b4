"""Calls a compiled program: picks its device, moves the arguments there, and wraps the results."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from hostler.artifact.portable import compile_graph
from hostler.errors import CheckError, DeviceError, Error
from hostler.ir.builder import Captured, closed_graph, escape_error
from hostler.ir.graph import Graph
from hostler.ir.types import TensorType
from hostler.runtime import buffers, pjrt, placement, trees
from hostler.runtime.array import Array
from hostler.runtime.buffers import Placed
from hostler.runtime.conversion import Parameter, Weak, check_int_fits, host_array, wide_scalar
from hostler.runtime.executable import Executable
from hostler.runtime.pjrt import Buffer, TreeDef
from hostler.runtime.placement import RequestedSharding
from hostler.runtime.sharding import Mesh, NamedSharding, PlaceLike, Target
from hostler.specialize.core import Options
from hostler.tracing.int_formulas import int_at
from hostler.tracing.tracer import Traced
from hostler.transforms.effects import NAN_MESSAGE, with_nan_checks
from hostler.transforms.pipeline import prepare
from hostler.transforms.simplify import simplify

# What an argument is: a buffer, a NumPy array (its type), or a Python scalar.
Source = Placed | TensorType | Weak


def describe_argument(leaf: Any) -> tuple[Source, Any]:
    """What a concrete leaf is, and the buffer, NumPy array or scalar that holds it."""
    if isinstance(leaf, Array):
        if leaf._placed is None:
            raise escape_error(leaf._data)
        return leaf._placed, leaf._data
    if type(leaf) in (int, float, complex):
        return Weak(TensorType((), wide_scalar(leaf).dtype)), leaf
    array = host_array(leaf)
    return TensorType(array.shape, array.dtype), array


def parameter_for(source: Source) -> Parameter:
    return source.type if isinstance(source, Placed) else source


def type_of(source: Source) -> TensorType:
    return source if isinstance(source, TensorType) else source.type


def move(buffer: Buffer, placed: Placed) -> Buffer:
    """The buffer itself if it lies there. Devices that keep it trade blocks among themselves."""
    old, new = buffer.aval.device, placed.device
    if old is new or not (
        isinstance(old, NamedSharding)
        and isinstance(new, NamedSharding)
        and old.mesh._flat == new.mesh._flat
    ):
        return buffers.move(buffer, placed)
    try:
        return _resharding(placed.type, old, new).run([buffer])[0]
    except (pjrt.XlaError, ValueError) as error:
        raise buffers.device_error(f"resharding {placed.type}", error) from None


@functools.lru_cache(maxsize=256)
def _resharding(type: TensorType, old: NamedSharding, new: NamedSharding) -> Executable:
    options = Options(in_shardings=(old,), out_shardings=(new,))
    return _compile(closed_graph(lambda x: [x], [type]), new.mesh, options)


@functools.lru_cache(maxsize=256)
def _scalar_buffer(spelling: str, scalar: complex, placed: Placed) -> Buffer:
    """`spelling` is in the key because 0.0 and -0.0 are equal."""
    return buffers.to_device(np.array(scalar, placed.dtype), placed)


def _transfer(source: Source, held: Any, placed: Placed) -> Buffer:
    if isinstance(source, Placed):
        return move(held, placed)
    if isinstance(source, Weak):
        return _scalar_buffer(repr(held), held, placed)
    return buffers.to_device(held, placed)


class Launcher:
    """Runs an executable on arguments that are as `sources` says, followed by `bound` buffers.

    `graph` is what it was compiled from, if that is at hand, for finding NaNs.
    """

    finds_nans = os.environ.get("HOSTLER_DEBUG_NANS", "").strip() not in ("", "0")

    def __init__(
        self,
        executable: Executable,
        sources: Sequence[Source],
        bound: Sequence[Buffer],
        result_tree: TreeDef,
        committed: bool,
        int_uses: Sequence[tuple[Any, Any, Any]] = (),
        graph: Graph | None = None,
    ) -> None:
        self.graph = graph
        # Whether the graph's lines are those of an earlier call, as an eager operation's are.
        self.lines_are_stale = False
        self._with_nan_checks: Executable | None = None
        self.executable = executable
        self._run = executable.run
        self._bound = list(bound)
        self._unflatten = result_tree.unflatten
        self._results = [
            Placed(type, place, committed)
            for type, place in zip(executable.output_types, executable.output_places, strict=True)
        ]
        self._int_uses = int_uses
        self._transfers = [
            (index, source, Placed(type_of(source), place, committed))
            for index, (source, place) in enumerate(
                zip(sources, executable.input_places, strict=False)
            )
            if not isinstance(source, Placed) or source.device is not place
        ]
        self._donated = executable.options.donated

    def __call__(self, held: list[Any]) -> Any:
        """Takes what `describe_argument` gives for each leaf. Returns the tree of results."""
        if self._transfers:
            for index, dtype, location in self._int_uses:
                check_int_fits(int_at(index, held), dtype, location)
            for index, source, placed in self._transfers:
                held[index] = _transfer(source, held[index], placed)
        held += self._bound
        try:
            if self.finds_nans and self.graph is not None:
                results = self._run_finding_nans(self.graph, held)
            else:
                results = self._run_donating(held) if self._donated else self._run(held)
        except Error:
            raise
        except (pjrt.XlaError, ValueError) as error:
            raise buffers.device_error("running the program", error) from None
        return self._unflatten(map(Array, results, self._results))

    def _run_finding_nans(self, graph: Graph, held: list[Buffer]) -> list[Buffer]:
        """A NaN that is masked before it reaches a result does no harm, and is not reported."""
        if self._with_nan_checks is None:
            options = dataclasses.replace(self.executable.options, donated=())
            if options.out_shardings:
                places: Any = tuple(self.executable.output_places)
                options = dataclasses.replace(options, out_shardings=places)
            checked = prepare(with_nan_checks(simplify(graph)))
            self._with_nan_checks = _compile(checked, self.executable.device, options)
        results, failures = self._with_nan_checks.run_to_end(held)
        for failure in failures:
            if not failure.message.startswith(NAN_MESSAGE):
                raise failure
        if failures and any(np.isnan(buffers.to_host(y)).any() for y in results):
            raise CheckError(failures[0].message) if self.lines_are_stale else failures[0]
        return results

    def _run_donating(self, held: list[Buffer]) -> list[Buffer]:
        # A buffer that the program reads in a second place cannot be given up, so a copy is.
        if len(set(map(id, held))) != len(held):
            donated = set(self._donated)
            seen = {id(buffer) for index, buffer in enumerate(held) if index not in donated}
            for index in self._donated:
                if id(held[index]) in seen:
                    held[index] = buffers.copy(held[index])
                seen.add(id(held[index]))
        return self._run(held)


@functools.lru_cache(maxsize=256)
def _compile(prepared: Graph, device: Target, options: Options) -> Executable:
    bytecode = compile_graph(prepared)
    return Executable(bytecode, prepared.input_types, prepared.output_types, device, options)


def launcher_for(
    traced: Traced,
    sources: Sequence[Source],
    device: PlaceLike = None,
    options: Options = Options(),  # noqa: B008
    in_wishes: Sequence[RequestedSharding] = (),
    out_wishes: Sequence[RequestedSharding] = (),
) -> Launcher:
    """Compiles a function that was traced outside any other, unless an equal graph has been.

    A sharding as the `device` is that of each result.
    """
    captured = [describe_argument(v.array) for v in traced.captures if isinstance(v, Captured)]
    every = [*sources, *(source for source, _ in captured)]
    if isinstance(device, NamedSharding):
        out_wishes = [wish or device for wish in out_wishes or [None] * len(traced.graph.outputs)]
    asked = [wish for wish in (*in_wishes, *out_wishes) if wish is not None]
    named = [wish.mesh for wish in asked if isinstance(wish, NamedSharding)]
    named += placement.meshes_in(traced.graph)
    target, committed = placement.choose_target(every, device, named)
    if isinstance(target, Mesh):
        options = _with_shardings(options, traced, every, target, in_wishes, out_wishes)
    elif asked:
        raise DeviceError(
            f"the sharding {asked[0]} names no mesh, and no argument lies on one",
            "give jit a mesh=, or use hl.NamedSharding(mesh, spec)",
        )
    executable = _compile(prepare(traced.graph), target, options)
    bound = []
    for (source, held), place in zip(
        captured, executable.input_places[len(sources) :], strict=True
    ):
        placed = Placed(type_of(source), place, committed)
        on_device = isinstance(source, Placed)
        # A captured NumPy array is our own copy, so the device may share its memory.
        bound.append(move(held, placed) if on_device else buffers.to_device(held, placed, True))
    return Launcher(
        executable, sources, bound, traced.result_tree, committed, traced.int_uses, traced.graph
    )


def _with_shardings(
    options: Options,
    traced: Traced,
    sources: Sequence[Source],
    mesh: Mesh,
    in_wishes: Sequence[RequestedSharding],
    out_wishes: Sequence[RequestedSharding],
) -> Options:
    inputs = [
        placement.on_mesh(wish, mesh, value.type, f"the argument {value.name!r}")
        or placement.current_sharding(source, mesh)
        for value, source, wish in itertools.zip_longest(traced.graph.inputs, sources, in_wishes)
    ]
    outputs = [
        placement.on_mesh(wish, mesh, type, f"the result{path}")
        for type, path, wish in itertools.zip_longest(
            traced.graph.output_types, trees.paths(traced.result_tree), out_wishes
        )
    ]
    return dataclasses.replace(options, in_shardings=tuple(inputs), out_shardings=tuple(outputs))
