"""Calls a compiled program: picks its device, moves the arguments there, and wraps the results."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from hostler.compiler.pipeline import compile_graph
from hostler.dsl import values
from hostler.dsl.array import Array
from hostler.dsl.tracing import Parameter, Traced, Weak
from hostler.ir.builder import Captured, escape_error
from hostler.ir.errors import CheckError, DeviceError, Error
from hostler.ir.graph import Graph
from hostler.ir.types import TensorType
from hostler.runtime import buffers, devices, pjrt
from hostler.runtime.buffers import Placed
from hostler.runtime.devices import Device, DeviceLike
from hostler.runtime.executable import Executable
from hostler.runtime.pjrt import Buffer, TreeDef
from hostler.runtime.specialize import Options
from hostler.transforms.effects import NAN_MESSAGE, with_nan_checks
from hostler.transforms.expand import prepare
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
        return Weak(TensorType((), values.wide_scalar(leaf).dtype)), leaf
    array = values.host_array(leaf)
    return TensorType(array.shape, array.dtype), array


def parameter_for(source: Source) -> Parameter:
    return source.type if isinstance(source, Placed) else source


def type_of(source: Source) -> TensorType:
    return source if isinstance(source, TensorType) else source.type


def choose_device(sources: Sequence[Source], requested: DeviceLike) -> tuple[Device, bool]:
    """The device asked for, else the committed arrays', else the default; and if a user chose."""
    if requested is not None:
        return devices.resolve(requested), True
    chosen = {s.device: None for s in sources if isinstance(s, Placed) and s.committed}
    if len(chosen) > 1:
        raise DeviceError(
            f"the arrays are on different devices: {' and '.join(map(str, chosen))}",
            "move one with hl.asarray(x, device=...)",
        )
    return next(iter(chosen), None) or devices.default_device(), bool(chosen)


@functools.lru_cache(maxsize=256)
def _scalar_buffer(spelling: str, scalar: complex, placed: Placed) -> Buffer:
    """`spelling` is in the key because 0.0 and -0.0 are equal."""
    return buffers.to_device(np.array(scalar, placed.dtype), placed)


def _transfer(source: Source, held: Any, placed: Placed) -> Buffer:
    if isinstance(source, Placed):
        return buffers.move(held, placed)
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
        int_uses: Sequence[tuple[int, Any, Any]] = (),
        graph: Graph | None = None,
    ) -> None:
        self.graph = graph
        # Whether the graph's lines are those of an earlier call, as an eager operation's are.
        self.lines_are_stale = False
        self._with_nan_checks: Executable | None = None
        self.executable = executable
        device = executable.device
        self._run = executable.run
        self._bound = list(bound)
        self._unflatten = result_tree.unflatten
        self._results = [Placed(type, device, committed) for type in executable.output_types]
        self._int_uses = int_uses
        self._transfers = [
            (index, source, Placed(type_of(source), device, committed))
            for index, source in enumerate(sources)
            if not isinstance(source, Placed) or source.device is not device
        ]
        self._donated = executable.options.donated

    def __call__(self, held: list[Any]) -> Any:
        """Takes what `describe_argument` gives for each leaf. Returns the tree of results."""
        if self._transfers:
            for index, dtype, location in self._int_uses:
                values.check_int_fits(held[index], dtype, location)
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
def _compile(prepared: Graph, device: Device, options: Options) -> Executable:
    bytecode = compile_graph(prepared)
    return Executable(bytecode, prepared.input_types, prepared.output_types, device, options)


def launcher_for(
    traced: Traced,
    sources: Sequence[Source],
    device: DeviceLike = None,
    options: Options = Options(),  # noqa: B008
) -> Launcher:
    """Compiles a function that was traced outside any other, unless an equal graph has been."""
    captured = [describe_argument(v.array) for v in traced.captures if isinstance(v, Captured)]
    target, committed = choose_device([*sources, *(source for source, _ in captured)], device)
    bound = []
    for source, held in captured:
        placed = Placed(type_of(source), target, committed)
        on_device = isinstance(source, Placed)
        # A captured NumPy array is our own copy, so the device may share its memory.
        bound.append(
            buffers.move(held, placed) if on_device else buffers.to_device(held, placed, True)
        )
    executable = _compile(prepare(traced.graph), target, options)
    return Launcher(
        executable, sources, bound, traced.result_tree, committed, traced.int_uses, traced.graph
    )
