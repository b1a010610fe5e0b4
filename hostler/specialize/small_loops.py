"""Has the CPU's compiler make one kernel of a loop over small arrays.

Otherwise each fusion of each step is a call of its own, which takes far longer than its arithmetic.
XLA chooses such loops by the bytes that a step touches, and before jaxlib 0.12 its limit is 1 KiB.
A higher limit for every program would slow down short steps over larger arrays.
"""

from __future__ import annotations

import math
from typing import Any

from hostler.compiler import mlir, modules
from hostler.specialize.target import Target

FLAG = "xla_backend_extra_options"
_LIMIT, _DEFAULT_BYTES = "xla_cpu_small_while_loop_byte_threshold", 2**10
# Beyond this many, the separate kernels have better vector code.
_MOST_ELEMENTS = 128
# LLVM takes long over one huge function.
_MOST_BYTES = 2**19
# These only hand arrays on, and those touch a part of their first operand.
_PASSING = {"call", "case", "composite", "constant", "if", "return", "while"}
_INDEXING = {"dynamic_slice", "dynamic_update_slice", "gather", "slice"}


def may_gain(bytecode: bytes, target: Target) -> bool:
    """An artifact names each kind of op that it holds."""
    return target.platform == "cpu" and target.jaxlib < (0, 12) and b"while_v" in bytecode


def tune(module: mlir.Module) -> tuple[dict[str, Any], list[str]]:
    """XLA's flags, and what they do in words."""
    functions = modules.functions(module)
    loops = (op for op in modules.operations(module) if op.name == "stablehlo.while")
    limit = max((_step_bytes(loop, functions) for loop in loops), default=0)
    if limit <= _DEFAULT_BYTES:
        return {}, []
    flags = {FLAG: f"{_LIMIT}={limit}"}
    return flags, ["a loop over small arrays may be one kernel"]


def _step_bytes(loop: Any, functions: dict[str, Any]) -> int:
    """What a step touches with nothing fused, at 8 bytes an element. 0 if that is not small."""
    pending, total = [loop], 0
    while pending:
        for op in modules.operations(pending.pop()):
            if op.name in modules.CALLEE:
                pending.append(functions[modules.text_of(op, modules.CALLEE[op.name])])
            name, values = op.name.partition(".")[2], [*op.operands, *op.results]
            if name in _INDEXING:
                values = values[1:-1] if name == "dynamic_update_slice" else values[1:]
            sizes = [
                1 if name in _PASSING else math.prod(getattr(x.type, "shape", ())) for x in values
            ]
            total += 8 * sum(sizes)
            if max(sizes, default=0) > _MOST_ELEMENTS or total > _MOST_BYTES:
                return 0
    return total
