"""Printing and checking inside compiled code, and finding where a NaN arose."""

from __future__ import annotations

import contextlib
import string
from collections.abc import Iterator
from typing import Any

from hostler.errors import ArgumentError
from hostler.ir import dtypes, ops
from hostler.ir.builder import emit_all
from hostler.ir.graph import Value
from hostler.runtime import trees
from hostler.runtime.array import ArrayLike
from hostler.runtime.conversion import is_array_like
from hostler.runtime.launch import DEBUG_NANS
from hostler.tracing import values
from hostler.tracing.eager import staged


def _literally(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


def _template(
    message: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[str, list[Value]]:
    """The message with each array as a numbered field, and all else filled in already."""
    formatter, pieces, automatic = string.Formatter(), [], iter(range(len(args) + 1))
    shown: list[Value] = []

    def field_of(leaf: Any, spec: str) -> str:
        if isinstance(leaf, str) or not is_array_like(leaf):
            return format(leaf, spec)
        shown.append(values.to_traced(leaf)._data)
        return f"\0{len(shown) - 1}:{spec}\1"

    try:
        for text, name, spec, _ in formatter.parse(message):
            pieces.append(_literally(text))
            if name is not None:
                held, _ = formatter.get_field(name or str(next(automatic)), args, kwargs)
                leaves, structure = trees.flatten(held)
                fields = [field_of(leaf, spec or "") for leaf in leaves]
                described = (
                    fields[0] if leaves and leaves[0] is held else trees.describe(structure, fields)
                )
                pieces.append(_literally(described).replace("\0", "{").replace("\1", "}"))
    except (LookupError, AttributeError, TypeError, ValueError) as error:
        raise ArgumentError(
            f"the message {message!r} does not fit its arguments: {error!r}"
        ) from None
    return "".join(pieces), shown


@staged
def debug_print(message: str, /, *args: Any, **kwargs: Any) -> None:
    """Prints `message.format(*args, **kwargs)` each time the program gets here, in program order.

    A spec such as `{:.3f}` applies to each element. Under `vmap` each lane prints a line. A call
    of a program that prints returns when that program has ended.
    """
    template, shown = _template(message, args, kwargs)
    emit_all(ops.DebugPrint(template), *shown)


@staged
def check(pred: ArrayLike, message: str = "a check failed", /, *args: Any, **kwargs: Any) -> None:
    """Makes the call raise a `CheckError`, at this line, unless every element of `pred` is true.

    `message` is filled in as by `debug_print`. The program still runs to its end.
    """
    if not isinstance(message, str):
        raise ArgumentError(f"the message of check is a string, not a {type(message).__name__}")
    template, shown = (
        _template(message, args, kwargs) if args or kwargs else (_literally(message), [])
    )
    emit_all(ops.Check(template), values.to_value(values.to_traced(pred), dtypes.bool_), *shown)


@contextlib.contextmanager
def debug_nans(enabled: bool = True) -> Iterator[None]:
    """Within the block, in this thread, a call whose results hold a new NaN raises a `CheckError`.

    It names the op and the user's line where the first NaN arose, in a backward pass too. Calls
    are slower, and donate nothing. HOSTLER_DEBUG_NANS=1 turns this on for the whole process.
    """
    token = DEBUG_NANS.set(enabled)
    try:
        yield
    finally:
        DEBUG_NANS.reset(token)
