"""Compiles a portable artifact for one device. Every program reaches a device through here."""

from __future__ import annotations

from collections.abc import Sequence

from hostler.ir.errors import CompileError
from hostler.ir.types import TensorType
from hostler.runtime import pjrt
from hostler.runtime.buffers import Placed, check_result_sizes
from hostler.runtime.devices import Device
from hostler.runtime.specialize import Options, specialize


class Executable:
    """`run(buffers)` starts the program and returns its result buffers, perhaps not yet ready.

    The types are those of this call, with no symbolic size. `run` may raise `pjrt.XlaError`.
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
        try:
            self.loaded = pjrt.compile(specialized.bytecode, device._handle, specialized.flags)
        except pjrt.XlaError as error:
            cause = str(error).strip().splitlines()[0]
            raise CompileError(f"XLA cannot compile the program for {device}", cause) from None
        handlers = [Placed(type, device, True).handler for type in output_types]
        self.run = pjrt.runner(self.loaded, handlers)
