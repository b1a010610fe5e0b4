"""How an entry point of an artifact is called: its names, types, trees and size constraints."""

from __future__ import annotations

import base64
import functools
import numbers
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from hostler.artifact import int_checks
from hostler.artifact.int_checks import IntCheck
from hostler.errors import ArgumentError
from hostler.ir import constraints, dims, dtypes, specs, symbolic
from hostler.ir.constraints import Constraint
from hostler.ir.ops import Split, check_split
from hostler.ir.types import TensorType
from hostler.location import Location

# A tree as JSON, with a position in the inputs or outputs at each leaf. See docs/bundle-format.md.
TreeJson = Any

MAX_TREE_DEPTH = 64
SEQUENCES = ("tuple", "list")
MAPPINGS = ("dict", "ordered_dict")
RECORDS = ("named_tuple", "dataclass")


class Port(NamedTuple):
    """One array that goes in or comes out."""

    name: str
    type: TensorType
    # It was traced as a Python number, so a scalar of any width may stand for it.
    weak: bool = False
    # How it is split if the program runs on a mesh. None leaves that open.
    sharding: Split | None = None


class Default(NamedTuple):
    """The array that an input takes when its parameter is left out. It has the input's dtype."""

    shape: tuple[int, ...]
    data: bytes

    def as_array(self, port: Port) -> np.ndarray[Any, Any]:
        return np.frombuffer(self.data, port.type.dtype).reshape(self.shape)


@dataclass(frozen=True)
class Signature:
    """The function takes the inputs, then the weights of these names, and gives the outputs."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    # The name and the tree of each parameter.
    parameters: tuple[tuple[str, TreeJson], ...] = ()
    result: TreeJson = None
    weights: tuple[str, ...] = ()
    constraints: tuple[Constraint, ...] = ()
    # By name, for the weights that are split.
    weight_shardings: tuple[tuple[str, Split], ...] = ()
    checks: tuple[IntCheck, ...] = ()
    # Whether the program's derivative is its author's: "kept", "erased", or "" if it does not say.
    derivatives: str = "kept"
    # By name, the parameters that a call may leave out, with a value for each leaf.
    defaults: tuple[tuple[str, tuple[Default, ...]], ...] = ()

    @property
    def input_types(self) -> list[TensorType]:
        return [port.type for port in self.inputs]

    @property
    def output_types(self) -> list[TensorType]:
        return [port.type for port in self.outputs]

    @property
    def is_symbolic(self) -> bool:
        return not all(port.type.is_static for port in self.inputs)

    @property
    def knows_outputs(self) -> bool:
        """False for another producer's module, whose dynamic results name no input's size."""
        return set(symbols(self.output_types)) <= set(symbols(self.input_types))

    def default_arrays(self) -> dict[str, dict[int, np.ndarray[Any, Any]]]:
        """For each parameter with a default, its arrays by their positions in the inputs."""
        trees = dict(self.parameters)
        return {
            name: {
                i: x.as_array(self.inputs[i]) for i, x in zip(leaves(trees[name]), xs, strict=True)
            }
            for name, xs in self.defaults
        }

    def inputs_of(self, parameters: Iterable[int | str]) -> tuple[int, ...]:
        """The positions of the arrays in those parameters, by name or by number, that it has."""
        named, count = set(parameters), len(self.parameters)
        return tuple(
            sorted(
                position
                for number, (name, tree) in enumerate(self.parameters)
                if {name, number, number - count} & named
                for position in leaves(tree)
            )
        )

    def bind(self, given: Sequence[TensorType]) -> dict[str, dims.Size]:
        """The value of each named size in a call. Raises unless the arguments fit."""
        names = [port.name for port in self.inputs]
        return symbolic.bind_arguments(names, self.input_types, given, self.constraints)

    def with_sizes(self, sizes: Mapping[str, int]) -> Signature:
        require_sizes(sizes, (symbol.name for symbol in symbols(self.input_types)))
        for name, size in sizes.items():
            if not isinstance(size, numbers.Integral) or size < 0:
                raise ArgumentError(f"the size {name} is a whole number, not {size!r}")
        return self.substitute({name: int(size) for name, size in sizes.items()})

    def substitute(self, sizes: Mapping[str, dims.Size]) -> Signature:
        """With these sizes in its types and checks. The constraints are the caller's to settle."""
        inputs, outputs = (
            tuple(port._replace(type=port.type.substitute(sizes)) for port in ports)
            for ports in (self.inputs, self.outputs)
        )
        value = functools.partial(dims.substitute, values=sizes)
        checks = tuple(c._replace(value=int_checks.with_sizes(c.value, value)) for c in self.checks)
        return replace(self, inputs=inputs, outputs=outputs, checks=checks)

    def with_weights_as_inputs(self, types: Sequence[TensorType]) -> Signature:
        """The same function, with a list of its weights as a first parameter."""
        splits, count = dict(self.weight_shardings), len(self.inputs)
        ports = [Port(n, t, False, splits.get(n)) for n, t in zip(self.weights, types, strict=True)]
        listed = {"kind": "list", "items": list(range(count, count + len(ports)))}
        return replace(
            self,
            inputs=(*self.inputs, *ports),
            parameters=(("weights", listed), *self.parameters),
            weights=(),
            weight_shardings=(),
        )

    def __str__(self) -> str:
        inputs = ", ".join(f"{port.name}: {port.type}" for port in self.inputs)
        return f"({inputs}) -> {', '.join(map(str, self.output_types)) or '()'}"

    def to_json(self) -> dict[str, Any]:
        named = symbols(self.input_types)
        split = {n: _split_to_json(s) for n, s in self.weight_shardings if n in self.weights}
        inputs = [_port_to_json(port) for port in self.inputs]
        for index, held in enumerate(inputs):
            if "weak" in held:
                own = (check for check in self.checks if check.value == ("input", index))
                held["fits"] = [dtypes.NAMES[check.dtype] for check in own]
        defaults = {n: {"default": list(map(_default_to_json, xs))} for n, xs in self.defaults}
        return {
            "inputs": inputs,
            "outputs": [_port_to_json(port) for port in self.outputs],
            "weights": list(self.weights),
            "parameters": [
                {"name": n, "tree": t, **defaults.get(n, {})} for n, t in self.parameters
            ],
            "result": self.result,
            "sizes": {s.name: {"min": s.lower, "max": s.upper} for s in named},
            "constraints": [
                {"small": str(small), "large": str(large), "reason": reason}
                for small, large, reason in self.constraints
            ],
            **({"weight_shardings": split} if split else {}),
            **({"checks": list(map(_check_to_json, self.checks))} if self.checks else {}),
            **({"derivatives": self.derivatives} if self.derivatives else {}),
        }

    @staticmethod
    def from_json(held: Any) -> Signature:
        """Raises one of `MALFORMED` unless the JSON is a whole signature."""
        bounds = {name: (size["min"], size["max"]) for name, size in held["sizes"].items()}
        signature = Signature(
            tuple(_port_from_json(port, bounds) for port in held["inputs"]),
            tuple(_port_from_json(port, bounds) for port in held["outputs"]),
            tuple((expect(str, item["name"]), item["tree"]) for item in held["parameters"]),
            held["result"],
            tuple(expect(str, name) for name in held["weights"]),
            tuple(
                Constraint(
                    specs.parse_size(item["small"], bounds),
                    specs.parse_size(item["large"], bounds),
                    expect(str, item.get("reason", "")),
                )
                for item in held["constraints"]
            ),
            tuple((n, _split_from_json(s)) for n, s in held.get("weight_shardings", {}).items()),
            tuple(_checks_from_json(held, bounds)),
            expect(str, held.get("derivatives", "")),
            tuple(
                (item["name"], tuple(map(_default_from_json, item["default"])))
                for item in held["parameters"]
                if "default" in item
            ),
        )
        taken = [leaf for _, tree in signature.parameters for leaf in leaves(tree)]
        for found, ports in ((taken, signature.inputs), (leaves(held["result"]), held["outputs"])):
            if sorted(found) != list(range(len(ports))):
                raise ValueError("a tree does not hold each array once")
        signature.default_arrays()
        constraints.solve([type.shape for type in signature.input_types])
        sides = [size for small, large, _ in signature.constraints for size in (small, large)]
        sides += [size for check in signature.checks for size in _checked_sizes(check, signature)]
        used = {symbol for size in sides for symbol in dims.symbols_of(size)}
        if not used <= set(symbols(signature.input_types)):
            raise ValueError("a constraint names a size that no input has")
        return signature


# What reading JSON of the wrong form raises.
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, RecursionError)


def expect(cls: type, value: Any) -> Any:
    if type(value) is not cls:
        raise TypeError(f"expected a {cls.__name__}, and found {str(value)[:40]}")
    return value


def symbols(types: Iterable[TensorType]) -> list[dims.Symbol]:
    sizes = (size for type in types for size in type.shape)
    return list(dict.fromkeys(symbol for size in sizes for symbol in dims.symbols_of(size)))


def require_sizes(given: Iterable[str], names: Iterable[str]) -> None:
    known = sorted(set(names))
    for name in set(given).difference(known):
        raise ArgumentError(f"there is no size {name}", f"there is {', '.join(known) or 'none'}")


def check_donated(donated: Iterable[int | str], signatures: Iterable[Signature]) -> None:
    known: set[int | str] = set()
    for signature in signatures:
        names = [name for name, _ in signature.parameters]
        known.update(names, range(-len(names), len(names)))
    for parameter in donated:
        if parameter not in known:
            raise ArgumentError(f"the model has no parameter {parameter!r} to donate")


def type_to_json(type: TensorType) -> dict[str, Any]:
    shape = [size if isinstance(size, int) else str(size) for size in type.shape]
    return {"dtype": dtypes.NAMES[type.dtype], "shape": shape}


def type_from_json(held: Any, bounds: specs.Bounds | None = None) -> TensorType:
    shape = [specs.parse_size(str(size), bounds) for size in expect(list, held["shape"])]
    return TensorType(shape, dtypes.BY_NAME[held["dtype"]])


def _port_to_json(port: Port) -> dict[str, Any]:
    held = {"name": port.name, **type_to_json(port.type)}
    if port.weak:
        held["weak"] = True
    if port.sharding is not None:
        held["sharding"] = _split_to_json(port.sharding)
    return held


def _default_to_json(default: Default) -> dict[str, Any]:
    return {"shape": list(default.shape), "data": base64.b64encode(default.data).decode()}


def _default_from_json(held: Any) -> Default:
    return Default(tuple(held["shape"]), base64.b64decode(held["data"], validate=True))


def _split_to_json(split: Split) -> list[list[str]]:
    return [list(names) for names in split]


def _split_from_json(held: Any, type: TensorType | None = None) -> Split:
    split = tuple(tuple(expect(str, n) for n in expect(list, axis)) for axis in expect(list, held))
    check_split(split, type)
    return split


def _port_from_json(held: Mapping[str, Any], bounds: specs.Bounds) -> Port:
    type = type_from_json(held, bounds)
    split = _split_from_json(held["sharding"], type) if "sharding" in held else None
    return Port(expect(str, held["name"]), type, "weak" in held, split)


def _check_to_json(check: IntCheck) -> dict[str, Any]:
    held = {"value": int_checks.to_json(check.value), "dtype": dtypes.NAMES[check.dtype]}
    if check.location is not None:
        held |= {"file": os.path.basename(check.location.file), "line": check.location.line}
    return held


def _checks_from_json(held: Any, bounds: specs.Bounds) -> Iterator[IntCheck]:
    plain = [
        {"value": ["input", index], "dtype": name}
        for index, port in enumerate(held["inputs"])
        for name in port.get("fits", ())
    ]
    for item in held.get("checks", plain):
        at = (
            Location(expect(str, item["file"]), expect(int, item["line"]))
            if "file" in item
            else None
        )
        yield IntCheck(
            int_checks.from_json(item["value"], bounds), dtypes.BY_NAME[item["dtype"]], at
        )


def _checked_sizes(check: IntCheck, signature: Signature) -> list[dims.Dim]:
    """The sizes that a check from a file reads. Raises unless it can be evaluated."""
    terms = list(int_checks.terms(check.value))
    read = [signature.inputs[index].type for index in int_checks.inputs_of(check.value)]
    if len(terms) > int_checks.MAX_TERMS or any(
        t.rank or t.dtype not in dtypes.INTEGER for t in read
    ):
        raise ValueError("a check is too long, or reads an input that is no integer scalar")
    int_checks.evaluate(
        int_checks.with_sizes(check.value, lambda _: 0), [0] * len(signature.inputs)
    )
    return [term for term in terms if isinstance(term, dims.Dim)]


def leaves(schema: TreeJson, depth: int = 0) -> Iterator[int]:
    """The positions in a tree, whose form is checked on the way."""
    if depth > MAX_TREE_DEPTH:
        raise ValueError(f"a tree nests more than {MAX_TREE_DEPTH} deep")
    if type(schema) is int:
        yield schema
    elif schema is not None:
        kind, items = schema["kind"], expect(list, schema["items"])
        if kind not in SEQUENCES + MAPPINGS + RECORDS:
            raise ValueError(f"a tree holds a node of the unknown kind {kind!r}")
        if kind not in SEQUENCES and len(set(schema["keys"])) != len(items):
            raise ValueError("a tree does not have one key for each item")
        for item in items:
            yield from leaves(item, depth + 1)


def plain_signature(inputs: Iterable[Port], outputs: Iterable[Port]) -> Signature:
    """One parameter for each input. The result is the one output, or a tuple."""
    inputs, outputs = tuple(inputs), tuple(outputs)
    parameters = tuple((port.name, index) for index, port in enumerate(inputs))
    result = 0 if len(outputs) == 1 else {"kind": "tuple", "items": list(range(len(outputs)))}
    return Signature(inputs, outputs, parameters, result)


@dataclass(frozen=True)
class Entry:
    """A public function of a portable artifact."""

    bytecode: bytes
    # None if hostler has no arrays of the function's types. `refusal` then says which.
    signature: Signature | None
    function: str = "main"
    refusal: str = ""
    # It is from a `.mlir` or `.mlirbc` file, whose one module holds all the entry points.
    self_contained: bool = False
