"""Ops that are run for what they do on the host, and have no results."""

from __future__ import annotations

import re
import string
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from hostler.errors import ArgumentError
from hostler.ir import dtypes
from hostler.ir.ops.base import CompositeOp, Types, attributed
from hostler.ir.ops.control import Composite
from hostler.ir.types import TensorType

# How the message of each check that `debug_nans` adds begins.
NAN_MESSAGE = "the first NaN arose in "
# Python's format specs for numbers, with a width and a precision of at most two digits.
_SPEC = re.compile(r"(.?[<>=^])?[-+ ]?z?#?0?\d{0,2}[,_]?(\.\d{1,2})?[bdeEfFgGoxX%]?")


def _fields(template: str, count: int) -> Iterator[tuple[str, int | None, str]]:
    """(text, the operand that follows it, its spec). Fields are operand numbers, and no more."""
    try:
        parts = list(string.Formatter().parse(template))
    except ValueError as error:
        raise ArgumentError(f"the message {template!r} is no format string: {error}") from None
    for text, field, spec, _ in parts:
        if field is None:
            yield text, None, ""
        elif (
            re.fullmatch(r"[0-9]{1,4}", field)
            and int(field) < count
            and _SPEC.fullmatch(spec or "")
        ):
            yield text, int(field), spec or ""
        else:
            raise ArgumentError(f"the message {template!r} cannot be filled from {count} arrays")


def fill_template(template: str, arrays: Sequence[np.ndarray[Any, Any]]) -> str:
    def show(array: np.ndarray[Any, Any], spec: str) -> str:
        if not spec:
            return str(array)
        return np.array2string(
            array, formatter={"all": lambda x: format(np.asarray(x).item(), spec)}
        )

    listed = _fields(template, len(arrays))
    return "".join(
        text + ("" if at is None else show(arrays[at], spec)) for text, at, spec in listed
    )


def _check_template(template: str, shown: Types) -> None:
    try:
        fill_template(template, [np.zeros((), type.dtype) for type in shown])
    except ArgumentError:
        raise
    except ValueError as error:
        raise ArgumentError(f"the message {template!r} does not suit its arrays: {error}") from None


class Effect(CompositeOp, abstract=True):
    """Its decomposition does nothing, so another runtime skips it."""

    effectful = True


@attributed
class DebugPrint(Effect):
    """Prints `message`, in which `{0}` or `{0:.3f}` stands for operand 0."""

    message: str

    def result_types(self, *shown: TensorType) -> Types:
        _check_template(self.message, shown)
        return ()


@attributed
class Check(Effect):
    """Makes the call raise unless the first operand is all true. The others fill `message`.

    `file` and `line` say where the check stands, if not at its node.
    """

    message: str
    file: str = ""
    line: int = 0

    def result_types(self, holds: TensorType, *shown: TensorType) -> Types:
        self.check_dtype(holds, dtypes.BOOL, "conditions")
        _check_template(self.message, shown)
        return ()


class EffectComposite(Composite, abstract=True):
    """An `Effect` as it is lowered."""

    effectful = True
