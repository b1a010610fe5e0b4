"""Writes the Triton kernel for `activation(x @ w + b)`. Each program gives one tile of the result."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from hostler.compiler import mlir, mlir_types
from hostler.compiler.mlir import ir
from hostler.ir.dtypes import DType

NAME = "hostler_linear"


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


class Problem(NamedTuple):
    """x is [rows, depth], and w is [depth, columns] or its transpose. The tiles divide them."""

    rows: int
    depth: int
    columns: int
    dtype: DType
    transpose_w: bool
    has_bias: bool
    activation: str


class _Writer:
    """Triton's ops, on scalars and tiles."""

    def __init__(self) -> None:
        self.tt, self.arith, self.scf = mlir.triton_dialects()
        self.i32, self.f32 = ir.IntegerType.get_signless(32), ir.F32Type.get()

    def like(self, x: Any, number: float) -> Any:
        element = getattr(x.type, "element_type", x.type)
        scalar = self.arith.constant(element, number)
        return scalar if element == x.type else self.tt.splat(x.type, scalar)

    def times(self, index: Any, count: int) -> Any:
        return self.arith.muli(index, self.like(index, count))

    def span(self, start: Any, shape: tuple[int, int], axis: int) -> Any:
        """start, start + 1, ... along one axis of a tile."""
        line = ir.RankedTensorType.get([shape[axis]], self.i32)
        steps = self.arith.addi(
            self.tt.splat(line, start), self.tt.make_range(line, 0, shape[axis])
        )
        return self.tt.broadcast(
            ir.RankedTensorType.get(shape, self.i32), self.tt.expand_dims(steps, 1 - axis)
        )

    def tile(
        self, base: Any, corner: tuple[Any, Any], shape: tuple[int, int], strides: tuple[int, int]
    ) -> Any:
        """The addresses of a tile."""
        parts = [self.times(self.span(corner[axis], shape, axis), strides[axis]) for axis in (0, 1)]
        pointers = ir.RankedTensorType.get(shape, base.type)
        return self.tt.addptr(pointers, self.tt.splat(pointers, base), self.arith.addi(*parts))

    def activate(self, y: Any, activation: str) -> Any:
        add, multiply = self.arith.addf, self.arith.mulf
        if activation == "relu":
            return self.arith.maximumf(y, self.like(y, 0.0))
        # Both gates are (1 + tanh(inner)) / 2. The hardware's tanh is as exact as half precision.
        inner = half = multiply(y, self.like(y, 0.5))
        if activation == "gelu_tanh":
            slope = math.sqrt(2 / math.pi)
            inner = multiply(
                y,
                add(self.like(y, slope), multiply(multiply(y, y), self.like(y, slope * 0.044715))),
            )
        tanh = self.tt.ElementwiseInlineAsmOp(
            [y.type], "tanh.approx.f32 $0, $1;", "=f,f", True, 1, [inner]
        ).results[0]
        return multiply(half, add(tanh, self.like(y, 1.0)))


def _body(write: _Writer, problem: Problem, tiling: Tiling, pointers: list[Any]) -> None:
    tt, arith = write.tt, write.arith
    x, w, *bias, out = pointers
    shape = (tiling.rows, tiling.columns)
    # Neighbouring programs share their rows of x, which then come from the cache.
    program = tt.get_program_id(0)
    across = write.like(program, problem.columns // tiling.columns)
    row = write.times(arith.divsi(program, across), tiling.rows)
    column = write.times(arith.remsi(program, across), tiling.columns)
    wide, zero = ir.RankedTensorType.get(shape, write.f32), write.like(program, 0)
    start = tt.splat(wide, arith.constant(write.f32, 0.0))
    loop = write.scf.ForOp(
        zero, write.like(zero, problem.depth), write.like(zero, tiling.depth), [start]
    )
    with ir.InsertionPoint(loop.body):
        depth, (total,) = loop.induction_variable, loop.inner_iter_args
        strides = (1, problem.depth) if problem.transpose_w else (problem.columns, 1)
        left = tt.load(write.tile(x, (row, depth), (tiling.rows, tiling.depth), (problem.depth, 1)))
        right = tt.load(write.tile(w, (depth, column), (tiling.depth, tiling.columns), strides))
        write.scf.YieldOp([tt.dot(left, right, total)])
    y = loop.results[0]
    if bias:
        offsets = arith.extf(
            ir.RankedTensorType.get((1, tiling.columns), write.f32),
            tt.load(write.tile(bias[0], (zero, column), (1, tiling.columns), (0, 1))),
        )
        y = arith.addf(y, tt.broadcast(wide, offsets))
    narrow = ir.RankedTensorType.get(shape, mlir_types.element_type(problem.dtype))
    result = arith.truncf(narrow, write.activate(y, problem.activation))
    tt.store(write.tile(out, (row, column), shape, (problem.columns, 1)), result)


def write_kernel(problem: Problem, tiling: Tiling) -> bytes:
    """The kernel as Triton's bytecode."""
    with mlir.context():
        write, module = _Writer(), ir.Module.create()
        types = [mlir.triton_pointer(mlir_types.element_type(problem.dtype))] * (
            3 + problem.has_bias
        )
        aligned = ir.DictAttr.get({"tt.divisibility": ir.IntegerAttr.get(write.i32, 16)})
        with ir.InsertionPoint(module.body):
            signature = ir.TypeAttr.get(ir.FunctionType.get(types, []))
            function = write.tt.FuncOp(
                NAME,
                signature,
                sym_visibility="public",
                arg_attrs=ir.ArrayAttr.get([aligned] * len(types)),
            )
        block = function.body.blocks.append(*types)
        with ir.InsertionPoint(block):
            _body(write, problem, tiling, list(block.arguments))
            write.tt.return_([])
        module.operation.verify()
        return mlir.to_bytecode(module)
