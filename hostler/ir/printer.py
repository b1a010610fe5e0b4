"""Prints a graph as text."""

from __future__ import annotations

from typing import Any

import numpy as np

from hostler.ir import dtypes, ops
from hostler.ir.graph import Graph, Value


def print_graph(graph: Graph, indent: str = "") -> str:
    names: dict[Value, str] = {}

    def define(values: tuple[Value, ...]) -> str:
        for value in values:
            names[value] = f"%{len(names)}"
        return ", ".join(f"{names[value]}: {value.type}" for value in values)

    def attribute(value: Any) -> str:
        if isinstance(value, Graph):
            return print_graph(value, indent + "  ")
        if isinstance(value, tuple):
            return f"[{', '.join(map(attribute, value))}]"
        return dtypes.NAMES[value] if isinstance(value, np.dtype) else repr(value)

    lines = [f"graph({define(graph.inputs)}) {{"]
    for node in graph.nodes:
        parts = [names[operand] for operand in node.operands]
        if isinstance(node.op, ops.Literal):
            parts.append(str(node.op.array.tolist()))
        else:
            parts += [f"{name}={attribute(held)}" for name, held in node.op.attributes.items()]
        lines.append(f"{indent}  {define(node.results)} = {node.op.name}({', '.join(parts)})")
    lines.append(f"{indent}  return {', '.join(names[output] for output in graph.outputs)}")
    return "\n".join([*lines, indent + "}"])
