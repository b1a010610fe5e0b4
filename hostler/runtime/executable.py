"""Compiles a portable artifact for one device. Every program reaches a device through here."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence

from hostler.ir.errors import CheckError, CompileError
from hostler.ir.types import TensorType
from hostler.runtime import disk_cache, pjrt
from hostler.runtime.buffers import Placed, check_result_sizes
from hostler.runtime.devices import Device
from hostler.runtime.pjrt import Buffer
from hostler.runtime.specialize import Options, Specialized, specialize


class Executable:
    """`run(buffers)` starts the program and returns its result buffers, perhaps not yet ready.

    The types are those of this call, with no symbolic size. `run` may raise `pjrt.XlaError`. A
    program that prints or checks runs to its end, and then raises for its first failed check.
    """

    def __init__(
        self,
        bytecode: bytes,
        input_types: Sequence[TensorType],
        output_types: Sequence[TensorType],
        device: Device,
        options: Options,
    ) -> None:
        self.device = device
        self.options = options
        self.output_types = tuple(output_types)
        check_result_sizes(output_types, device)
        specialized = specialize(bytecode, input_types, output_types, device, options)
        self.choices = specialized.choices
        self.tuning = specialized.tuning
        self._effects = specialized.effects
        try:
            self.loaded = _load(specialized, device)
        except pjrt.XlaError as error:
            cause = str(error).strip().splitlines()[0]
            raise CompileError(f"XLA cannot compile the program for {device}", cause) from None
        self._handlers = [Placed(type, device, True).handler for type in output_types]
        self.run: Callable[[Sequence[Buffer]], list[Buffer]] = (
            pjrt.runner(self.loaded, self._handlers) if self._effects is None else self._run_checked
        )

    def run_to_end(self, buffers: Sequence[Buffer]) -> tuple[list[Buffer], list[CheckError]]:
        """The results, and the checks that failed."""
        if self._effects is None:
            return self.run(buffers), []
        return self._effects.run(lambda: pjrt.run_to_end(self.loaded, buffers, self._handlers))

    def _run_checked(self, buffers: Sequence[Buffer]) -> list[Buffer]:
        results, failures = self.run_to_end(buffers)
        if failures:
            raise failures[0]
        return results


def _load(program: Specialized, device: Device) -> pjrt.LoadedExecutable:
    bytecode, flags, handle = program.bytecode, program.flags, device._handle
    if program.effects is not None:
        return pjrt.compile(bytecode, handle, flags, program.effects.callbacks)
    if not disk_cache.is_on():
        return pjrt.compile(bytecode, handle, flags)
    name = disk_cache.key(bytecode, pjrt.describe_device(handle), flags)
    if (stored := disk_cache.read(name)) is not None:
        with contextlib.suppress(pjrt.XlaError):
            return pjrt.deserialize(stored, handle, flags)
    loaded = pjrt.compile(bytecode, handle, flags)
    with contextlib.suppress(pjrt.XlaError):
        disk_cache.write(name, loaded.serialize())
    return loaded
