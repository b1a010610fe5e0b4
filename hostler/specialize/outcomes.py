"""What specializing says of a program, beside its bytecode."""

from __future__ import annotations

from typing import NamedTuple

from hostler.ir.types import TensorType

NONE_IS_BETTER = "no kernel is better"


class Choice(NamedTuple):
    """What became of a site: the kernel that runs, or None and why the portable form does."""

    site: str
    operands: tuple[TensorType, ...]
    kernel: str | None
    reason: str = ""

    @property
    def is_refused(self) -> bool:
        """Whether the device has a kernel for such a site, and none took this one."""
        return self.kernel is None and not self.reason.startswith(NONE_IS_BETTER)


class Check(NamedTuple):
    """One that the program's extra results report. They hold the arrays that it shows."""

    message: str
    file: str
    line: int
    shown: tuple[TensorType, ...]
