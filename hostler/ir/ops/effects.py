"""Ops that are run for what they do on the host, and have no results."""

from __future__ import annotations

import re
import string
from collections.abc import Iterator, Mapping, Sequence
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


def template_fields(template: str, count: int) -> Iterator[tuple[str, list[int], str]]:
    """(text, the operand that follows it if any, its spec). Fields are operand numbers, no more.

    `{0/2}` is the corner of operand 0 whose shape operand 2 gives. Padding writes that.
    """
    try:
        parts = list(string.Formatter().parse(template))
    except ValueError as error:
        raise ArgumentError(f"the message {template!r} is no format string: {error}") from None
    for text, field, spec, _ in parts:
        if field is None:
            yield text, [], ""
        elif (
            re.fullmatch(r"[0-9]{1,4}(/[0-9]{1,4})?", field)
            and max(numbers := [*map(int, field.split("/"))]) < count
            and _SPEC.fullmatch(spec or "")
        ):
            yield text, numbers, spec or ""
        else:
            raise ArgumentError(f"the message {template!r} cannot be filled from {count} arrays")


def with_trimmed_fields(template: str, shapes: Mapping[int, int]) -> str:
    """The template, with each operand in `shapes` cut to the shape that another one gives."""
    parts = []
    for text, at, spec in template_fields(template, 10_000):
        numbers = [at[0], shapes[at[0]]] if at and at[0] in shapes else at
        field = f"{{{'/'.join(map(str, numbers))}:{spec}}}" if at else ""
        parts.append(text.replace("{", "{{").replace("}", "}}") + field)
    return "".join(parts)


def fill_template(template: str, arrays: Sequence[np.ndarray[Any, Any]]) -> str:
    def show(spec: str, array: np.ndarray[Any, Any], shape: Any = None) -> str:
        if shape is not None and array.ndim == shape.size and shape.dtype.kind == "i":
            array = array[tuple(map(slice, shape.flat))]
        if not spec:
            return str(array)
        return np.array2string(
            array, formatter={"all": lambda x: format(np.asarray(x).item(), spec)}
        )

    listed = template_fields(template, len(arrays))
    return "".join(
        text + (show(spec, *(arrays[n] for n in at)) if at else "") for text, at, spec in listed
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
