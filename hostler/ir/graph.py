"""Values, nodes and graphs: the IR as plain, immutable data."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from hostler.ir.dims import Shape
from hostler.ir.dtypes import DType
from hostler.ir.types import TensorType
from hostler.location import Location

if TYPE_CHECKING:
    from hostler.ir.ops.base import Op

T = TypeVar("T")
_Operator = Callable[["Value", Any], "Value"]


class Value:
    """An SSA value: a result of `node`, or a graph input, which may have a name.

    `emit.prims` gives it operators that add nodes to the graph being built. `==` is identity.
    """

    __slots__ = ("name", "node", "owner", "type")
    __array_ufunc__ = None

    def __init__(
        self, type: TensorType, owner: Any, node: Node | None = None, name: str | None = None
    ) -> None:
        self.type = type
        self.owner = owner
        self.node = node
        self.name = name

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def rank(self) -> int:
        return self.type.rank

    @property
    def op(self) -> Op | None:
        """The op that made this value."""
        return self.node.op if self.node else None

    def origin(self) -> str:
        """Where the value came from, for a message."""
        if self.node is not None:
            return f"a result of {self.node.op.name} at {self.node.location}"
        return f"the argument {self.name!r}" if self.name else "an argument"

    def __repr__(self) -> str:
        return f"<{self.type}, {self.origin()}>"

    __add__: ClassVar[_Operator]
    __radd__: ClassVar[_Operator]
    __sub__: ClassVar[_Operator]
    __rsub__: ClassVar[_Operator]
    __mul__: ClassVar[_Operator]
    __rmul__: ClassVar[_Operator]
    __truediv__: ClassVar[_Operator]
    __rtruediv__: ClassVar[_Operator]
    __and__: ClassVar[_Operator]
    __or__: ClassVar[_Operator]
    __xor__: ClassVar[_Operator]
    __lshift__: ClassVar[_Operator]
    __rshift__: ClassVar[_Operator]
    __lt__: ClassVar[_Operator]
    __le__: ClassVar[_Operator]
    __gt__: ClassVar[_Operator]
    __ge__: ClassVar[_Operator]
    __matmul__: ClassVar[_Operator]
    __getitem__: ClassVar[_Operator]
    __neg__: ClassVar[Callable[[Value], Value]]
    __invert__: ClassVar[Callable[[Value], Value]]
    __iter__ = None


class Node:
    """One application of an op."""

    __slots__ = ("location", "op", "operands", "results")
    results: tuple[Value, ...]

    def __init__(self, op: Op, operands: tuple[Value, ...], location: Location) -> None:
        self.op = op
        self.operands = operands
        self.location = location


class Graph:
    """A closed function: its nodes, in order, use only its inputs and earlier results.

    Graphs are equal when they have the same structure. Names and locations do not count.
    """

    def __init__(
        self, inputs: Sequence[Value], nodes: Sequence[Node], outputs: Sequence[Value]
    ) -> None:
        self.inputs = tuple(inputs)
        self.nodes = tuple(nodes)
        self.outputs = tuple(outputs)
        self.input_types = tuple([value.type for value in inputs])
        self.output_types = tuple([value.type for value in outputs])
        self._derived: dict[Hashable, Any] = {}

    def derived(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Remembers a fact or a transform of this graph, so that shared regions cost once."""
        if key not in self._derived:
            self._derived[key] = compute()
        return self._derived[key]

    @cached_property
    def use_counts(self) -> Counter[Value]:
        """How often each value is an operand or an output."""
        return Counter([x for node in self.nodes for x in node.operands] + list(self.outputs))

    @cached_property
    def op_classes(self) -> frozenset[type[Op]]:
        """The class of every op here or in a region below."""
        classes = {type(node.op) for node in self.nodes}
        return frozenset(classes).union(*(region.op_classes for region in self.regions))

    @cached_property
    def regions(self) -> tuple[Graph, ...]:
        """The graphs that this graph's own nodes hold."""
        return tuple(r for node in self.nodes if node.op.region_fields for r in node.op.regions)

    @cached_property
    def has_effects(self) -> bool:
        return any(op.effectful for op in self.op_classes)

    def walk(self) -> Iterator[Node]:
        """Every node here or in a region below. A region held twice is visited once."""
        pending, seen = [self], {id(self)}
        while pending:
            graph = pending.pop()
            yield from graph.nodes
            for region in graph.regions:
                if id(region) not in seen:
                    seen.add(id(region))
                    pending.append(region)

    @cached_property
    def _structure(self) -> tuple[Any, ...]:
        numbers = {value: number for number, value in enumerate(self.inputs)}
        flat: list[Any] = [self.input_types]
        for node in self.nodes:
            flat.append(node.op)
            flat += [numbers[operand] for operand in node.operands]
            for result in node.results:
                numbers[result] = len(numbers)
        return (*flat, tuple(numbers[output] for output in self.outputs))

    @cached_property
    def _hash(self) -> int:
        return hash(self._structure)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Graph):
            return NotImplemented
        if self._structure is other._structure:
            return True
        if self._hash != other._hash or self._structure != other._structure:
            return False
        # Sharing the tuple keeps graphs that call one region many times linear to compare.
        other._structure = self._structure
        return True

    def __repr__(self) -> str:
        from hostler.ir.printer import print_graph

        return print_graph(self)

    def to_dot(self) -> str:
        """The graph in Graphviz's DOT language."""
        from hostler.ir.drawing import to_dot

        return to_dot(self)

    def _repr_html_(self) -> str:
        from hostler.ir.drawing import to_html

        return to_html(self)
