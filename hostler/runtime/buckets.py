"""Serves every size of a function with a few executables, each for inputs padded to a bucket."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from hostler.errors import ArgumentError
from hostler.ir.types import TensorType
from hostler.runtime import background, buffers, placement, trees
from hostler.runtime.array import Array
from hostler.runtime.bucket_plan import Bucket, BucketPlan, CannotPad, Padder
from hostler.runtime.buffers import Placed
from hostler.runtime.conversion import Source, describe_argument
from hostler.runtime.devices import Device
from hostler.runtime.executable import Executable
from hostler.runtime.launch import DEBUG_NANS, Arguments, Callee, Launcher


class Buckets:
    """The executables of one function with symbolic sizes."""

    def __init__(self, callee: Callee, pad: Padder, listed: Mapping[str, Sequence[int]]) -> None:
        self.callee, self.plan = callee, BucketPlan(callee.entry, pad, listed)
        self.evictions = 0
        self._ready: dict[tuple[Device, Bucket], Launcher] = {}
        # Those that the background was asked for, so that a failure is not tried at every call.
        self._asked: set[tuple[Device, Bucket]] = set()
        self._compiling: dict[tuple[Device, Bucket], threading.Lock] = {}

    def launcher(self, callee: Callee, given: Sequence[Source], user: Any) -> Any:
        """What a dispatcher keeps for a call. A mesh is always given exact shapes."""
        device, committed = self.place(given)
        if not isinstance(device, Device):
            return Launcher(callee._replace(notes=("a mesh takes no padding",)), given, user)
        return PaddedLauncher(self, callee, given, device, committed)

    def place(self, given: Sequence[Source] = ()) -> tuple[Any, bool]:
        weights = [describe_argument(weight)[0] for weight in self.callee.weights]
        return placement.choose_devices(
            [*given, *weights], self.callee.device, self.callee.requested
        )

    def serving(self, device: Device, sizes: Mapping[str, int]) -> tuple[Bucket, Launcher]:
        """The closest bucket or, until that is compiled, the smallest that holds the call."""
        key = device, (bucket := self.plan.closest(sizes))
        if (launcher := self._ready.get(key)) is not None:
            return bucket, launcher
        larger = [
            (other, launcher)
            for (place, other), launcher in self._ready.copy().items()
            if place is device and other.holds(bucket, sizes)
        ]
        if not larger:
            return self.compiled(device, sizes)
        if key not in self._asked:
            self._asked.add(key)
            background.submit((self, key), lambda: self._ahead(device, sizes))
        return min(larger, key=lambda item: item[0].volume)

    def compiled(self, device: Device, sizes: Mapping[str, int]) -> tuple[Bucket, Launcher]:
        """The closest bucket, once it is ready. Threads that ask for one share its compile."""
        while True:
            key = device, (bucket := self.plan.closest(sizes))
            try:
                with self._compiling.setdefault(key, threading.Lock()):
                    launcher = self._ready.get(key) or self._compile(device, bucket)
                    self._ready[key] = launcher
                    return bucket, launcher
            except CannotPad as refusal:
                self.plan.keep_exact(refusal)
            finally:
                self._compiling.pop(key, None)

    def _ahead(self, device: Device, sizes: Mapping[str, int], is_warmed: bool = False) -> None:
        """Also runs a new executable once, as XLA sets it up then, unless a user could tell."""
        is_new = (device, self.plan.closest(sizes)) not in self._ready
        launcher = self.compiled(device, sizes)[1]
        launcher.executable.is_warmed |= is_warmed
        if is_new and not launcher.executable.may_run_long:
            zeros = [buffers.to_device(np.zeros(x.shape, x.dtype), x) for x in launcher.inputs]
            for result in launcher.executable.run(zeros + launcher.weights)[0]:
                buffers.wait(result)

    def _compile(self, device: Device, bucket: Bucket) -> Launcher:
        (entry, options), graph = self.plan.program(bucket, self.callee.options), self.callee.graph
        if bucket.padded:
            graph = functools.partial(self.plan.padded_graph, *map(dict, bucket))
        assert entry.signature is not None
        notes = [f"{name} is padded to {capacity}" for name, capacity in bucket.padded]
        notes += [f"{name} is exact: {self.plan.exact[name]}" for name, _ in bucket.exact]
        callee = Callee(
            entry,
            trees.flatten([0] * len(entry.signature.outputs))[1],
            self.callee.weights,
            device,
            options,
            notes=tuple(notes),
            graph=graph,
        )
        types = [type.substitute(dict(bucket.exact)) for type in entry.signature.input_types]
        return Launcher(callee, [Placed(t, device, True) for t in types], self)

    def _forget(self, executable: Executable) -> None:
        for key, launcher in self._ready.copy().items():
            if launcher.executable is executable:
                self._ready.pop(key, None)
                self._asked.discard(key)
                self.evictions += executable.is_warmed

    def warm(self, ranges: Mapping[str, Any]) -> list[Callable[[], object]]:
        """A job for each bucket that these sizes need. The largest, which serves all, is first."""
        ends, (device, _) = self.plan.ends(ranges, "write {}=(1, 128)"), self.place()
        if not isinstance(device, Device):
            raise ArgumentError("a model on a mesh has no buckets to warm")
        return [
            functools.partial(self._ahead, device, sizes, is_warmed=True)
            for sizes in reversed(self.plan.covering(ends))
        ]


class PaddedLauncher:
    """A call of one shape. It pads and trims on the host, so a new shape compiles nothing."""

    is_direct = False

    def __init__(
        self,
        buckets: Buckets,
        callee: Callee,
        given: Sequence[Source],
        device: Device,
        committed: bool,
    ) -> None:
        self._buckets, self.callee, self._given = buckets, callee, given
        signature, self._device = buckets.plan.signature, device
        self._arguments = arguments = Arguments(callee, signature, given)
        self._sizes = {name: int(size) for name, size in arguments.sizes.items()}
        types = signature.input_types
        self._varying = [index for index, type in enumerate(types) if not type.is_static]
        arguments.send_to([Placed(t, device, committed) if t.is_static else None for t in types])
        self._results = [
            Placed(type.substitute(self._sizes), device, committed)
            for type in signature.output_types
        ]

    # It holds none, so nothing is left to forget when one is evicted.
    executable = None

    @property
    def closest(self) -> Launcher:
        return self._buckets.compiled(self._device, self._sizes)[1]

    def run(self, held: list[Any]) -> Any:
        if DEBUG_NANS.get() and self.callee.with_nan_checks is not None:
            return Launcher(self.callee, self._given).run(held)
        bucket, launcher = self._buckets.serving(self._device, self._sizes)
        results = map(_trimmed, launcher.run(self._padded(held, bucket, launcher)), self._results)
        return self.callee.result_tree.unflatten(results)

    def buffers_for(self, held: list[Any]) -> list[Any]:
        bucket, launcher = self._buckets.compiled(self._device, self._sizes)
        return launcher.buffers_for(self._padded(held, bucket, launcher))

    def _padded(self, held: list[Any], bucket: Bucket, launcher: Launcher) -> list[Any]:
        held, wanted = self._arguments.prepare(held), launcher.inputs
        for index in self._varying:
            held[index] = _padded(held[index], wanted[index + bool(bucket.padded)])
        if bucket.padded:
            sizes = np.array([self._sizes[name] for name, _ in bucket.padded], np.int64)
            held.insert(0, buffers.to_device(sizes, wanted[0], share=True))
        return held


def _padded(held: Any, placed: Placed) -> Any:
    if not isinstance(held, np.ndarray):
        if held.aval.type is placed.type:
            return buffers.move(held, placed)
        held = buffers.to_host(held)
    room = new_padding(placed.type)
    room[tuple(map(slice, held.shape))] = held
    return buffers.to_device(room, placed, share=True)


def new_padding(type: TensorType) -> np.ndarray[Any, Any]:
    """Any values would do. Zeros keep a loop over garbage, or a subnormal, from being slow."""
    return np.zeros(type.shape, type.dtype)  # type: ignore[arg-type]


def _trimmed(y: Array, placed: Placed) -> Array:
    if y._type is placed.type:
        return Array(y._data, placed)
    corner = buffers.to_host(y._data)[tuple(map(slice, placed.shape))]
    return Array(buffers.to_device(np.array(corner, order="C"), placed, share=True), placed)
