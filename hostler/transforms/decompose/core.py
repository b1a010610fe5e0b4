"""The table of composites' bodies, and the ways between a composite and its body."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from hostler.ir import ops, symbolic
from hostler.ir.builder import closed_graph, inline
from hostler.ir.graph import Graph, Value
from hostler.ir.table import RuleTable
from hostler.transforms.rewrite import rewrite

# (op, *operands) -> the list of results, built from other ops.
DECOMPOSITIONS = RuleTable()
DECOMPOSITIONS.update(dict.fromkeys([ops.Check, ops.DebugPrint], lambda op, *operands: []))
DECOMPOSITIONS[ops.ShardingConstraint] = lambda op, x: [x]


def decompose(op: ops.CompositeOp, *operands: Value) -> list[Value]:
    """Adds the op's body to the current graph."""
    return DECOMPOSITIONS[type(op)](op, *operands)


@DECOMPOSITIONS.rule(ops.Composite)
def _held_body(op: ops.Composite, *operands: Value) -> list[Value]:
    return inline(symbolic.body_at(op, [x.type for x in operands]), operands)


def body_of(build: Callable[..., list[Value]], operands: ops.Types) -> Graph:
    """A composite's body, which has its own name for each symbolic size of the operands."""
    names = symbolic.fresh_names(operands)
    return closed_graph(build, [t.with_shape([names.get(s, s) for s in t.shape]) for t in operands])


@functools.lru_cache(maxsize=256)
def as_composite(op: ops.CompositeOp, operands: ops.Types) -> ops.Composite:
    """One of our ops with its body. Attributes are bools, numbers, strings or tuples of them."""
    body = body_of(functools.partial(decompose, op), operands)
    options = tuple((name, held) for name, held in op.attributes.items() if held is not None)
    kind = ops.EffectComposite if op.effectful else ops.Composite
    return kind(f"hostler.{op.name}", op.version, options, body)


def _inline_reserved(op: ops.Op, operands: list[Value]) -> Sequence[Value] | None:
    if isinstance(op, ops.Composite) and op.function.startswith(ops.RESERVED_PREFIXES):
        return decompose(op, *operands)
    return None


def inline_reserved(graph: Graph) -> Graph:
    """Ours get their names later, so a reserved name here is from text, and may have any body."""
    return rewrite(graph, _inline_reserved) if ops.Composite in graph.op_classes else graph


def _inline_composite(op: ops.Op, operands: list[Value]) -> Sequence[Value] | None:
    if type(op) is ops.Composite and op.function != f"hostler.{ops.ShardingConstraint.name}":
        return decompose(op, *operands)
    return None


def inline_composites(graph: Graph) -> Graph:
    """For an expanded graph. Effects and sharding constraints stay, as their bodies do nothing."""
    return rewrite(graph, _inline_composite) if ops.Composite in graph.op_classes else graph
