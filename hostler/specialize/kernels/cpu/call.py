"""The call of a C++ kernel, as an op in the graph of a `Kernel`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hostler.compiler import mlir_types, modules
from hostler.compiler.mlir import MlirValue
from hostler.ir import dtypes
from hostler.ir.builder import emit_all
from hostler.ir.emit import prims
from hostler.ir.graph import Value
from hostler.ir.types import TensorType
from hostler.specialize.kernels.table import Match, Matcher, Site, matcher
from hostler.specialize.kernels.vendor_call import VendorCall

FLOATS = (dtypes.float32, dtypes.bfloat16, dtypes.float16)


def cpu_matcher(*names: str) -> Callable[[Matcher], Matcher]:
    """Enters a matcher for the sites of these names whose sizes are all known."""

    def enter(find: Matcher) -> Matcher:
        def find_static(op: Any, site: Site) -> Match | None:
            is_static = all(x.is_static for x in (*site.operands, *site.results))
            return find(op, site) if is_static else None

        return matcher("cpu", *names)(find_static)

    return enter


def widened(x: Value) -> Value:
    return prims.convert(x, dtypes.float32)


def widens(x: MlirValue, *sources: dtypes.DType) -> bool:
    """Whether x is an exact conversion from one of those."""
    if modules.maker(x) != "stablehlo.convert":
        return False
    element = x.owner.operands[0].type.element_type
    is_known = any(element == mlir_types.element_type(dtype) for dtype in sources)
    return is_known and element.width < x.type.element_type.width


def numbers_of(op: Any, name: str, default: list[int]) -> list[int]:
    """An attribute that lists integers."""
    return np.ravel(np.array(op.attributes[name])).tolist() if name in op.attributes else default


def call(
    library: str,
    operands: Sequence[Value],
    results: Sequence[TensorType],
    aliases: Sequence[tuple[int, int]] = (),
    **attributes: int | float,
) -> list[Value]:
    """Runs `run(const Call&)` of a library that `library.name_for` names. Arrays are row-major.

    The C++ trusts the types and sizes that it is given. `aliases` has (operand, result) pairs.
    """
    # A bool would reach C++ as one byte.
    config = [(k, v if isinstance(v, float) else int(v)) for k, v in sorted(attributes.items())]
    op = VendorCall(library, tuple(results), tuple(config), aliases=tuple(aliases))
    return list(emit_all(op, *operands))
