"""Compiles a portable artifact for a device or a mesh. Every program runs through here."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Sequence

from hostler.errors import CheckError, CompileError
from hostler.ir.types import TensorType
from hostler.runtime import disk_cache, pjrt, sharding
from hostler.runtime.buffers import Placed, check_result_sizes
from hostler.runtime.pjrt import Buffer
from hostler.runtime.sharding import Mesh, NamedSharding, Place, Target
from hostler.specialize.core import Options, Specialized, specialize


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
        device: Target,
        options: Options,
    ) -> None:
        self.device = device
        self.options = options
        self.output_types = tuple(output_types)
        self.input_types = tuple(input_types)
        self.input_places: Sequence[Place]
        self.output_places: Sequence[Place]
        if isinstance(device, Mesh):
            self.input_places = options.in_shardings
            self.output_places = self._partition(bytecode, device)
        else:
            check_result_sizes(output_types, device)
            self._compile(bytecode, options)
            self.input_places = [device] * len(input_types)
            self.output_places = [device] * len(output_types)
        self._handlers = [
            placed.handler
            for placed in map(Placed, output_types, self.output_places, itertools.repeat(True))
        ]
        self.run: Callable[[Sequence[Buffer]], list[Buffer]] = (
            pjrt.runner(self.loaded, self._handlers) if self._effects is None else self._run_checked
        )

    def _compile(self, bytecode: bytes, options: Options) -> None:
        target = self.device
        specialized = specialize(bytecode, self.input_types, self.output_types, target, options)
        self.choices = specialized.choices
        self.tuning = specialized.tuning
        self._effects = specialized.effects
        if isinstance(target, Mesh):
            left_open = tuple(given is None for given in options.out_shardings)
            plan = pjrt.Plan(tuple(d._handle for d in target._flat), specialized.flags, left_open)
        else:
            plan = pjrt.Plan((target._handle,), specialized.flags)
        try:
            self.loaded = _load(specialized, plan)
        except pjrt.XlaError as error:
            cause = str(error).strip().splitlines()[0]
            if not (specialized.flags or any(choice.kernel for choice in specialized.choices)):
                raise CompileError(f"XLA cannot compile the program for {target}", cause) from None
            # An installed library may lack what a kernel's predicate took for granted.
            self._compile(bytecode, dataclasses.replace(options, kernels="portable"))
            reason = f"XLA refused the program with kernels and tuning: {cause}"
            self.choices = [choice._replace(reason=reason) for choice in self.choices]
            self.tuning = [reason] if specialized.tuning else []

    def _partition(self, bytecode: bytes, mesh: Mesh) -> list[NamedSharding]:
        """Compiles for a mesh. Returns how the results lie."""
        options = self.options
        check_result_sizes(self.output_types, mesh)
        self._compile(bytecode, options)
        chosen = pjrt.output_shardings(self.loaded) if mesh.size > 1 else []
        # A result that lies as an argument does takes its spelling, so a loop compiles once.
        spellings = {
            (type, str(given._for_xla(type.rank))): given
            for type, given in reversed(
                list(zip(self.input_types, options.in_shardings, strict=True))
            )
            if given.mesh is mesh
        }
        found, all_named = [], True
        for index, (type, asked) in enumerate(
            zip(self.output_types, options.out_shardings, strict=True)
        ):
            if asked is None:
                asked, is_same = sharding.replicated(mesh), True
                if chosen:
                    asked, is_same = sharding.from_xla(chosen[index], mesh, type)
                asked = spellings.get((type, str(asked._for_xla(type.rank))), asked)
                all_named &= is_same
            found.append(asked)
        if not all_named:
            self._compile(bytecode, dataclasses.replace(options, out_shardings=tuple(found)))
        return found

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


def _load(program: Specialized, plan: pjrt.Plan) -> pjrt.LoadedExecutable:
    bytecode = program.bytecode
    if program.effects is not None:
        return pjrt.compile(bytecode, plan, program.effects.callbacks)
    # GPUs in several processes tune a program together, so none of them may skip the compile.
    if not disk_cache.is_on() or len({device.process_index for device in plan.devices}) > 1:
        return pjrt.compile(bytecode, plan)
    # The shardings are in the bytecode.
    target = repr((list(map(pjrt.describe_device, plan.devices)), plan.open_results))
    name = disk_cache.key(bytecode, target, plan.flags)
    if (stored := disk_cache.read(name)) is not None:
        with contextlib.suppress(pjrt.XlaError):
            return pjrt.deserialize(stored, plan)
    loaded = pjrt.compile(bytecode, plan)
    with contextlib.suppress(pjrt.XlaError):
        disk_cache.write(name, loaded.serialize())
    return loaded
