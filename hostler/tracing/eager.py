"""Lets a function written for traced arrays also run at once, on concrete ones."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, ParamSpec, Protocol, TypeVar, overload

import numpy as np

from hostler.errors import Error, TraceError, user_facing
from hostler.ir import dtypes
from hostler.ir.builder import TraceNotes, state
from hostler.ir.graph import Value
from hostler.runtime import trees
from hostler.runtime.array import Array
from hostler.runtime.conversion import elements, host_array
from hostler.runtime.dispatch import Launcher, describe_argument, launcher_for, parameter_for
from hostler.tracing import tracer

P = ParamSpec("P")
T = TypeVar("T")

# Each executable holds memory mappings, of which a process may have only so many.
MAX_EAGER_PROGRAMS = 2048
_eager: OrderedDict[Hashable, Launcher] = OrderedDict()
_eager_lock = threading.Lock()
_DOUBLED = {dtypes.float32: dtypes.float64, dtypes.complex64: dtypes.complex128}


def freeze(option: Any) -> Any:
    """A key for a static argument, which tells 1, 1.0 and True apart, and 0.0 from -0.0."""
    cls = type(option)
    if option is None or cls is int or cls is str:
        return option
    if cls is tuple or cls is list:
        return (cls, *map(freeze, option))
    if cls is float or cls is complex or isinstance(option, np.floating):
        return cls, repr(option)
    if cls is slice:
        return cls, freeze((option.start, option.stop, option.step))
    if cls is dict:
        return cls, freeze(list(option.items()))
    if isinstance(option, Array | np.ndarray):
        array = np.asarray(option)
        return array.dtype, array.shape, array.tobytes()
    try:
        hash(option)
    except TypeError:
        raise TraceError(
            f"a static argument must be hashable, and a {cls.__name__} is not"
        ) from None
    return cls, option


def _as_arrays(result: Any) -> Any:
    if isinstance(result, Value):
        return Array(result)
    if isinstance(result, Array):
        return result
    return trees.map_leaves(lambda leaf: Array(leaf) if isinstance(leaf, Value) else leaf, result)


class _Decorator(Protocol):
    @overload
    def __call__(self, function: Callable[P, Value | Array]) -> Callable[P, Array]: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, function: Callable[P, Any]) -> Callable[P, Any]: ...


def operation(*arrays: str, lists: str | tuple[str, ...] = ()) -> _Decorator:
    """Makes a public array function of one that builds values and returns them, or a tree of them.

    In a trace it adds its nodes. Outside one it is compiled whole, once per signature. The
    parameters in `arrays` take one array each, and those in `lists` a sequence of arrays. Both are
    passed at run time, even Python scalars. The others are static. A keyword `device` says where
    to run.
    """
    listed = [lists] if isinstance(lists, str) else lists
    operands = dict.fromkeys(arrays, True) | dict.fromkeys(listed, False)
    return functools.partial(_operation, operands)  # type: ignore[return-value]


def _operation(operands: dict[str, bool], function: Callable[P, Any]) -> Callable[P, Any]:
    code = function.__code__
    positional = code.co_varnames[: code.co_argcount]
    variadic = (
        code.co_varnames[code.co_argcount + code.co_kwonlyargcount]
        if code.co_flags & inspect.CO_VARARGS
        else ""
    )

    def run_eagerly(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # The common call, with only arrays that are on a device, is known by their places.
        places = (function, *[x._placed if type(x) is Array else None for x in args])
        if not kwargs and (launcher := _eager.get(places)):
            return launcher([x._data for x in args])
        names = [*positional, *[variadic] * (len(args) - len(positional))]
        given: dict[Any, Any] = dict(enumerate(args))
        given.update(kwargs)
        dynamic, slots, static = [], [], []
        for slot, argument in given.items():
            takes_one = operands.get(names[slot] if isinstance(slot, int) else slot)
            if takes_one is None or _fits_no_buffer(argument):
                static.append((slot, freeze(argument)))
                continue
            slots.append(slot)
            dynamic.append(_eager_operand(argument, takes_one, given))
        leaves, structure = trees.flatten(dynamic)
        described = [describe_argument(leaf) for leaf in leaves]
        sources = [source for source, _ in described]
        is_common = not (kwargs or static or None in places)
        key = places if is_common else (function, tuple(slots), tuple(static), structure, *sources)
        launcher = _eager.get(key)
        if launcher is None:

            def on_arrays(*arrays: Array) -> Any:
                filled = given | dict(zip(slots, structure.unflatten(arrays), strict=True))
                return function(*[filled.pop(index) for index in range(len(args))], **filled)

            labels = [
                (names[slot] if isinstance(slot, int) else slot) + path
                for slot, tree in zip(slots, dynamic, strict=True)
                for path in trees.paths(trees.flatten(tree)[1])
            ]
            traced = tracer.trace(on_arrays, list(map(parameter_for, sources)), labels)
            # The next call may come from another line.
            int_uses = tuple((index, dtype, None) for index, dtype, _ in traced.int_uses)
            traced = dataclasses.replace(traced, int_uses=int_uses)
            launcher = launcher_for(traced, sources, kwargs.get("device"))
            launcher.lines_are_stale = True
            with _eager_lock:
                _eager[key] = launcher
                if len(_eager) > MAX_EAGER_PROGRAMS:
                    _eager.popitem(last=False)
        return launcher([held for _, held in described])

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> Any:
        try:
            if state.builder is None:
                return run_eagerly(args, kwargs)
            return _as_arrays(function(*args, **kwargs))
        except Error as error:
            error.without_our_frames()
            raise

    # Users get an `Array` where the function gives a `Value`.
    function.__annotations__.pop("return", None)
    return wrapper


def _fits_no_buffer(argument: Any) -> bool:
    return isinstance(argument, str) or (type(argument) is int and not -(2**63) <= argument < 2**64)


def _eager_operand(argument: Any, takes_one: bool, given: dict[Any, Any]) -> Any:
    if not isinstance(argument, list | tuple):
        return argument
    if not takes_one:
        return [_eager_operand(item, True, given) for item in argument]
    array = host_array(argument)
    # As in a trace, Python floats that meet float64 must not be rounded to float32 on the way.
    if array.dtype in _DOUBLED and any(map(_is_double, elements(list(given.values())))):
        return host_array(argument, _DOUBLED[array.dtype])
    return array


def _is_double(x: Any) -> bool:
    dtype = getattr(x, "dtype", x)
    return isinstance(dtype, np.dtype) and dtype in _DOUBLED.values()


def staged(function: Callable[P, T]) -> Callable[P, T]:
    """For a function that takes Python functions, which may behave differently at each call.

    Outside a trace it is traced at every call, and compiled when its graph is a new one.
    """

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        if state.builder is not None:
            return function(*args, **kwargs)
        traced = tracer.trace(
            lambda: function(*args, **kwargs), (), notes=TraceNotes(runs_once=True)
        )
        return launcher_for(traced, ())([])

    return user_facing(wrapper)
