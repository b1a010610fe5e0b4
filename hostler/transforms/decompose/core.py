"""The table of decompositions, and how one becomes the body of a composite."""

from __future__ import annotations

import functools
import math

from hostler.ir import dims, ops
from hostler.ir.builder import closed_graph
from hostler.ir.dims import Dim, Size
from hostler.ir.table import RuleTable
from hostler.ir.types import TensorType

# (op, *operands) -> the list of results, built from other ops.
DECOMPOSITIONS = RuleTable()


@functools.lru_cache(maxsize=256)
def as_composite(op: ops.CompositeOp, operands: ops.Types) -> ops.Composite:
    """The op with its decomposition. Attributes are bools, numbers, strings or tuples of ints."""
    # The body is a function of its own, so it reads every symbolic size off its arguments.
    renamed: dict[Size, Size] = {}

    def rename(size: Size) -> Size:
        if isinstance(size, Dim) and size not in renamed:
            low, high = max(dims.lower_bound(size), 0), dims.upper_bound(size)
            limit = None if math.isinf(high) else int(high)
            renamed[size] = Dim.named(f"s{len(renamed)}", int(low), limit)
        return renamed.get(size, size)

    types = [TensorType(map(rename, type.shape), type.dtype) for type in operands]
    body = closed_graph(functools.partial(DECOMPOSITIONS[type(op)], op), types)
    options = tuple((name, held) for name, held in op.attributes.items() if held is not None)
    kind = ops.EffectComposite if op.effectful else ops.Composite
    return kind(f"hostler.{op.name}", op.version, options, body)
