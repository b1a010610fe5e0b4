"""Finds the sites of a module, and replaces each that has a kernel by a call of that kernel."""

from __future__ import annotations

import functools
import hashlib
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hostler.compiler import mlir, mlir_types, modules
from hostler.compiler.lowering import lower
from hostler.errors import Error
from hostler.ir.builder import closed_graph
from hostler.ir.graph import Value
from hostler.ir.types import TensorType
from hostler.specialize.kernels import (
    attention,  # noqa: F401
    linalg,  # noqa: F401
    matmul,  # noqa: F401
    replacing,
    selection,  # noqa: F401
)
from hostler.specialize.kernels.cpu import matchers  # noqa: F401
from hostler.specialize.kernels.effects import call_host, is_effect
from hostler.specialize.kernels.gpu import inlining
from hostler.specialize.kernels.gpu import matchers as gpu_matchers  # noqa: F401
from hostler.specialize.kernels.table import KERNELS, MATCHERS, Kernel, Match, Site, read_site
from hostler.specialize.outcomes import NONE_IS_BETTER, Choice
from hostler.specialize.target import CPP_PREFIX, Target

_SITES = ("stablehlo.composite", "stablehlo.cholesky", "stablehlo.triangular_solve")
# Their kernels gain so much that their matchers are asked in any program.
_COSTLY = ("stablehlo.cholesky", "stablehlo.sort")


class Swapper:
    """`forbidden` is a reason to keep every kernel out. Prints and checks still run.

    `refused` gives such a reason for single uses of a kernel, by their keys in `swapped`, and for
    C++ libraries. An `eager` program gets none of those.
    """

    def __init__(
        self,
        module: mlir.Module,
        target: Target,
        forbidden: str | None,
        refused: Mapping[str, str],
        eager: bool = False,
    ) -> None:
        self.choices: list[Choice] = []
        self.swapped: dict[str, None] = {}
        # The site of each callback, by its index.
        self.effects: list[Site] = []
        self._module, self._target = module, target
        self._forbidden, self._refused, self._eager = forbidden, refused, eager
        self._built: dict[str, Any] = {}
        # By their first results, since an op's own hash changes with its operands.
        self._unvisited: OrderedDict[mlir.MlirValue, Any] = OrderedDict()

    def run(self, matches: bool) -> None:
        """Goes down from `main`, so a decomposition is entered only if it is going to run.

        `matches` says whether to ask the matchers.
        """
        matches, platform = matches and not self._forbidden, self._target.platform
        if matches and platform == "gpu":
            inlining.open_calls(self._module, self._target)
        functions, pending, seen = modules.functions(self._module), [("main", matches)], {"main"}
        while pending:
            symbol, matches = pending.pop()
            listed = modules.operations(functions[symbol])
            self._unvisited = OrderedDict((op.results[0], op) for op in listed if len(op.results))
            while self._unvisited:
                op = self._unvisited.popitem(last=False)[1]
                name, refusals = op.name, list[str]()
                asks = matches or (name in _COSTLY and not self._forbidden)
                is_matched = asks and (name in _SITES or (platform, name) in MATCHERS)
                if is_matched and self._match(op, refusals):
                    continue
                # The body of a refused site would only be refused again.
                matches_inside = matches and not refusals
                if (name in _SITES or refusals) and self._swap(op, refusals):
                    continue
                callee = modules.text_of(op, modules.CALLEE[name]) if name in modules.CALLEE else ""
                if callee and callee not in seen:
                    seen.add(callee)
                    pending.append((callee, matches_inside))
        mlir.run_passes(self._module, ["symbol-dce"])

    def _match(self, op: Any, refusals: list[str]) -> bool:
        """Returns whether the op is gone. It adds why each matcher of its kind refused it."""
        if (site := read_site(op, self._target)) is None:
            return False
        for find in MATCHERS.get((self._target.platform, site.name), ()):
            try:
                if match := find(op, site):
                    self._use_match(match, op)
                    return True
            except Error as error:
                refusals.append(error.message)
        return False

    def _use_match(self, match: Match, op: Any) -> None:
        types = tuple(mlir_types.read_type(x.type, "n") for x in match.operands)
        described = repr((match.build.args, types)).encode()
        key = f"{match.title} {hashlib.sha256(described).hexdigest()}"
        if key in self._refused:
            raise Error(f"{match.title}: {self._refused[key]}")
        try:
            function = self._function(key, match.build, types)
        except Error as error:
            raise Error(f"{match.title}: it cannot be built: {error.message}") from None
        self.swapped[key] = None
        for first, *rest in match.chains:
            sites = [read_site(x, self._target) for x in (first, *rest) if x.name == first.name]
            self.choices += [Choice(x.name, x.operands, match.title) for x in sites if x]
        for erased in replacing.replace_match(match, function, op.location):
            self._unvisited.pop(next(iter(erased.results), None), None)

    def _swap(self, op: Any, refusals: list[str]) -> bool:
        """Returns whether the op is gone."""
        site = read_site(op, self._target)
        if site is None:
            return False
        if is_effect(site):
            self.effects += [] if repr(site) in self._built else [site]
            build = functools.partial(call_host, len(self.effects) - 1, site)
            replacing.replace(op, self._function(repr(site), build, site.operands))
            return True
        for kernel in KERNELS.get(site.name, ()):
            if kernel.platform != self._target.platform:
                continue
            key = f"{kernel.title} for {site}"
            outdated = site.version != kernel.version and f"it is for version {kernel.version}"
            refusal = self._forbidden or outdated or kernel.refusal(site) or self._refused.get(key)
            try:
                if not refusal:
                    return self._use(kernel, key, op, site)
            except Error as error:
                refusal = f"it cannot be built: {error.message}"
            refusals.append(f"{kernel.title}: {refusal}")
        reason = "; ".join(refusals) or f"{NONE_IS_BETTER} on the {site.target.platform.upper()}"
        self.choices.append(Choice(site.name, site.operands, None, reason))
        return False

    def _use(self, kernel: Kernel, key: str, op: Any, site: Site) -> bool:
        function = self._function(key, functools.partial(kernel.build, site), site.operands)
        guard = kernel.guard(site)
        test = guard and self._function(
            f"the guard of {key}", lambda *xs: [guard(*xs)], site.operands
        )
        self.choices.append(Choice(site.name, site.operands, kernel.title))
        self.swapped[key] = None
        if test:
            replacing.replace_if(op, function, test)
        else:
            replacing.replace(op, function)
        return not test

    def _function(
        self, key: str, build: Callable[..., Sequence[Value]], types: Sequence[TensorType]
    ) -> Any:
        """A function of operands of those types, in the module."""
        if key not in self._built:
            lowered = lower(closed_graph(build, types), locations=False)
            for library in modules.custom_calls(lowered):
                if library.startswith(CPP_PREFIX) and (self._eager or library in self._refused):
                    raise Error(self._refused.get(library, "the operation is eager"))
            function = modules.link(self._module, lowered, "kernel")
            modules.set_text(function, "sym_visibility", "private")
            self._built[key] = function
        return self._built[key]
