"""Specializes one bucket, as the files that the C runner gives to a plugin."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from hostler.artifact import versions
from hostler.artifact.signature import Entry
from hostler.compiler import mlir
from hostler.ir import dtypes
from hostler.ir.types import TensorType
from hostler.preparation import compile_options, rewrites
from hostler.preparation.folder import Part, part
from hostler.runtime import buffers, devices, program_cache
from hostler.specialize import small_loops, tuning
from hostler.specialize.core import Options, Specialized
from hostler.specialize.kernels.cpu import library
from hostler.specialize.outcomes import Check, Choice
from hostler.specialize.target import Target

# The first to take a kernel's attributes as a dictionary.
_OLDEST_VERSION = "1.3.0"


class Program(NamedTuple):
    module: Part
    options: Part
    kernels: Sequence[Part]
    version: str
    # With checks, their state follows the outputs, as in `specialize/checks.py`.
    results: Sequence[TensorType]
    checks: Sequence[Check]
    choices: Sequence[Choice]
    # What Python would have done, and C will not.
    losses: Sequence[str]


class ProgramWriter:
    """For one target. It builds each C++ library once."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._libraries: dict[str, Part] = {}
        self._failures: dict[str, str] = {}

    def write(self, entry: Entry, input_types: Sequence[TensorType], options: Options) -> Program:
        losses = []
        if rewrites.PRINT.encode() in entry.bytecode:
            entry = dataclasses.replace(entry, bytecode=rewrites.without_prints(entry.bytecode))
            losses.append("debug_print prints nothing")
        program = self._specialize(entry, input_types, options)
        if self._target.platform == "cpu":
            buffers.check_result_sizes(program.output_types, devices.resolve("cpu"))
        # That flag names a file of this machine, and only saves compile time.
        flags = {name: x for name, x in program.flags.items() if name not in tuning.FEW_TILES}
        if flags.pop(small_loops.FLAG, None):
            losses.append("a loop over small arrays is not made one kernel, so it runs slower")
        kernels = {name: self._libraries[name] for name in library.names_in(program.bytecode)}
        shown = [rewrites.shown_as(type) for check in program.checks for type in check.shown]
        state = [TensorType((), dtypes.int32), *shown] if program.checks else []
        # A process may open folders whose kernels have one name and different code.
        renamed = {name: kernel.name for name, kernel in kernels.items()}
        write = functools.partial(
            rewrites.for_plugin, program.bytecode, self._target, renamed, shown
        )
        try:
            bytecode = write(version := _OLDEST_VERSION)
        except mlir.MlirFailure:
            bytecode = write(version := versions.oldest_where(write) or mlir.NEWEST_VERSION)
        return Program(
            part("program", [bytecode]),
            part("options", [compile_options.encoded(flags)]),
            list(kernels.values()),
            version,
            [*program.output_types, *state],
            program.checks,
            program.choices,
            losses,
        )

    def _specialize(
        self, entry: Entry, input_types: Sequence[TensorType], options: Options
    ) -> Specialized:
        """A kernel whose library cannot be built is left out."""
        refused = tuple(sorted(self._failures.items()))
        options = dataclasses.replace(options, refused=refused)
        program = program_cache.specialized(entry, input_types, self._target, options)
        untried = set(library.names_in(program.bytecode)) - self._libraries.keys()
        with ThreadPoolExecutor(os.cpu_count()) as builders:
            for name, built in [(n, builders.submit(library.compiled, n)) for n in untried]:
                try:
                    self._libraries[name] = part("kernel", [built.result()])
                except (library.BuildFailure, OSError) as failure:
                    self._failures[name] = str(failure)
        if len(self._failures) > len(refused):
            return self._specialize(entry, input_types, options)
        return program
