"""The one way from a Python call to an executable, for `jit`, eager calls and loaded models."""

from __future__ import annotations

import operator
import threading
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

from hostler.errors import Error, user_facing
from hostler.ir.builder import state
from hostler.runtime import trees
from hostler.runtime.array import Array
from hostler.runtime.conversion import Source, describe_argument
from hostler.runtime.executable import Executable
from hostler.runtime.launch import Callee, Launcher

if TYPE_CHECKING:
    from hostler.runtime.explain import Explanation

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

# Many values of a static argument may share one executable, whose eviction then never comes.
MAX_SIGNATURES = 4096
_END = object()


class Dispatcher:
    """A function that is compiled once for each signature. A subclass says what a call runs."""

    def __init__(self) -> None:
        self._launchers: dict[Hashable, Launcher] = {}
        # Those for calls with nothing but arrays, in nested dicts by the place of each argument.
        self._by_places: dict[Any, Any] = {}
        self._compiling = threading.RLock()

    def _flatten(self, args: Args, kwargs: Kwargs) -> tuple[list[Any], Hashable]:
        """The leaves that are passed at run time, and a key for everything else in the call."""
        return trees.flatten((args, kwargs))

    def _callee(self, args: Args, kwargs: Kwargs, sources: Sequence[Source]) -> Callee:
        """What this call runs. `sources` describes its leaves."""
        raise NotImplementedError

    def _add_call(self, args: Args, kwargs: Kwargs) -> Any:
        """Adds this call to the current trace, and returns its results."""
        raise NotImplementedError

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            if state.builder is not None:
                return self._add_call(args, kwargs)
            node, held = self._by_places, []
            for x in args:
                if type(x) is not Array or x._placed not in node:
                    break
                node = node[x._placed]
                held.append(x._data)
            else:
                if not kwargs and _END in node:
                    return node[_END].run(held)
            launcher, held = self._launcher(args, kwargs)
            return launcher.run(held)
        except Error as error:
            error.without_our_frames()
            raise

    @user_facing
    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """The kernels, fusions, FLOPs and memory of a call with these arguments. Nothing is run."""
        from hostler.runtime.explain import explain

        return explain(self._launcher(args, kwargs)[0].executable)

    def _launcher(self, args: Args, kwargs: Kwargs) -> tuple[Launcher, list[Any]]:
        """Also gives the buffer, NumPy array or number of each leaf."""
        leaves, structure = self._flatten(args, kwargs)
        sources: list[Any] = [x._placed if type(x) is Array else None for x in leaves]
        if on_devices := None not in sources:
            held = [x._data for x in leaves]
        else:
            sources, held = map(list, zip(*map(describe_argument, leaves), strict=True))
        key = (structure, *sources)
        if (launcher := self._launchers.get(key)) is None:
            with self._compiling:
                launcher = self._launchers.get(key) or Launcher(
                    self._callee(args, kwargs, sources), sources, self
                )
                self._launchers[key] = launcher
                if len(self._launchers) > MAX_SIGNATURES:
                    self._forget(next(iter(self._launchers.copy().values())).executable)
        is_flat = on_devices and not kwargs and len(args) == len(leaves)
        if is_flat and all(map(operator.is_, args, leaves)):
            node = self._by_places
            for placed in sources:
                node = node.setdefault(placed, {})
            node[_END] = launcher
        return launcher, held

    def _forget(self, executable: Executable) -> None:
        for key, launcher in self._launchers.copy().items():
            if launcher.executable is executable:
                self._launchers.pop(key, None)
        self._by_places = {}
