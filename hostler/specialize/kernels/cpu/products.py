"""Products with a matrix of weights, by few_rows.cc and many_rows.cc.

A narrow weight is read where it lies. XLA would first write a float32 copy of all of it.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from hostler.compiler import mlir_types
from hostler.compiler.mlir import MlirValue
from hostler.ir import dtypes
from hostler.ir.emit import prims
from hostler.ir.graph import Value
from hostler.ir.types import TensorType
from hostler.specialize.kernels.cpu import epilogue, library
from hostler.specialize.kernels.cpu.call import call, cpu_matcher, widened
from hostler.specialize.kernels.cpu.norms import norm_that_gives
from hostler.specialize.kernels.cpu.spellings import FEW_ROWS, Product, dtype_of, read_product
from hostler.specialize.kernels.table import Match, Site, read_site
from hostler.specialize.target import Target

MOST_PRODUCTS = 4
# Below these, the call costs more than XLA's own code for the product.
LEAST_WEIGHTS, LEAST_SIDE = 2**14, 16
# Beyond this, XLA's float32 product is as near to the processor's peak as ours.
MOST_FLOAT32_ROWS = 48
# In the C runner's plugin, with [out, in] weights, it takes up to twice as long as our AVX-512.
MOST_ROWS_IN_PLUGIN = 1024
_OPS = ("stablehlo.dot_general", "stablehlo.composite")


class _Input(NamedTuple):
    """`norm` is the factor and the epsilon of a `Norm`, whose gain is then the last operand."""

    rows: int
    transposed: bool
    norm: tuple[float, float] | None


class _Part(NamedTuple):
    """What the graph needs to know of one product in a call."""

    weight_count: int
    is_stacked: bool
    steps: tuple[str, ...]
    transposed: bool
    result: TensorType


def _library(product: Product, target: Target) -> str | None:
    """None where XLA's own code is as good."""
    rows, inputs, outputs = product.rows, product.inputs, product.outputs
    if inputs * outputs < LEAST_WEIGHTS or min(inputs, outputs) < LEAST_SIDE:
        return None
    stored = product.dtype
    macros: dict[str, Any] = {"WEIGHT": dtypes.NAMES[stored], "BY_OUTPUT": int(product.by_output)}
    if len(product.weight) == 2:
        macros["GROUP"] = inputs // product.weight[1].type.shape[1]
    source = "few_rows" if rows <= FEW_ROWS else "many_rows"
    is_slow = target.jaxlib < (0, 10) and library.instruction_set(target) == "avx512"
    most = MOST_ROWS_IN_PLUGIN if is_slow and product.by_output else MOST_FLOAT32_ROWS
    if stored == dtypes.float32 and (not library.is_wide(target) or rows > most):
        return None
    # With the processor's bfloat16 instructions, XLA is twice as quick, and widens nothing.
    types = [dtype_of(x) for x in (product.x, product.op.results[0])]
    is_native = "avx512_bf16" in target.cpu_features and types == [dtypes.bfloat16, dtypes.float32]
    if is_native and stored == dtypes.bfloat16 and rows > MOST_FLOAT32_ROWS:
        return None
    return library.name_for(source, target, **macros)


@cpu_matcher("stablehlo.dot_general", "hostler.linear", "hostler.quantized_linear")
def _match(op: Any, site: Site) -> Match | None:
    first = read_product(op, site)
    if first is None or not (name := _library(first, site.target)):
        return None
    group = [first, *_sharing_input(first, name, site.target)][:MOST_PRODUCTS]
    # Alone, a call can wait for operands that come later, as a residual may.
    before = op if len(group) > 1 else None
    chains = [
        p.chain if p.y_transposed else epilogue.extended(p.chain, p.outputs, before=before)
        for p in group
    ]
    is_few = first.rows <= FEW_ROWS and not first.x_transposed
    norm = norm_that_gives(first.x, first.inputs) if is_few else None
    operands, parts = [norm.x if norm else first.x], []
    for product, chain in zip(group, chains, strict=True):
        operands += [*product.stored, *chain.operands]
        result = mlir_types.read_type(chain.result.type, "")
        parts.append(
            _Part(
                len(product.weight), bool(product.layer), chain.steps, product.y_transposed, result
            )
        )
    operands += norm.gain if norm else ()
    given = _Input(first.rows, first.x_transposed, norm and (norm.factor, norm.epsilon))
    return Match(
        library.title(name),
        functools.partial(_build, name, given, first.by_output, parts),
        operands,
        [chain.ops for chain in chains],
        before or chains[0].ops[-1],
    )


def is_read_in_place(row: MlirValue, target: Target) -> bool:
    """Whether a row of a stack goes only to products that will take it from there."""

    def takes(use: Any) -> bool:
        op = use.owner.operation
        if op.name in ("stablehlo.reshape", "stablehlo.convert", "stablehlo.transpose"):
            return is_read_in_place(op.results[0], target)
        product = read_product(op, read_site(op, target)) if op.name in _OPS else None
        return bool(product and product.layer and product.x != row and _library(product, target))

    return all(map(takes, row.uses))


def _sharing_input(first: Product, name: str, target: Target) -> list[Product]:
    """The later products of the same input that can join its call, and so its round of threads."""
    found = []
    for op in {use.owner.operation: None for use in list(first.x.uses)[::-1]}:
        if op.block != first.op.block or op == first.op or op.name not in _OPS:
            continue
        other = read_product(op, read_site(op, target))
        if (
            other
            and (other.x, other.inputs, other.x_transposed)
            == (first.x, first.inputs, first.x_transposed)
            and _library(other, target) == name
            and all(
                epilogue.is_known_at(x, first.op) for x in (*other.stored, *other.chain.operands)
            )
            and first.op.is_before_in_block(op)
        ):
            found.append(other)
    return found


def _build(
    name: str, form: _Input, by_output: bool, parts: Sequence[_Part], x: Value, *rest: Value
) -> list[Value]:
    rows, transposed, norm = form
    inputs, given = x.type.size // rows, iter(rest)
    x = prims.reshape(widened(x), (inputs, rows) if transposed else (rows, inputs))
    operands, sums = [prims.matrix_transpose(x) if transposed else x], []
    for part in parts:
        outputs, (w, *scales) = part.result.size // rows, itertools.islice(given, part.weight_count)
        shape = (outputs, inputs) if by_output else (inputs, outputs)
        if part.is_stacked:
            layer = prims.clamp(prims.convert(next(given), dtypes.int64), 0, w.shape[0] - 1)
            stored = [prims.reshape(w, (w.shape[0], *shape)), layer]
        else:
            stored = [w, *scales] if scales else [prims.reshape(w, shape)]
        others = itertools.islice(given, epilogue.operand_count(part.steps))
        operands += [*stored, *map(widened, others)]
        sums.append(TensorType((rows, outputs), dtypes.float32))
    attributes: dict[str, float] = {
        f"steps{i}": epilogue.packed(part.steps) for i, part in enumerate(parts)
    }
    attributes["count"] = len(parts)
    if norm:
        gain = list(map(widened, given))
        operands += gain
        attributes |= {"factor": norm[0], "epsilon": norm[1], "has_gain": len(gain)}
        sums.append(operands[0].type)
    results = []
    for part, y in zip(parts, call(name, operands, sums, (), **attributes), strict=False):
        y = prims.matrix_transpose(y) if part.transposed else y
        results.append(prims.convert(prims.reshape(y, part.result.shape), part.result.dtype))
    return results
