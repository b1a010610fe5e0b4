"""Names captured arrays after the variables that hold them, as in `params.layers.0.weight`."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import inspect
import itertools
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from hostler.runtime.model import EntryPoint, Model

# The search only makes names nicer, so it gives up in a very large heap.
MAX_VISITS = 200_000


def find_names(roots: Iterable[Any], arrays: Iterable[Any]) -> dict[int, str]:
    """The shortest path from a function to each array that it can reach, by the array's id."""
    wanted = {id(array) for array in arrays}
    names: dict[int, str] = {}
    pending = collections.deque(("", root) for root in roots)
    # Holding each object keeps its id from being used again.
    seen: dict[int, Any] = {}
    while pending and len(names) < len(wanted) and len(seen) < MAX_VISITS:
        path, held = pending.popleft()
        if id(held) in seen:
            continue
        seen[id(held)] = held
        if id(held) in wanted:
            names[id(held)] = path
        else:
            pending += itertools.islice(_reach(path, held), MAX_VISITS - len(pending))
    return names


def _reach(path: str, held: Any) -> Iterator[tuple[str, Any]]:
    """A function's variables start a new path. A container's items go on with its own."""
    if isinstance(held, functools.partial):
        yield "", held.func
        yield from held.keywords.items()
        with contextlib.suppress(TypeError, ValueError):
            yield from zip(inspect.signature(held.func).parameters, held.args, strict=False)
    elif isinstance(held, types.MethodType):
        yield path, held.__self__
        yield "", held.__func__
    elif isinstance(held, types.FunctionType):
        yield from _variables(held)
    elif not isinstance(held, type | types.ModuleType):
        if "__wrapped__" in getattr(held, "__dict__", ()):
            yield path, held.__wrapped__
            return
        for key, item in _items(held):
            yield (f"{path}.{key}" if path else str(key)), item
        if isinstance(call := inspect.getattr_static(held, "__call__", None), types.FunctionType):
            yield "", call


def _variables(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            yield name, cell.cell_contents
    defaults = reversed(function.__defaults__ or ())
    yield from zip(reversed(code.co_varnames[: code.co_argcount]), defaults, strict=False)
    yield from (function.__kwdefaults__ or {}).items()
    if function.__globals__.get("__name__", "").startswith("hostler."):
        return
    codes = [code]
    while codes:
        code = codes.pop()
        codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
        yield from (
            (n, function.__globals__[n]) for n in code.co_names if n in function.__globals__
        )


def _items(held: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(held, Model | EntryPoint):
        return held._weights.items()
    if isinstance(held, dict):
        return held.items()
    if isinstance(held, tuple | list):
        return zip(getattr(held, "_fields", range(len(held))), held, strict=True)
    if dataclasses.is_dataclass(held):
        return [(field.name, getattr(held, field.name, None)) for field in dataclasses.fields(held)]
    found = getattr(held, "__dict__", None)
    return found.items() if isinstance(found, Mapping) else ()
