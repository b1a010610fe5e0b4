"""Makes a program's checks extra results of it, so that it calls no Python.

A state passes through every call, branch and loop that holds a check. It is the number of the
first check that failed, or 0, and for each check whether it has failed, and the arrays that its
message shows of the first time. An op takes only the slots of the checks inside it, and no check's
slots depend on another's. Else many checks would cost their square to compile.
"""

from __future__ import annotations

import functools
from collections.abc import Container, Sequence
from typing import Any

from hostler.compiler import mlir, mlir_types, modules
from hostler.compiler.lowering import lower
from hostler.compiler.mlir import Module, func, ir, stablehlo
from hostler.ir import dtypes, ops
from hostler.ir.builder import closed_graph
from hostler.ir.emit import prims
from hostler.ir.graph import Value
from hostler.ir.types import TensorType
from hostler.specialize.counted_loops import returned
from hostler.specialize.kernels.effects import is_effect
from hostler.specialize.kernels.swap import read_site
from hostler.specialize.outcomes import Check
from hostler.specialize.target import Target

# Values by slot, in the order of their slots.
State = dict[int, Any]
_FLAG = TensorType((), dtypes.bool_)


def return_checks(module: Module, target: Target) -> list[Check]:
    """Returns them by their numbers, from 1. With none, they are left to host callbacks.

    That is for a program that calls the host anyway, or reports each NaN.
    """
    listed = list(modules.operations(module))
    found = [_check_of(op, target) for op in listed if _is_named(op, "hostler.check")]
    checks = [check for check in found if check and not check.message.startswith(ops.NAN_MESSAGE)]
    on_host = ("hostler.debug_print", ops.CALLBACK_COMPOSITE)
    if any(_is_named(op, name) for op in listed for name in on_host) or not 0 < len(checks) == len(
        found
    ):
        return []
    threader = _Threader(module, checks, target)
    for loop in [op for op in reversed(listed) if op.name == "stablehlo.while"]:
        if any(threader.slots_of(op) for op in loop.regions[0].blocks[0]):
            _rotate(loop)
    main = mlir.main_function(module)
    with ir.InsertionPoint.at_block_begin(main.entry_block), main.location:
        start = [
            stablehlo.broadcast_in_dim(
                mlir_types.tensor_type(t), mlir_types.constant(0, t.dtype), []
            )
            for t in threader.types
        ]
    flags = {slots[1] for _, slots in threader.checks.values()}
    threader.thread_function(main, dict(enumerate(start)), flags)
    mlir.run_passes(module, ["symbol-dce"])
    return list(threader.checks)


def _rotate(loop: Any) -> None:
    """A condition cannot pass a state on, so it moves before the loop and to the body's end."""

    def condition(values: Sequence[Any], before: Any) -> Any:
        copy = loop.clone(ir.InsertionPoint(loop))
        block = copy.regions[0].blocks[0]
        for argument, value in zip(block.arguments, values, strict=True):
            argument.replace_all_uses_with(value)
        *steps, end = block.operations
        for op in steps:
            op.move_before(before)
        holds = end.operands[0]
        copy.erase()
        return holds

    body = loop.regions[1].blocks[0]
    end, first = returned(body), condition(list(loop.operands), loop)
    with ir.InsertionPoint(end), loop.location:
        stablehlo.return_([*end.operands, condition(list(end.operands), end)])
    end.erase()
    operands = [*loop.operands, first]
    types = [x.type for x in operands]
    with ir.InsertionPoint(loop), loop.location:
        rotated = ir.Operation.create(loop.name, types, operands, regions=2)
        with ir.InsertionPoint(test := rotated.regions[0].blocks.append(*types)):
            stablehlo.return_([test.arguments[len(types) - 1]])
        body.append_to(rotated.regions[1])
        rotated.regions[1].blocks[0].add_argument(first.type, loop.location)
    modules.replace(loop, rotated)


def _is_named(op: Any, name: str) -> bool:
    return op.name == "stablehlo.composite" and modules.text_of(op, "name") == name


def _check_of(op: Any, target: Target) -> Check | None:
    site = read_site(op, target)
    if not (site and is_effect(site) and site.operands[1:]):
        return None
    return Check(
        site.options["message"], site.options["file"], site.options["line"], site.operands[2:]
    )


class _Threader:
    def __init__(self, module: Module, checks: Sequence[Check], target: Target) -> None:
        self._module, self._target = module, target
        self._functions, self._threaded = modules.functions(module), set[str]()
        # Each check's number, and the slots that it writes.
        self.checks: dict[Check, tuple[int, list[int]]] = {}
        self.types = [TensorType((), dtypes.int32)]
        for number, check in enumerate(dict.fromkeys(checks), 1):
            start = len(self.types)
            self.types += [_FLAG, *check.shown]
            self.checks[check] = number, [0, *range(start, len(self.types))]
        self._function_slots: dict[str, set[int]] = {}
        self._recorder = functools.cache(self._new_recorder)

    def slots_of(self, op: Any) -> set[int]:
        """Those that the checks in an op write, however deep."""
        slots = set[int]()
        for inner in (op.operation, *modules.operations(op)):
            if _is_named(inner, "hostler.check"):
                slots.update(self._place(inner)[1])
            elif inner.name in modules.CALLEE:
                if (name := _callee(inner)) not in self._function_slots:
                    # One that calls itself is left for XLA to refuse.
                    self._function_slots[name] = set()
                    self._function_slots[name] = self.slots_of(self._functions[name])
                slots |= self._function_slots[name]
        return slots

    def _place(self, op: Any) -> tuple[int, list[int]]:
        check: Any = _check_of(op, self._target)
        return self.checks[check]

    def thread_function(self, function: Any, state: State, dropped: Container[int] = ()) -> None:
        self._thread_block(function.entry_block, state, dropped)
        results = [y.type for y in function.entry_block.operations[-1].operands]
        type = ir.FunctionType.get([argument.type for argument in function.arguments], results)
        function.attributes["function_type"] = ir.TypeAttr.get(type)
        for name in {"arg_attrs", "res_attrs"} & set(mlir.attributes(function)):
            del function.attributes[name]

    def _thread_block(self, block: Any, state: State, dropped: Container[int] = ()) -> None:
        """The block also returns the state that it leaves."""
        *listed, end = [op.operation for op in block.operations]
        state = dict(state)
        for op in listed:
            if own := {slot: state[slot] for slot in sorted(self.slots_of(op))}:
                update = self._record if _is_named(op, "hostler.check") else self._widen
                with ir.InsertionPoint(op), op.location:
                    state.update(zip(own, update(op, own), strict=True))
        with ir.InsertionPoint(end), end.location:
            kept = (x for slot, x in state.items() if slot not in dropped)
            ir.Operation.create(end.name, [], [*end.operands, *kept])
        end.erase()

    def _widen(self, op: Any, state: State) -> list[Any]:
        """Replaces a call, a branch or a loop by one that also gives the state."""
        operands, given = list(op.operands), list(state.values())
        types = [y.type for y in (*op.results, *given)]
        if op.name in modules.CALLEE:
            if (name := _callee(op)) not in self._threaded:
                self._threaded.add(name)
                callee = self._functions[name]
                self.thread_function(callee, _new_arguments(callee.entry_block, state))
            wider = func.CallOp(types, name, operands + given).operation
        else:
            is_loop = op.name == "stablehlo.while"
            wider = ir.Operation.create(
                op.name, types, operands + given * is_loop, regions=len(op.regions)
            )
            for number, (old, new) in enumerate(zip(op.regions, wider.regions, strict=True)):
                old.blocks[0].append_to(new)
                own = _new_arguments(new.blocks[0], state) if is_loop else state
                if number or not is_loop:
                    self._thread_block(new.blocks[0], own)
        modules.replace(op, wider)
        return list(wider.results)[-len(state) :]

    def _record(self, op: Any, state: State) -> list[Any]:
        token, holds, *shown = op.operands
        number = mlir_types.constant(self._place(op)[0], dtypes.int32)
        operands = [holds, number, *state.values(), *shown]
        recorder = self._recorder(*(mlir_types.read_type(x.type, "n") for x in operands))
        call = func.CallOp(recorder, operands)
        op.results[0].replace_all_uses_with(token)
        op.erase()
        return list(call.results)

    def _new_recorder(self, *types: TensorType) -> Any:
        def record(holds: Value, number: Value, first: Value, failed: Value, *arrays: Value) -> Any:
            old, new = arrays[: len(arrays) // 2], arrays[len(arrays) // 2 :]
            fails = ~prims.reduce_all(prims.convert(holds, dtypes.bool_))
            shown = (prims.select(fails & ~failed, *pair) for pair in zip(new, old, strict=True))
            return [
                prims.select(fails & prims.equal(first, 0), number, first),
                failed | fails,
                *shown,
            ]

        module = lower(closed_graph(record, types), locations=False)
        function = modules.link(self._module, module, "check")
        modules.set_text(function, "sym_visibility", "private")
        return function


def _new_arguments(block: Any, state: State) -> State:
    return {slot: block.add_argument(x.type, ir.Location.unknown()) for slot, x in state.items()}


def _callee(op: Any) -> str:
    return modules.text_of(op, modules.CALLEE[op.name])
