"""Zeros, infinities, NaN, subnormal numbers and ties, in values and in gradients."""

import itertools
from math import inf, nan

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hostler as hl

EDGES = [0.0, -0.0, 0.5, -0.5, 1.0, -1.0, 3.0, -3.0, inf, -inf, nan]
PAIRS = np.array(list(itertools.product(EDGES, EDGES))).T

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def apply_each(names, *arrays):
    results = hl.jit(lambda *xs: [getattr(hl, name)(*xs) for name in names])(*arrays)
    return zip(names, map(np.asarray, results), strict=True)


def assert_same_bits(actual, expected, label=""):
    assert_array_equal(actual, expected, label)
    numbers = ~np.isnan(expected)
    assert_array_equal(np.signbit(actual)[numbers], np.signbit(expected)[numbers], label)


def gradient(function, x):
    return np.asarray(hl.grad(lambda v: function(v).sum())(np.array(x, np.float64)))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_real_functions_of_two_edges_are_numpys_down_to_the_sign(dtype):
    x, y = PAIRS.astype(dtype)
    for name, result in apply_each(["remainder", "copysign"], x, y):
        assert_same_bits(result, getattr(np, name)(x, y), name)
    # From one zero to the other, NumPy's float16 alone stays where it is.
    assert_same_bits(np.asarray(hl.nextafter(x, y)), np.where(x == y, y, np.nextafter(x, y)))
    for name, result in apply_each(["hypot", "logaddexp"], x, y):
        assert_allclose(result, getattr(np, name)(x, y), 4 * np.finfo(dtype).eps, err_msg=name)
    # At an infinity the standard prefers this to Python's result, which NumPy gives.
    expected = np.where(np.isinf(x) | np.isinf(y), np.floor(x / y), x // y)
    assert_same_bits(np.asarray(hl.floor_divide(x, y)), expected)


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_complex_functions_follow_c99_on_cuts_and_at_infinity(dtype):
    z = np.array([complex(a, b) for a, b in [*PAIRS.T, (3e38, nan), (nan, 3e38)]], dtype)
    names = "abs sqrt exp log log1p sinh cosh tanh asinh acosh atanh sin cos tan asin acos atan"
    for name, result in apply_each(names.split(), z):
        expected = getattr(np, name)(z)
        for part in (np.real, np.imag):
            # Beside a NaN, the sign of an infinity is unspecified.
            actual, wanted = (
                np.where(np.isnan(expected), abs(part(v)), part(v)) for v in (result, expected)
            )
            assert_allclose(actual, wanted, *[20 * np.finfo(dtype).eps] * 2, err_msg=name)


def test_the_sign_of_a_zero_or_nan():
    assert_same_bits(np.asarray(hl.sign([-0.0, nan, -2])), np.array([0, nan, -1]))
    signs = np.asarray(hl.sign(np.array([complex(-0.0, -0.0), complex(0, nan)])))
    assert_same_bits(signs.view(float), np.array([0, 0, nan, nan]))


def test_division_rounds_down_and_the_remainder_has_the_divisors_sign():
    x, y = hl.asarray([-7, 7, 5, -(2**31)]), hl.asarray([2, -2, 0, -1])
    assert (x // y).tolist() == [-4, -4, 0, -(2**31)]
    assert (x % y).tolist() == [1, -1, 0, 0]
    assert float(hl.asarray(1.0, hl.float64) // 0.1) == 1 // 0.1 == 9


def test_logarithms_of_whole_powers_are_exact():
    exponents = np.arange(-120, 120)
    assert_array_equal(hl.log2(np.float32(2) ** exponents.astype(np.float32)), exponents)
    assert_array_equal(hl.log10(10.0 ** np.arange(16)), np.arange(16))


def test_hypot_neither_overflows_nor_underflows():
    sides = np.array([[3e37, 3e-30], [4e37, 4e-30]], np.float32)
    assert_allclose(hl.hypot(*sides), [5e37, 5e-30], 1e-6)


@pytest.mark.parametrize("dtype", [hl.bfloat16, hl.float16, hl.float32, hl.float64])
def test_a_sort_puts_nan_last_and_keeps_the_order_of_the_zeros(dtype):
    x = np.array([-nan, 2, -inf, 0, -0.0]).astype(dtype)
    assert hl.argsort(x).tolist() == [2, 3, 4, 1, 0]
    assert hl.argsort(x, descending=True).tolist() == [0, 1, 3, 4, 2]
    assert_same_bits(np.asarray(hl.sort(x), float), np.array([-inf, 0, -0.0, 2, nan]))
    assert hl.top_k(x, 4)[1].tolist() == [0, 1, 3, 4]


def test_subnormal_numbers_are_not_taken_for_zero_in_an_order():
    x = np.array([1e-45, 0], np.float32)
    assert hl.argsort(x).tolist() == [1, 0]
    assert hl.searchsorted(x[::-1], x).tolist() == [1, 0]
    assert hl.unique_values(x).shape == (2,)
    assert hl.nonzero(x)[0].tolist() == [0]


def test_a_reduction_finds_the_first_nan():
    x = hl.asarray([4, nan, 9, nan])
    assert (int(x.argmax()), int(x.argmin())) == (1, 1)
    assert np.isnan([x.max(), x.min(), hl.median(x), hl.nanmax(x[1::2])]).all()
    assert_array_equal(hl.cummax(x), [4, nan, nan, nan])


def test_quantiles_beside_an_infinity_are_not_nan():
    assert hl.quantile([1, 2, inf], [0, 0.5, 0.75, 1]).tolist() == [1, 2, inf, inf]


def test_narrow_floats_accumulate_in_float32():
    ones = hl.ones(1024, hl.bfloat16)
    assert (float(ones.sum()), float(ones.cumsum()[-1]), float(ones.mean())) == (1024, 1024, 1)
    assert float(hl.full(8, 6e4, hl.float16).mean()) == 6e4


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (lambda x: x ** hl.arange(4), 0, 1),
        (lambda x: x**0 + x**1 + x**2 + x**3, 0, 1),
        (hl.prod, [5, 0, 2], [0, 10, 0]),
        (hl.cumprod, [5, 0, 2], [1, 15, 0]),
        (hl.max, [1, 5, 5], [0, 0.5, 0.5]),
        (hl.cummax, [1, 5, 5, 2], [1, 1, 2, 0]),
        (lambda x: hl.maximum(x[0], x[1]), [5, 5], [0.5, 0.5]),
        (lambda x: hl.clip(x, 0, 1), [-1, 0, 1, 2], [0, 1, 1, 0]),
        (lambda x: hl.hypot(x[0], x[1]), [0, 0], [0, 0]),
        (lambda x: hl.logaddexp(x[0], x[1]), [-inf, -inf], [0, 0]),
        (lambda x: hl.logaddexp(x[0], x[1]), [-inf, 3], [0, 1]),
        (lambda x: x % -2.0, [4, -4], [1, 1]),
        (hl.log2, [4], [1 / (4 * np.log(2))]),
        (hl.std, [2, 2], [0, 0]),
        (hl.sinc, [0], [0]),
        (hl.nanmean, [1, nan, 3], [0.5, 0, 0.5]),
        (lambda x: x[[1, 1, 0]] * np.array([2, 3, 4]), [7, 8], [4, 5]),
        (lambda x: x.at[5].get(mode="clip"), [1, 2], [0, 1]),
        (lambda x: x.at[[5, 0]].get(fill_value=0), [1, 2], [1, 0]),
        (lambda x: hl.zeros(0, hl.float64).at[[0]].add(x, mode="drop"), [3], [0]),
    ],
)
def test_gradients_at_edges(function, x, expected):
    assert_allclose(gradient(function, x), expected, 1e-14)


def test_second_derivatives_hold_where_a_formula_changes_branch():
    zero = np.float64(0)
    functions = [lambda x: hl.hypot(x, 2.0), lambda x: hl.logaddexp(x, 0.0), hl.sinc]
    curvatures = [float(hl.grad(hl.grad(f))(zero)) for f in functions]
    assert_allclose(curvatures, [0.5, 0.25, -(np.pi**2) / 3])
