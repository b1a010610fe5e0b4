"""A row of the table: a function, its oracle, and how to make inputs for both."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

import hostler as hl
from hostler.ir import dtypes
from hostler.ir.specs import parse_sizes
from hostler.ir.types import TensorType

# The dtypes of the ops that the order and the width of every step matter to.
WIDE = (dtypes.float32, dtypes.float64)
WIDE_INEXACT = (*WIDE, dtypes.complex64, dtypes.complex128)


@dataclass(frozen=True)
class Arg:
    """One argument. `shape` may use the size `n`. `dtype` None takes the dtype of the test.

    Elements, and both parts of complex ones, are uniform from `low` to `high`, both included.
    `make` then turns the float64, complex128, int64 or bool array into the argument.
    """

    shape: str = "n,3"
    low: float = -3
    high: float = 3
    dtype: Any = None
    make: Callable | None = None

    def type(self, dtype):
        own = dtypes.as_dtype(dtype if self.dtype is None else self.dtype)
        return TensorType(parse_sizes(f"[{self.shape}]"), own)

    def draw(self, rng, dtype, n):
        type = self.type(dtype).substitute({"n": n})
        if type.dtype == dtypes.bool_:
            array = rng.random(type.shape) < 0.5
        elif type.dtype in dtypes.INTEGER:
            low = max(math.ceil(self.low), np.iinfo(type.dtype).min)
            array = rng.integers(low, math.floor(self.high), type.shape, endpoint=True)
        else:
            array = rng.uniform(self.low, self.high, type.shape)
            if type.dtype in dtypes.COMPLEX:
                array = array + 1j * rng.uniform(self.low, self.high, type.shape)
        array = np.asarray(array)
        return np.asarray(self.make(array) if self.make else array).astype(type.dtype)


@dataclass(frozen=True)
class Case:
    """`function` takes and returns arrays, or returns a tuple of them. `oracle` does so in NumPy.

    `differentiable`: its inexact results have a derivative (perhaps zero) at `inputs`.
    `symbolic`: it traces with `n` symbolic. `smallest`: the least `n` that it is valid for.
    `tolerance`: the error allowed, in units of the dtype's epsilon times the largest result.
    """

    name: str
    function: Callable
    oracle: Callable
    args: Sequence[Arg] = (Arg(),)
    dtypes: Sequence[Any] = WIDE
    differentiable: bool = True
    symbolic: bool = True
    tolerance: float = 8
    smallest: int = 0

    def __post_init__(self):
        given = set(map(dtypes.as_dtype, self.dtypes))
        object.__setattr__(self, "dtypes", tuple(d for d in dtypes.NAMES if d in given))

    def __repr__(self):
        return self.name

    @property
    def dtype(self):
        """The dtype for a test that tries only one: float64 or int32 where the case takes it."""
        preferred = (dtypes.float64, dtypes.complex128, dtypes.float32, dtypes.int32)
        return next((d for d in preferred if d in self.dtypes), self.dtypes[0])

    def inputs(self, rng, dtype, n=4):
        """NumPy arguments inside the domain. In float64 they are away from kinks and ties."""
        return [arg.draw(rng, dtype, n) for arg in self.args]

    def specs(self, dtype):
        """A spec for each argument, with `n` symbolic."""
        return [str(arg.type(dtype)) for arg in self.args]

    def expected(self, inputs):
        """The oracle's results as a list. It gets floats as float64 and complex as complex128."""
        with np.errstate(all="ignore"):
            return [np.asarray(x) for x in leaves(self.oracle(*map(widen, inputs)))]

    def check(self, results, inputs):
        """Asserts that these are the results of `function` on `inputs`."""
        given = ", ".join(str(TensorType(x.shape, x.dtype)) for x in inputs)
        for actual, expected in zip(leaves(results), self.expected(inputs), strict=True):
            assert_close(actual, expected, self.tolerance, f"{self.name}({given})")


def leaves(results):
    return list(results) if isinstance(results, tuple | list) else [results]


def widen(x):
    if x.dtype in dtypes.INEXACT:
        return x.astype(np.complex128 if x.dtype in dtypes.COMPLEX else np.float64)
    return x


def assert_close(actual, expected, tolerance=8, label=""):
    """Exact for integers. Else within `tolerance` epsilons of the largest expected value, or of 1.

    A float narrower than 32 bits gets an eighth of that, as it is computed wider and rounded.
    """
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape, f"{label}: {actual.shape} is not {expected.shape}"
    with np.errstate(all="ignore"):
        rounded = expected.astype(actual.dtype)
    if actual.dtype not in dtypes.INEXACT:
        np.testing.assert_array_equal(actual, rounded, label)
        return
    actual_wide, rounded = widen(actual), widen(rounded)
    scale = np.abs(rounded[np.isfinite(rounded)]).max(initial=1)
    units = tolerance / 8 if actual.dtype.itemsize < 4 else tolerance
    allowed = units * float(ml_dtypes.finfo(actual.dtype).eps) * scale
    np.testing.assert_allclose(actual_wide, rounded, 0, allowed, err_msg=label)


def run_together(calls):
    """The results of each (function, inputs), from one compiled program, since compiles cost."""
    functions, inputs = zip(*calls, strict=True)
    return hl.jit(lambda xs: [f(*x) for f, x in zip(functions, xs, strict=True)])(inputs)
