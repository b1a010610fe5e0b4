"""Finds the elementwise ops after a product that its kernel can do, as epilogue.h has them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from hostler.compiler import modules
from hostler.compiler.mlir import MlirValue, ir
from hostler.compiler.modules import splat_of

_BINARY = ("add", "subtract", "multiply")
# Those by channel take a vector, and the next three an array like the result.
STEPS = (*(f"{name}_channel" for name in _BINARY), *_BINARY, "relu", "gelu", "gelu_tanh", "silu")
_MOST_STEPS = 15


class Chain(NamedTuple):
    """`steps`, with these operands, give `result` in the place of `ops`."""

    result: MlirValue
    ops: tuple[Any, ...]
    steps: tuple[str, ...] = ()
    operands: tuple[MlirValue, ...] = ()

    def then(self, step: str, *operand: MlirValue) -> Chain:
        return self._replace(steps=(*self.steps, step), operands=(*self.operands, *operand))


def extended(chain: Chain, channels: int, inner: int = 1, before: Any = None) -> Chain:
    """The chain, with all that can follow it. Its result is laid out as [..., channels, inner].

    With the op `before`, it takes only operands that are known there.
    """
    # A narrow float is rounded after each op, and may overflow there.
    while isinstance(chain.result.type.element_type, ir.F32Type) and len(chain.steps) < _MOST_STEPS:
        uses = list(chain.result.uses)
        if len(uses) != 1 or (op := uses[0].owner.operation).block != chain.ops[-1].block:
            break
        name, place = op.name.removeprefix("stablehlo."), uses[0].operand_number
        if name == "maximum" and splat_of(op.operands[1 - place]) == 0:
            chain = chain.then("relu")
        elif name in _BINARY and (name != "subtract" or place == 0):
            other = op.operands[1 - place]
            vector = per_channel(other, channels, inner)
            # XLA need not write out an array that repeats, and this would make it.
            repeats = modules.maker(other) in ("stablehlo.broadcast_in_dim", "stablehlo.constant")
            if (repeats and not vector) or (before and not is_known_at(vector or other, before)):
                break
            chain = chain.then(f"{name}_channel" if vector else name, vector or other)
        elif name != "reshape":
            break
        chain = chain._replace(result=op.results[0], ops=(*chain.ops, op))
    return chain


def per_channel(x: MlirValue, channels: int, inner: int = 1) -> MlirValue | None:
    """The array of `channels` elements that x repeats, if x is laid out [..., channels, inner]."""
    if modules.maker(x) != "stablehlo.broadcast_in_dim":
        return None
    source, axes = x.owner.operands[0], x.owner.attributes["broadcast_dimensions"]
    varying = [(axis, size) for axis, size in zip(axes, source.type.shape, strict=True) if size > 1]
    found = [(size, math.prod(x.type.shape[axis + 1 :])) for axis, size in varying]
    return source if found == [(channels, inner)] else None


def is_known_at(x: MlirValue, op: Any) -> bool:
    """For a value that a later op of the same block uses."""
    if not modules.maker(x) or (maker := x.owner.operation).block != op.block:
        return True
    return bool(maker.is_before_in_block(op))


def operand_count(steps: Sequence[str]) -> int:
    return sum(step.startswith(_BINARY) for step in steps)


def packed(steps: Sequence[str]) -> int:
    return sum(STEPS.index(step) + 1 << 4 * place for place, step in enumerate(steps))
