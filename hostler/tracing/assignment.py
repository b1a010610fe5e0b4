"""Assignment to arrays in a trace, which must neither leak traced values nor vanish in silence.

A traced function may change an array from outside. Every name of it sees that until the function
returns, and then the array gets its old contents back.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import sys
from collections.abc import Callable, Sequence
from types import CodeType, FrameType
from typing import Any

from hostler.errors import warn
from hostler.ir.builder import Captured, current, state
from hostler.runtime import trees
from hostler.runtime.array import Array
from hostler.runtime.conversion import Parameter
from hostler.tracing import tracer, values

# BINARY_OP's arguments for `+=` to `^=`.
_IN_PLACE_CODES = range(13, 26)


class _Probe:
    def __iadd__(self, _: object) -> Any:
        return sys.getrefcount(self)

    def __setitem__(self, counts: list[int], _: object) -> None:
        counts.append(sys.getrefcount(self))


def _reference_counts() -> list[Any]:
    named: Any = _Probe()
    named += None
    counts = [named]
    _Probe()[counts] = None
    return counts


# The references that `__iadd__` sees to an array with one name, and `__setitem__` to one with none.
ONE_NAME, NO_NAME = _reference_counts()


def is_own(x: Array) -> bool:
    """Whether x belongs to the function that is running."""
    if state.builder is None or x._placed is not None:
        return state.builder is None
    return type(x) is Array and (
        x._data.owner is state.builder.mark or isinstance(x._data, Captured)
    )


def is_argument(x: Any) -> bool:
    """Whether the running function was passed x without being traced on it."""
    with contextlib.suppress(ValueError):  # A dict's keys may have no order.
        shared = state.builder.shared_arguments if state.builder else ()
        return any(leaf is x for leaf in trees.leaves(shared))
    return False


def assign(x: Array, new: Array) -> None:
    if not is_own(x):
        current().on_exit.append(functools.partial(Array.__init__, x, x._data, x._placed))
        new = Array(current().adopt(values.to_value(new)))
    x._data, x._placed = new._data, new._placed


class NeedsOwnCopy(BaseException):
    """The function changes an argument that is a NumPy array, which can hold no traced values."""


def check_numpy_target(x: Any, frame: FrameType) -> None:
    """For a NumPy array on the left of an operator in that frame, which may be one in place."""
    opcode, argument = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]
    if dis.opname[opcode] != "BINARY_OP" or argument not in _IN_PLACE_CODES:
        return
    if is_argument(x):
        raise NeedsOwnCopy(x)
    if _is_never_read(frame.f_code, frame.f_lasti):
        warn(
            "an operator in place with a hostler array does not change a NumPy array, so this "
            "result is lost: return it, or make the array with hl.asarray"
        )


@functools.lru_cache(maxsize=256)
def _is_never_read(code: CodeType, offset: int) -> bool:
    """Whether the operator at this offset updates a local variable that nothing else reads."""
    uses = [
        (step.offset, step.opname.startswith("STORE") and not place, name)
        for step in dis.get_instructions(code)
        if "_FAST" in step.opname
        for place, name in enumerate(
            step.argval if isinstance(step.argval, tuple) else [step.argval]
        )
    ]
    after = next(step.offset for step in dis.get_instructions(code) if step.offset > offset)
    targets = [name for at, stores, name in uses if at == after and stores]
    return [name for _, stores, name in uses if name in targets and not stores] == targets != []


def trace_sharing(
    function: Callable[..., Any], shared: Any, parameters: Sequence[Parameter], names: Sequence[str]
) -> tracer.Traced:
    """Traces `function(shared, *arrays)`, which may assign to the arrays in the tree `shared`."""
    changed: set[int] = set()

    def run(*arrays: Array) -> Any:
        tree = shared
        if changed:
            own = {id(x): Array(values.to_value(x)) for x in trees.leaves(tree) if id(x) in changed}
            tree = trees.map_leaves(lambda x: own.get(id(x), x), tree)
        current().shared_arguments = tree
        return function(tree, *arrays)

    while True:
        try:
            return tracer.trace(run, parameters, names)
        except NeedsOwnCopy as signal:
            changed.add(id(signal.args[0]))
