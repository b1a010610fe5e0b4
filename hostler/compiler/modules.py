"""Looks into StableHLO modules, and moves functions between them, in the current context."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from hostler.compiler.mlir import Module, ir
from hostler.ir.ops import RECORD_PREFIX
from hostler.location import Location

# The attribute by which each op that calls a function names it.
CALLEE = {"func.call": "callee", "stablehlo.composite": "decomposition"}
# Size checks that StableHLO's own passes remove.
_STANDARD_CALLS = {"shape_assertion"}


def operations(parent: Any) -> Iterator[Any]:
    """Every operation below a module or an operation."""
    pending = [parent.operation]
    while pending:
        for region in pending.pop().regions:
            for block in region.blocks:
                listed = [op.operation for op in block.operations]
                yield from listed
                pending += listed


def functions(module: Module) -> dict[str, Any]:
    found = (op for op in module.body.operations if op.operation.name == "func.func")
    return {text_of(function, "sym_name"): function for function in found}


def inside_loops(module: Module) -> Iterator[Any]:
    """The ops in loops, and in the functions that loops call. Some may come twice."""
    unseen = functions(module)
    pending = [op for op in operations(module) if op.name == "stablehlo.while"]
    while pending:
        for op in operations(pending.pop()):
            yield op
            if op.name in CALLEE and (callee := text_of(op, CALLEE[op.name])) in unseen:
                pending.append(unseen.pop(callee))


def text_of(op: Any, attribute: str, default: str = "") -> str:
    return str(op.attributes[attribute].value) if attribute in op.attributes else default


def maker(value: Any) -> str:
    """The name of the op that gives a value. A block's argument has none."""
    return "" if isinstance(value.owner, ir.Block) else str(value.owner.operation.name)


def splat_of(value: Any) -> float | None:
    """The real number that every element is known to be."""
    while maker(value) in ("stablehlo.broadcast_in_dim", "stablehlo.dynamic_broadcast_in_dim"):
        value = value.owner.operands[0]
    is_real = isinstance(value.type.element_type, ir.FloatType | ir.IntegerType)
    if maker(value) != "stablehlo.constant" or not is_real:
        return None
    held = value.owner.attributes["value"]
    is_splat = isinstance(held, ir.DenseElementsAttr) and held.is_splat
    return float(held.get_splat_value().value) if is_splat else None


def location_of(location: Any) -> Location | None:
    """The innermost file and line."""
    found = re.search(rb'"([^"]+)":([0-9]+):', str(location).encode())
    if found is None or found[1] == b"-":
        return None
    # MLIR writes a quote, and each byte beyond ASCII, as a backslash and two hex digits.
    name = re.sub(rb"\\([0-9A-F]{2})", lambda code: bytes([int(code[1], 16)]), found[1])
    return Location(name.decode(errors="replace"), int(found[2]))


def in_order(ops: Iterable[Any]) -> list[Any]:
    """For distinct ops of one block."""

    def compare(a: Any, b: Any) -> int:
        return -1 if a.is_before_in_block(b) else 1

    return sorted(ops, key=functools.cmp_to_key(compare))


def users_in_block(op: Any) -> Iterator[Any]:
    """What reads an op's results. A use inside a loop or a branch counts as a use by that."""
    for user in (use.owner.operation for result in op.results for use in result.uses):
        while user.block != op.block:
            user = user.parent.operation
        yield user


def is_record(op: Any) -> bool:
    """Whether it is a composite that only says how its body is differentiated."""
    return op.name == "stablehlo.composite" and text_of(op, "name").startswith(RECORD_PREFIX)


def set_text(op: Any, attribute: str, text: str) -> None:
    op.attributes[attribute] = ir.StringAttr.get(text)


def attributes_of(function: Any, which: str = "arg_attrs") -> list[dict[str, Any]]:
    """The attributes of each argument, or with "res_attrs" of each result."""
    if which in function.attributes and len(listed := function.attributes[which]):
        return [{named.name: named.attr for named in held} for held in listed]
    return [{} for _ in (function.type.inputs if which == "arg_attrs" else function.type.results)]


def retype(function: Any, attributes: Sequence[dict[str, Any]]) -> None:
    """Brings a function's type in line with its block, whose arguments have changed."""
    inputs = [argument.type for argument in function.arguments]
    type = ir.FunctionType.get(inputs, function.type.results)
    function.attributes["function_type"] = ir.TypeAttr.get(type)
    function.attributes["arg_attrs"] = ir.ArrayAttr.get(list(map(ir.DictAttr.get, attributes)))


def replace(old: Any, new: Any) -> None:
    """Erases an op. Its users take the leading results of another."""
    for before, after in zip(old.results, new.results, strict=False):
        before.replace_all_uses_with(after)
    old.erase()


def custom_calls(module: Module) -> list[str]:
    """The targets that a consumer would have to supply."""
    calls = (op for op in operations(module) if op.name == "stablehlo.custom_call")
    return sorted({text_of(op, "call_target_name") for op in calls} - _STANDARD_CALLS)


def rename(module: Module, names: dict[str, str]) -> None:
    """Renames functions, all at once, here and wherever they are called."""

    def renamed(held: Any) -> Any:
        return ir.FlatSymbolRefAttr.get(names.get(held.value, held.value))

    for name, function in functions(module).items():
        set_text(function, "sym_name", names.get(name, name))
    for op in operations(module):
        if op.name in CALLEE:
            op.attributes[CALLEE[op.name]] = renamed(op.attributes[CALLEE[op.name]])
        elif "called_computations" in op.attributes:
            listed = [renamed(held) for held in op.attributes["called_computations"]]
            op.attributes["called_computations"] = ir.ArrayAttr.get(listed)


def unused_name(stem: str, taken: Any) -> str:
    name, number = stem, 1
    while name in taken:
        number += 1
        name = f"{stem}.{number}"
    return name


def link(into: Module, module: Module, name: str) -> Any:
    """Moves the functions of `module` into another. Returns its `main`, which becomes `name`."""
    taken, held, names = set(functions(into)), functions(module), {}
    for old in sorted(held, key=lambda old: old != "main"):
        names[old] = unused_name(name if old == "main" else f"{name}.{old}", taken)
        taken.add(names[old])
    rename(module, names)
    for function in held.values():
        into.body.append(function)
    return functions(into)[names["main"]]
