"""Gives `hostler.debug_print` and `hostler.check` their meaning, by calls back to the host."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hostler.errors import ArgumentError, CheckError
from hostler.ir import dtypes, ops
from hostler.ir.builder import emit_all
from hostler.ir.graph import Value
from hostler.ir.types import TensorType
from hostler.location import Location
from hostler.runtime import cuda
from hostler.specialize.kernels.table import Site
from hostler.specialize.kernels.vendor_call import VendorCall

_TURN = TensorType((), dtypes.float32)
_OPTIONS = {
    "hostler.debug_print": {"message": str},
    "hostler.check": {"message": str, "file": str, "line": int},
}


class HostEffects:
    """The callbacks of one executable, and the checks that failed in its current run."""

    def __init__(self) -> None:
        self.callbacks: list[Callable[..., Any]] = []
        self._failures: list[tuple[str, Location]] = []
        self._reported: set[str] = set()
        self._running = threading.Lock()

    @staticmethod
    def serves(site: Site) -> bool:
        options = {name: type(held) for name, held in site.options.items()}
        return (
            options == _OPTIONS.get(site.name)
            and site.version == 1
            and site.operands[:1] == site.results == (_TURN,)
        )

    def build(self, site: Site, *operands: Value) -> Sequence[Value]:
        options = site.options

        def callback(turn: Any, *arrays: Any) -> tuple[Any, ...]:
            if site.name == "hostler.debug_print":
                print(_filled(options["message"], arrays), flush=True)
            elif not np.all(arrays[0]) and options["message"] not in self._reported:
                self._reported.add(options["message"])
                location = Location(options["file"], options["line"])
                self._failures.append((_filled(options["message"], arrays[1:]), location))
            return (np.zeros((), np.float32),)

        if site.device.platform == "gpu":
            cuda.register_callbacks()
        config = (("index", np.uint64(len(self.callbacks))),)
        self.callbacks.append(callback)
        target = f"xla_ffi_python_{site.device.platform}_callback"
        return emit_all(VendorCall(target, site.results, config, side_effect=True), *operands)

    def run(self, start_and_wait: Callable[[], Any]) -> tuple[Any, list[CheckError]]:
        """The results of one whole run, and its failed checks in order, one for each message."""
        with self._running:
            self._failures, self._reported = [], set()
            results = start_and_wait()
            return results, [CheckError(text, location=where) for text, where in self._failures]


def _filled(template: str, arrays: Sequence[Any]) -> str:
    try:
        return ops.fill_template(template, arrays)
    except (ArgumentError, ValueError):
        # Only a file from elsewhere can hold such a message, and a callback must not raise.
        return template
