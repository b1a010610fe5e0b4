"""The array functions and dtypes that `hl` exports."""

from hostler.dsl.creation import arange, asarray, astype, full, ones, zeros
from hostler.dsl.elementwise import (
    abs,
    add,
    bitwise_and,
    bitwise_invert,
    bitwise_or,
    bitwise_xor,
    cos,
    divide,
    equal,
    erf,
    exp,
    greater,
    greater_equal,
    less,
    less_equal,
    log,
    maximum,
    minimum,
    multiply,
    negative,
    not_equal,
    pow,
    sin,
    sqrt,
    square,
    subtract,
    tanh,
    where,
)
from hostler.dsl.manipulation import concat, permute_dims, reshape, stack
from hostler.dsl.products import matmul
from hostler.dsl.reductions import argmax, max, mean, sum
from hostler.ir.dtypes import (
    bfloat16,
    complex64,
    complex128,
    float8_e3m4,
    float8_e4m3,
    float8_e4m3fn,
    float8_e4m3fnuz,
    float8_e5m2,
    float8_e5m2fnuz,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)
from hostler.ir.dtypes import bool_ as bool
