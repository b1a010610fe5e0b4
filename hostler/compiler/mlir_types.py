"""hostler's types and constants as MLIR's, in the current context."""

from __future__ import annotations

from typing import Any

import numpy as np

from hostler.compiler.mlir import ir
from hostler.ir import dtypes
from hostler.ir.dims import Dim
from hostler.ir.dtypes import DType
from hostler.ir.types import TensorType

_FLOAT_CLASSES = {
    dtypes.float8_e3m4: "Float8E3M4Type",
    dtypes.float8_e4m3: "Float8E4M3Type",
    dtypes.float8_e4m3fn: "Float8E4M3FNType",
    dtypes.float8_e4m3fnuz: "Float8E4M3FNUZType",
    dtypes.float8_e5m2: "Float8E5M2Type",
    dtypes.float8_e5m2fnuz: "Float8E5M2FNUZType",
    dtypes.bfloat16: "BF16Type",
    dtypes.float16: "F16Type",
    dtypes.float32: "F32Type",
    dtypes.float64: "F64Type",
}


def element_type(dtype: DType) -> Any:
    if dtype in dtypes.FLOAT:
        return getattr(ir, _FLOAT_CLASSES[dtype]).get()
    if dtype in dtypes.COMPLEX:
        return ir.ComplexType.get(element_type(dtypes.real_part(dtype)))
    if dtype in dtypes.UNSIGNED:
        return ir.IntegerType.get_unsigned(8 * dtype.itemsize)
    return ir.IntegerType.get_signless(1 if dtype == dtypes.bool_ else 8 * dtype.itemsize)


def tensor_type(type: TensorType) -> Any:
    dynamic = ir.ShapedType.get_dynamic_size()
    shape = [size if isinstance(size, int) else dynamic for size in type.shape]
    return ir.RankedTensorType.get(shape, element_type(type.dtype))


class Unsupported(Exception):
    """An MLIR type that no hostler array has, such as a token or a tensor of i4."""


def read_type(type: Any, stem: str) -> TensorType:
    """The inverse of `tensor_type`. A dynamic size is named after `stem` and its axis."""
    if isinstance(type, ir.RankedTensorType):
        for dtype in dtypes.NAMES:
            if element_type(dtype) == type.element_type:
                sizes = enumerate(type.shape)
                shape = [n if n >= 0 else Dim.named(f"{stem}_{axis}") for axis, n in sizes]
                return TensorType(shape, dtype)
    raise Unsupported(str(type))


def dense_attribute(array: np.ndarray[Any, Any]) -> Any:
    flat = np.ascontiguousarray(array).reshape(-1)
    data = flat if array.dtype == dtypes.bool_ else flat.view(np.uint8)
    return ir.DenseElementsAttr.get(data, type=element_type(array.dtype), shape=array.shape)


def plain_attribute(value: Any) -> Any:
    """A bool, a number, a string, a dtype, or a tuple or dict of them."""
    if isinstance(value, bool):
        return ir.BoolAttr.get(value)
    if isinstance(value, int):
        return ir.IntegerAttr.get(element_type(dtypes.int64), value)
    if isinstance(value, float):
        return ir.FloatAttr.get_f64(value)
    if isinstance(value, tuple | list):
        return ir.ArrayAttr.get([plain_attribute(item) for item in value])
    if isinstance(value, dict):
        return ir.DictAttr.get({key: plain_attribute(item) for key, item in value.items()})
    return ir.StringAttr.get(dtypes.NAMES[value] if isinstance(value, np.dtype) else value)
