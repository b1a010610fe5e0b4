"""`softmax(q kᵀ · scale + bias, under masks) v` as one `Attention`.

Axes are labelled b (batch), h (head), s (query), t (key) and d (width).
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import reduce
from operator import and_

from hostler.ir import dims, dtypes, ops
from hostler.ir.builder import emit_all
from hostler.ir.emit import prims
from hostler.ir.graph import Node, Value
from hostler.transforms.expand.activations import widened
from hostler.transforms.patterns.core import PATTERNS, Match, Pattern
from hostler.transforms.patterns.views import UNIT, Labelled, arranged, behind_views, halves_of

# A finite fill at or below this, or the least of its dtype, is meant to hide a key.
HIDING_FILL = -1e9
MAX_STEPS = 12


def _number(x: Labelled) -> float | None:
    halves = halves_of(x)
    return float(halves.later) if halves and halves.earlier == halves.later else None


@dataclass
class _Reader:
    """Walks from the probabilities back to the product of q and k. Each step says if it fits."""

    at: Labelled
    dtype: dtypes.DType
    inner: list[Node] = field(default_factory=list)
    is_written_out: bool = False
    scale: float = 1.0
    causal: bool = False
    bias: Labelled | None = None
    # Each with whether True hides the key.
    masks: list[tuple[Labelled, bool]] = field(default_factory=list)
    fills: set[float] = field(default_factory=set)

    def _go(self, operand: Value) -> bool:
        assert self.at.value.node is not None
        self.inner.append(self.at.value.node)
        self.at = Labelled(operand, self.at.labels)
        return True

    def _node(self) -> Node | None:
        """The next node that is more than a transpose or a change to or from the accumulator."""
        while (node := self.at.value.node) is not None:
            if self.at.value.dtype not in (self.dtype, dtypes.accumulator(self.dtype)):
                return None
            if not isinstance(node.op, ops.Convert | ops.Transpose):
                break
            self._go(node.operands[0])
            if isinstance(node.op, ops.Transpose):
                order = prims.inverse_permutation(node.op.permutation)
                self.at = self.at._replace(labels="".join(self.at.labels[axis] for axis in order))
        return node

    def _is_fold_of(self, folded: Value, op: type[ops.Fold], x: Value) -> bool:
        """Whether `folded` repeats, along the keys, a reduction of x over them."""
        labels = self.at.labels
        passed: list[Node] = []
        source, found = behind_views(Labelled(folded, labels), passed)
        if source.node is None or source.op != op((labels.index("t"),)):
            return False
        # The maximum cancels out of the gradient, and the sum does not.
        if op is ops.ReduceSum and any(isinstance(view.op, ops.StopGradient) for view in passed):
            return False
        self.inner += [*passed, source.node]
        (reduced,) = source.node.operands
        if reduced is not x and reduced.node and isinstance(reduced.op, ops.RequireSize):
            self.inner.append(reduced.node)
            (reduced,) = reduced.node.operands
        pairs = zip(found, labels.replace("t", ""), strict=True)
        return reduced is x and all(own in (label, UNIT) for own, label in pairs)

    def softmax(self) -> bool:
        node = self._node()
        if node is not None and node.op == ops.Softmax((self.at.labels.index("t"),)):
            return self._go(node.operands[0])
        self.is_written_out = True
        for op, fold in ((ops.Div, ops.ReduceSum), (ops.Exp, None), (ops.Sub, ops.ReduceMax)):
            if node is None or not isinstance(node.op, op):
                return False
            if fold and not self._is_fold_of(node.operands[1], fold, node.operands[0]):
                return False
            self._go(node.operands[0])
            node = node.operands[0].node
        return True

    def product(self) -> Node | None:
        for _ in range(MAX_STEPS):
            node = self._node()
            if node is None or isinstance(node.op, ops.DotGeneral):
                return node
            if not self._step(node.op, [Labelled(x, self.at.labels) for x in node.operands]):
                break
        return None

    def _step(self, op: ops.Op, operands: list[Labelled]) -> bool:
        if isinstance(op, ops.Select):
            pick, on_true, on_false = operands
            if (fill := _number(on_false)) is not None:
                return self._mask(pick, False, fill) and self._go(on_true.value)
            fill = _number(on_true)
            return fill is not None and self._mask(pick, True, fill) and self._go(on_false.value)
        if not isinstance(op, ops.Add | ops.Mul | ops.Div):
            return False
        for scores, other in (operands, operands[::-1])[: 1 if isinstance(op, ops.Div) else 2]:
            if isinstance(op, ops.Add):
                if _leads_to_product(scores.value):
                    return self._bias(other) and self._go(scores.value)
            elif (factor := _number(other)) is not None and 0 < factor < math.inf:
                self.scale *= 1 / factor if isinstance(op, ops.Div) else factor
                return self._go(scores.value)
        return False

    def _bias(self, bias: Labelled) -> bool:
        bias = behind_views(bias)
        if bias.value.node and isinstance(bias.value.op, ops.Convert):
            narrow = bias.value.node.operands[0]
            bias = behind_views(bias._replace(value=narrow)) if narrow.dtype == self.dtype else bias
        fits = self.bias is None and self.scale == 1 and bias.value.dtype == self.dtype
        self.bias = bias
        return fits and self.fills <= {-math.inf}

    def _mask(self, mask: Labelled, hides: bool, fill: float) -> bool:
        hiding = max(HIDING_FILL, dtypes.finite_range(self.at.value.dtype)[0])
        self.fills.add(fill * self.scale)
        mask = behind_views(mask)
        node, parts = mask.value.node, [mask]
        if node is not None and isinstance(node.op, ops.Or if hides else ops.And):
            parts = [behind_views(Labelled(x, mask.labels)) for x in node.operands]
        others = [part for part in parts if halves_of(part) != (not hides, hides)]
        self.causal |= len(others) < len(parts)
        self.masks += [(part, hides) for part in others]
        return self.bias is None and len(self.fills) == 1 and fill * self.scale <= hiding


def _leads_to_product(x: Value) -> bool:
    for _ in range(MAX_STEPS):
        if x.node is None or not isinstance(x.op, ops.Mul | ops.Div | ops.Convert | ops.Transpose):
            break
        x = next((y for y in x.node.operands if not isinstance(y.op, ops.Broadcast)), x)
    return isinstance(x.op, ops.DotGeneral)


def _sides(node: Node, batch: str, summed: str, free: str) -> list[Labelled] | None:
    """The operands of a batch of matrix products, given the labels of its axes."""
    op = node.op
    assert isinstance(op, ops.DotGeneral)
    if op.tf32 or len(op.batch[0]) != len(batch) or len(op.contracting[0]) != 1:
        return None
    sides = []
    for side, x in enumerate(node.operands):
        if x.rank != len(batch) + 2:
            return None
        labels = dict(zip(op.batch[side] + op.contracting[side], batch + summed, strict=True))
        sides.append(Labelled(x, "".join(labels.get(axis, free[side]) for axis in range(x.rank))))
    return sides


def _find(node: Node) -> Match | None:
    result = node.results[0]
    if result.dtype not in dtypes.FLOAT or result.dtype.itemsize < 2 or not 2 <= result.rank <= 4:
        return None
    batch = "bh"[: result.rank - 2]
    for free in ("sd", "ds"):
        if (sides := _sides(node, batch, "t", free)) is None:
            return None
        probabilities, v = sides if free == "sd" else sides[::-1]
        reader = _Reader(probabilities, result.dtype)
        if reader.softmax() and (product := reader.product()):
            labels = reader.at.labels
            qk = _sides(product, labels[:-2], "d", labels[-2:])
            if qk is None or set(labels[-2:]) != {"s", "t"}:
                return None
            q, k = qk if labels[-1] == "t" else qk[::-1]
            if all(x.value.dtype == result.dtype and x.value.type.size != 0 for x in (q, k, v)):
                return _match(reader, [q, k, v], product, batch + free)
    return None


def _match(reader: _Reader, qkv: list[Labelled], product: Node, result: str) -> Match:
    biases = [] if reader.bias is None else [reader.bias]
    operands = [*qkv, *biases, *(mask for mask, _ in reader.masks)]
    op = ops.Attention(reader.scale, reader.causal, bool(biases), bool(reader.masks))

    def attend(*values: Value) -> list[Value]:
        layouts = ["bshd", "bthd", "bthd", *["bhst"] * len(values)]
        given = list(map(arranged, values, (x.labels for x in operands), layouts))
        required, masks = given[: 3 + len(biases)], given[3 + len(biases) :]
        masks = [~x if hides else x for x, (_, hides) in zip(masks, reader.masks, strict=True)]
        out, lse = emit_all(op, *required, *([reduce(and_, masks)] if masks else []))
        lse = arranged(prims.stop_gradient(lse), "bhs", "bshd")
        # `Attention` gives zeros to a query that sees no key, which only `Softmax` does too.
        if reader.fills - {-math.inf}:
            if masks:
                v = widened(required[2])
                count = prims.constant(dims.max_size(v.shape[1], 1), v.dtype)
                mean = prims.convert(prims.reduce_sum(v, 1, keepdims=True) / count, out.dtype)
                out = prims.select(prims.equal(lse, -math.inf), mean, out)
        elif reader.is_written_out:
            one = prims.constant(1, out.dtype)
            out = out * prims.select(prims.is_finite(lse), one, math.nan)
        return [arranged(out, "bshd", result)]

    return Match([x.value for x in operands], {*reader.inner, product}, attend)


PATTERNS.append(Pattern(frozenset({ops.Softmax, ops.Exp}), (ops.DotGeneral,), _find, early=True))
