"""Ops that work on each element alone."""

import numpy as np
from scipy import special

from hostler import ops
from hostler.ir import dtypes
from hostler.ir.dtypes import ALL, BITS, COMPLEX, FLOAT, INEXACT, INTEGER, NUMBER, ORDERED, REAL
from tests.table.case import WIDE, Arg, Case

ANY, POSITIVE, UNIT = Arg(), Arg(low=0.5, high=3), Arg(low=-0.9, high=0.9)
SMALL = Arg(low=-1.2, high=1.2)


def divide(x, y):
    return x / y if x.dtype in INEXACT else (x - np.fmod(x, y)) // y


def _bits(x, signed):
    return x.astype(dtypes.integer_of_width(x.dtype, signed))


def _in_width(count):
    return (count >= 0) & (count < 8 * count.itemsize)


def shift_left(x, count):
    return np.where(_in_width(count), x << count, 0)


def shift_right_logical(x, count):
    return np.where(_in_width(count), _bits(x, False) >> _bits(count, False), 0).astype(x.dtype)


def shift_right_arithmetic(x, count):
    count = np.where(_in_width(count), count, 8 * x.itemsize - 1).astype(x.dtype)
    return (_bits(x, True) >> _bits(count, True)).astype(x.dtype)


def sign(x):
    return np.where(x == 0, x, np.sign(x))


def make_complex(x, y):
    return np.stack([x, y], -1).view(np.complex128)[..., 0]


def _op(name, oracle, takes, *args, **options):
    return Case(name, getattr(ops, name), oracle, args, takes, **options)


UNARY = [
    _op("abs", np.abs, NUMBER, ANY),
    _op("neg", np.negative, NUMBER, ANY),
    _op("sign", sign, NUMBER, ANY),
    _op("not_", np.invert, BITS, ANY, differentiable=False),
    _op("ceil", np.ceil, FLOAT, ANY),
    _op("floor", np.floor, FLOAT, ANY),
    _op("round", np.rint, FLOAT, ANY),
    _op("real", np.real, COMPLEX, ANY),
    _op("imag", np.imag, COMPLEX, ANY),
    _op("is_finite", np.isfinite, FLOAT, ANY, differentiable=False),
    _op("exp", np.exp, INEXACT, Arg(low=-2, high=2)),
    _op("expm1", np.expm1, INEXACT, Arg(low=-2, high=2)),
    _op("log", np.log, INEXACT, POSITIVE),
    _op("log1p", np.log1p, INEXACT, POSITIVE),
    _op("logistic", lambda x: 1 / (1 + np.exp(-x)), INEXACT, Arg(low=-2, high=2)),
    _op("sqrt", np.sqrt, INEXACT, POSITIVE),
    _op("rsqrt", lambda x: 1 / np.sqrt(x), INEXACT, POSITIVE),
    _op("square", np.square, NUMBER, ANY),
    _op("sin", np.sin, INEXACT, ANY),
    _op("cos", np.cos, INEXACT, ANY),
    _op("tan", np.tan, INEXACT, SMALL),
    _op("sinh", np.sinh, INEXACT, ANY),
    _op("cosh", np.cosh, INEXACT, ANY),
    _op("tanh", np.tanh, INEXACT, SMALL),
    _op("asin", np.arcsin, INEXACT, UNIT),
    _op("acos", np.arccos, INEXACT, UNIT),
    _op("atan", np.arctan, INEXACT, UNIT),
    _op("asinh", np.arcsinh, INEXACT, UNIT),
    _op("acosh", np.arccosh, INEXACT, Arg(low=1.2, high=4)),
    _op("atanh", np.arctanh, INEXACT, UNIT),
    _op("erf", special.erf, FLOAT, ANY),
    _op("erfc", special.erfc, FLOAT, ANY),
    # In float64 the polynomial of CHLO is off by up to 11 epsilons on this range.
    _op("erf_inv", special.erfinv, FLOAT, UNIT, tolerance=12),
]

COUNT = Arg(low=0, high=7)
BINARY = [
    _op("add", np.add, NUMBER, ANY, ANY),
    _op("sub", np.subtract, NUMBER, ANY, ANY),
    _op("mul", np.multiply, NUMBER, ANY, ANY),
    _op("div", divide, NUMBER, Arg(low=-7, high=7), POSITIVE),
    _op("rem", np.fmod, REAL, Arg(low=-7, high=7), POSITIVE),
    _op("pow", np.power, NUMBER, Arg(low=0.5, high=2), Arg(low=0, high=3), tolerance=16),
    _op("atan2", np.arctan2, FLOAT, ANY, ANY),
    _op("min", np.minimum, ORDERED, ANY, ANY),
    _op("max", np.maximum, ORDERED, ANY, ANY),
    _op("complex", make_complex, WIDE, ANY, ANY),
    *(
        _op(name, oracle, takes, ANY, ANY, differentiable=False)
        for name, oracle, takes in [
            ("and_", np.bitwise_and, BITS),
            ("or_", np.bitwise_or, BITS),
            ("xor", np.bitwise_xor, BITS),
            ("eq", np.equal, ALL),
            ("ne", np.not_equal, ALL),
            ("lt", np.less, ORDERED),
            ("le", np.less_equal, ORDERED),
            ("gt", np.greater, ORDERED),
            ("ge", np.greater_equal, ORDERED),
        ]
    ),
    *(
        _op(oracle.__name__, oracle, INTEGER, Arg(low=-99, high=99), COUNT, differentiable=False)
        for oracle in (shift_left, shift_right_logical, shift_right_arithmetic)
    ),
]

CASES = [
    *UNARY,
    *BINARY,
    _op("select", np.where, ALL, Arg(dtype=bool), ANY, ANY),
    Case("mul_broadcast", ops.mul, np.multiply, [Arg("n,1"), Arg("3")]),
    Case("pow_of_negative", lambda x: ops.pow(x, 3), lambda x: x**3),
    Case(
        "convert_to_complex",
        lambda x: ops.convert(x, dtypes.complex128),
        lambda x: x.astype(complex),
        dtypes=ALL,
    ),
    Case("convert_to_f64", lambda x: ops.convert(x, dtypes.float64), np.real, dtypes=ALL),
    Case(
        "convert_to_i32",
        lambda x: ops.convert(x, dtypes.int32),
        lambda x: np.trunc(np.real(x)),
        dtypes=NUMBER,
        differentiable=False,
    ),
    Case(
        "convert_to_bool",
        lambda x: ops.convert(x, bool),
        lambda x: x != 0,
        dtypes=ALL,
        differentiable=False,
    ),
]
