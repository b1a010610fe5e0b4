"""Draws a graph with Graphviz. Users' names stay text in DOT and in HTML."""

from __future__ import annotations

import contextlib
import html
import itertools
import subprocess

from hostler.ir import ops, printer
from hostler.ir.graph import Graph, Node, Value

# Past these, a drawing is slow to lay out and a page slow to show.
MAX_DRAWN_NODES = 300
MAX_SHOWN_CHARACTERS = 200_000
_LABEL_WIDTH = 60


def _label(*lines: str) -> str:
    def escaped(line: str) -> str:
        line = line if len(line) <= _LABEL_WIDTH else line[: _LABEL_WIDTH - 3] + "..."
        line = "".join(char if char.isprintable() else " " for char in line)
        return line.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")

    return '"' + "\\n".join(map(escaped, filter(None, lines))) + '"'


def _node_label(node: Node) -> str:
    op = node.op
    if isinstance(op, ops.Literal):
        return _label(printer.literal(op) if op.type.size <= 8 else f"literal {op.type}")
    settings = [
        f"{name}={printer.plain_attribute(held)}"
        for name, held in printer.stated_attributes(op)
        if name not in op.region_fields and not isinstance(held, bytes)
    ]
    return _label(op.name, *settings, ", ".join(str(result.type) for result in node.results))


def to_dot(graph: Graph) -> str:
    """Each region is a cluster, drawn once, with a dashed line to each op that holds it."""
    lines = ["digraph hostler {", '  node [shape=box, style=rounded, fontname="monospace"]']
    numbers = itertools.count()
    exits: dict[int, str] = {}

    def add(label: str, shape: str = "box") -> str:
        name = f"n{next(numbers)}"
        lines.append(f"  {name} [label={label}, shape={shape}]")
        return name

    def draw(graph: Graph) -> str:
        drawn: dict[Value, str] = {}
        for index, value in enumerate(graph.inputs):
            drawn[value] = add(_label(value.name or f"arg{index}", str(value.type)), "ellipse")
        for node in graph.nodes:
            name = add(_node_label(node))
            lines.extend(f"  {drawn[operand]} -> {name}" for operand in node.operands)
            drawn.update(dict.fromkeys(node.results, name))
            for region in node.op.regions:
                if id(region) not in exits:
                    lines.append(f"  subgraph cluster{next(numbers)} {{")
                    exits[id(region)] = draw(region)
                    lines.append("  }")
                held.append(f"  {exits[id(region)]} -> {name} [style=dashed]")
        end = add('"return"', "ellipse")
        lines.extend(f"  {drawn[output]} -> {end}" for output in graph.outputs)
        return end

    # An edge within a cluster would pull both of its ends in, so these come last.
    held: list[str] = []
    draw(graph)
    return "\n".join([*lines, *held, "}\n"])


def to_html(graph: Graph) -> str:
    """The text, after the drawing where Graphviz is installed and the graph is small."""
    text = printer.print_graph(graph)
    cut = "\n..." if len(text) > MAX_SHOWN_CHARACTERS else ""
    listing = f"<pre>{html.escape(text[:MAX_SHOWN_CHARACTERS])}{cut}</pre>"
    if next(itertools.islice(graph.walk(), MAX_DRAWN_NODES, None), None) is None:
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            source = to_dot(graph).encode()
            drawn = subprocess.check_output(["dot", "-Tsvg"], input=source, timeout=10).decode()
            svg = drawn[drawn.index("<svg") :]
            return f"{svg}<details><summary>text</summary>{listing}</details>"
    return listing
