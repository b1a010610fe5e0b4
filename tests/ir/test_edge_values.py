"""Ops at NaN, infinities, signed zeros and the ends of each dtype."""

import math

import ml_dtypes
import numpy as np
import pytest

import hostler as hl
from hostler import ops
from hostler.ir import dtypes
from tests.table import run_together
from tests.table.case import widen
from tests.table.elementwise import BINARY, UNARY, make_complex
from tests.table.linalg import rng_words, threefry

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def each(kind):
    listed = [dtype for dtype in dtypes.NAMES if dtype in kind]
    return pytest.mark.parametrize("dtype", listed, ids=dtypes.NAMES.get)


def edges(dtype, more=()):
    """Both signs of the values where ops change behaviour. None is near a subnormal of f32."""
    if dtype in dtypes.INTEGER:
        low, high = dtypes.finite_range(dtype)
        near = [1, 2, 3, 7, 8, 15, 16, 31, 32, 33, 63, 64, 65, 200, 1001, high - 1, high]
        values = {low, 0, *near, *(-value for value in near)}
        return np.array(sorted(value for value in values if low <= value <= high), dtype)
    info = ml_dtypes.finfo(dtype)
    small = max(float(info.tiny), 1e-30)
    values = np.array([0, 0.5, 1, 1.5, 2, 2.5, 3, np.inf, info.max, small, *more])
    return np.concatenate([values, -values, [np.nan]]).astype(dtype)


def pairs(values):
    return [grid.ravel() for grid in np.meshgrid(values, values)]


def assert_same_floats(actual, expected, units, label):
    """Each element within `units` of its own last place, with NaN and the sign of zero kept."""
    info = ml_dtypes.finfo(actual.dtype)
    actual, expected = widen(np.asarray(actual)), widen(expected.astype(actual.dtype))
    # Devices may flush the subnormals of their own arithmetic, which is float32 or float64.
    flushed = float(info.tiny if info.minexp < -100 else info.smallest_subnormal)
    close = np.isclose(actual, expected, units * float(info.eps), flushed, equal_nan=True)
    close &= (actual != 0) | (expected != 0) | (np.signbit(actual) == np.signbit(expected))
    assert close.all(), f"{label} gives {actual[~close]}, not {expected[~close]}"


# NumPy and SciPy lose the sign of a zero in these, which IEEE 754 fixes.
ZERO_SIGNS = {
    "min": lambda x, y: np.where(np.signbit(x), x, y),
    "max": lambda x, y: np.where(np.signbit(x), y, x),
    "erf_inv": lambda x: x,
}


@each(dtypes.FLOAT)
def test_float_ops_at_special_values(dtype):
    singles = edges(dtype, [1e-10, 1e-4, 0.35, 0.4, 0.999, 10, 30, 88, 100, 1e10, 1e20])
    if dtype.itemsize == 1:
        singles = np.arange(256, dtype=np.uint8).view(dtype)
    calls = [(case, [singles]) for case in UNARY if dtype in case.dtypes]
    calls += [(c, pairs(edges(dtype))) for c in BINARY if dtype in c.dtypes and c.name != "complex"]
    results = run_together((case.function, given) for case, given in calls)
    for (case, given), result in zip(calls, results, strict=True):
        (expected,), wide = case.expected(given), list(map(widen, given))
        if result.dtype == dtypes.bool_:
            np.testing.assert_array_equal(result, expected, case.name)
            continue
        if case.name in ZERO_SIGNS:
            expected = np.where(
                np.all(np.equal(wide, 0), 0), ZERO_SIGNS[case.name](*wide), expected
            )
        units = 1 if dtype.itemsize < 4 else 8
        if case.name in ("sinh", "cosh") and dtype.itemsize >= 4:
            # They are exp(|x| - log 2), which is exact only for an x within one place of this.
            units = units + np.minimum(np.nan_to_num(np.abs(wide[0])), 100)
        assert_same_floats(result, expected, units, case.name)


@each(dtypes.COMPLEX)
def test_complex_ops_on_both_sides_of_their_cuts_near_zero_and_at_nan(dtype):
    parts = np.array([0, 1e-10, 0.5, 1, 2, 20, np.nan])
    z = make_complex(*pairs(np.concatenate([parts, -parts[:-1]]))).astype(dtype)
    cases = [case for case in UNARY if dtype in case.dtypes]
    for case, result in zip(cases, run_together((c.function, [z]) for c in cases), strict=True):
        (expected,), result = case.expected([z]), np.asarray(result)
        if case.name == "log1p":
            # NumPy rounds 1 + z.
            expected = np.where(np.abs(z) < 1e-9, z - z * z / 2, expected)
        finite = np.isfinite(expected)
        np.testing.assert_array_equal(np.isfinite(result), finite, case.name)
        error = 32 * np.finfo(dtype).eps
        np.testing.assert_allclose(result[finite], expected[finite], error, err_msg=case.name)


def exact_power(base, exponent):
    if exponent < 0:
        return base ** (exponent % 2) if abs(base) == 1 else 0
    return pow(base, exponent, 2**64)


def toward_zero(x, y):
    return abs(x) // abs(y) * (1 if (x < 0) == (y < 0) else -1)


def wrapped(values, dtype):
    return np.array([value % 2**64 for value in values], np.uint64).astype(dtype)


@each(dtypes.INTEGER)
def test_integer_ops_wrap_around_and_shift_every_bit_out(dtype):
    x, y = pairs(edges(dtype))
    divisor = np.where(y == 0, dtype.type(1), y)
    exact = {"pow": exact_power, "div": toward_zero, "rem": lambda a, b: a - toward_zero(a, b) * b}
    calls = [(case, [x]) for case in UNARY if dtype in case.dtypes]
    calls += [
        (c, [x, divisor if c.name in ("div", "rem") else y]) for c in BINARY if dtype in c.dtypes
    ]
    results = run_together((case.function, given) for case, given in calls)
    for (case, given), result in zip(calls, results, strict=True):
        if case.name in exact:
            expected = wrapped(map(exact[case.name], *(v.tolist() for v in given)), dtype)
        else:
            (expected,) = case.expected(given)
        np.testing.assert_array_equal(result, expected, case.name)


def test_a_constant_integer_exponent_may_be_large_or_negative():
    bases, exponents = [-3, -1, 0, 1, 2, 3], [-3, -2, 0, 5, 63, 64, 65, 1001]
    results = hl.jit(lambda x: [ops.pow(x, k) for k in exponents])(np.array(bases, np.int32))
    for exponent, result in zip(exponents, results, strict=True):
        expected = wrapped([exact_power(base, exponent) for base in bases], np.int32)
        np.testing.assert_array_equal(result, expected)


def test_float64_log1p_and_atanh_keep_every_digit():
    x = np.linspace(-0.6, 0.6, 1001)
    log1p, atanh = hl.jit(lambda x: (ops.log1p(x), ops.atanh(x)))(x)
    assert_same_floats(log1p, np.log1p(x), 4, "log1p")
    assert_same_floats(atanh, np.arctanh(x), 4, "atanh")


def converted(x, dtype):
    if x.dtype not in dtypes.FLOAT or dtype not in dtypes.INTEGER:
        return widen(x).astype(dtype)
    low, high = dtypes.finite_range(dtype)
    return np.array(
        [0 if math.isnan(v) else int(min(max(v, low), high)) for v in widen(x).tolist()], dtype
    )


@pytest.mark.slow
@each(dtypes.REAL)
def test_convert_rounds_saturates_and_takes_nan_to_zero(dtype):
    x = edges(dtype, [0.1, 127.5, 128, 255.5, 256, 65536, 2**31, 2**32, 2.0**63, 2.0**64])
    targets = [target for target in dtypes.NAMES if target in dtypes.ORDERED]
    results = hl.jit(lambda x: [ops.convert(x, target) for target in targets])(x)
    for target, result in zip(targets, results, strict=True):
        assert result.dtype == target
        if target in dtypes.FLOAT:
            assert_same_floats(result, converted(x, target), 0, target.name)
        else:
            np.testing.assert_array_equal(result, converted(x, target), target.name)


@each(dtypes.NUMBER)
def test_bitcast_keeps_the_bytes_across_widths(dtype, rng):
    # No byte makes a NaN, whose payload a device need not keep.
    x = rng.integers(1, 0x70, (3, 16), np.uint8).view(dtype)
    targets = [
        dtypes.BY_NAME[name]
        for name in ["u8", "f8e5m2", "bf16", "i32", "f32", "u64", "f64", "c64", "c128"]
    ]

    def cast(x, target):
        if (ratio := target.itemsize // dtype.itemsize) > 1:
            x = ops.reshape(x, (3, x.shape[1] // ratio, ratio))
        return ops.bitcast(x, target)

    results = hl.jit(lambda x: [cast(x, target) for target in targets])(x)
    for target, result in zip(targets, results, strict=True):
        assert (result.dtype, result.ndim) == (target, 2 + (target.itemsize < dtype.itemsize))
        assert np.asarray(result).tobytes() == x.tobytes(), target


def test_bitcast_of_a_scalar_is_no_conversion():
    assert ops.bitcast(np.float32(1), hl.uint8).tolist() == [0, 0, 128, 63]


def test_literals_keep_every_bit(rng):
    arrays = [
        rng.integers(0, 2 if dtype == dtypes.bool_ else 0x70, (*shape, dtype.itemsize), np.uint8)
        .view(dtype)
        .reshape(shape)
        for dtype in dtypes.NAMES
        for shape in [(), (1,), (3, 5), (2, 0)]
    ]
    arrays += [np.array([-0.0, 0.0, np.nan, -np.inf], dtype) for dtype in ("f2", "f4", "f8")]
    results = hl.jit(lambda: [ops.literal(array) for array in arrays])()
    for array, result in zip(arrays, map(np.asarray, results), strict=True):
        assert (result.dtype, result.shape) == (array.dtype, array.shape)
        assert result.tobytes() == array.tobytes()


def test_each_dtype_has_its_extreme_values():
    listed = [dtype for dtype in dtypes.NAMES if dtype in dtypes.REAL]
    ends = [(end, finite) for finite in (True, False) for end in (ops.lowest, ops.highest)]
    results = hl.jit(lambda: [[end(d, finite=finite) for end, finite in ends] for d in listed])()
    for dtype, result in zip(listed, results, strict=True):
        info = np.iinfo(dtype) if dtype in dtypes.INTEGER else ml_dtypes.finfo(dtype)
        finite = np.array([info.min, info.max], dtype).tolist()
        infinite = dtype in dtypes.FLOAT and np.isinf(np.array(np.inf).astype(dtype))
        assert [x.item() for x in result] == finite + ([-np.inf, np.inf] if infinite else finite)
        assert {x.dtype for x in result} == {dtype}
    assert (ops.lowest(bool).item(), ops.highest(bool).item()) == (False, True)


def test_reductions_scatters_and_products_spread_nan():
    x = np.array([4, np.nan, 9, -np.inf], np.float32)
    zero, at = np.zeros(1, np.float32), [np.zeros(4, np.int32)]

    @hl.jit
    def spread(x):
        return [
            *(ops.reduce(x, start, f) for f, start in [(ops.max, -np.inf), (ops.min, np.inf)]),
            *(ops.scatter(zero, at, x, [0], how) for how in ("add", "mul", "min", "max")),
            ops.dot_general(x, x, (((0,), (0,)), ((), ()))),
        ]

    assert [math.isnan(result.item()) for result in spread(x)] == [True] * 7


@each({dtypes.float32, dtypes.float64})
def test_moving_elements_keeps_nan_and_the_sign_of_zero(dtype):
    x, order = np.array([-0.0, np.nan, 0.0, -np.inf], dtype), np.arange(4, dtype=np.int32)

    @hl.jit
    def moved(x, order):
        return [
            ops.gather(x, [order], [0]),
            ops.scatter(ops.broadcast(ops.literal(1, dtype), [4]), [order], x, [0]),
            ops.slice(ops.pad(x, 1, [(1, 0, 1)]), [1], [8], [2]),
            ops.sort((order, x), lambda a, b: a[0] < b[0])[1],
            hl.scan(lambda carry, row: (carry, row), None, x)[1],
            ops.select(order >= 0, x, 1),
        ]

    for number, result in enumerate(moved(x, order)):
        assert_same_floats(result, x, 0, f"op {number}")


def test_narrow_floats_accumulate_in_float32():
    ones = np.ones(4096, hl.bfloat16)
    summed = ops.scatter(np.zeros(1, hl.bfloat16), [np.zeros(4096, np.int32)], ones, [0], "add")
    product = ops.dot_general(ones, ones, (((0,), (0,)), ((), ())))
    assert [hl.sum(ones).item(), summed.item(), product.item()] == [4096] * 3


def test_a_float32_product_is_true_float32(rng):
    x, y = rng.standard_normal((2, 128, 128), np.float32)
    product = ops.dot_general(x, y, (((1,), (0,)), ((), ())))
    np.testing.assert_allclose(product, widen(x) @ widen(y), atol=1e-4, rtol=0)


def test_cholesky_reads_one_triangle_and_gives_nan_where_it_fails():
    good, bad = np.asarray(ops.cholesky(np.array([[[4, np.nan], [2, 5]], [[1, 2], [2, 1]]])))
    np.testing.assert_allclose(good, [[2, 0], [1, 2]])
    assert np.isnan(bad[1, 1])


def test_indices_past_32_bits_do_not_wrap_around():
    x, far = np.arange(4.0), np.array([2**32 + 1, 2**64 - 1], np.uint64)
    assert ops.gather(x, [far], [0]).tolist() == [3, 3]
    assert ops.scatter(x, [far], 9.0, [0]).tolist() == x.tolist()
    assert ops.dynamic_slice(x, [far[0]], [1]).tolist() == [3]
    assert hl.jit(lambda x: ops.dynamic_slice(x, [2**32 + 1], [1]))(x).tolist() == [3]


def test_the_threefry_oracle_gives_the_published_answer():
    assert threefry(0, 0) == (0x6B200159, 0x99BA4EFE)


def test_rng_gives_known_bits():
    state, bits = ops.rng(np.array([1, 2], np.uint64), (8,))
    assert state.tolist() == [1, 6]
    assert bits.tolist()[:4] == [43444564, 2150618427, 3979645651, 3745730563]


def test_rng_is_threefry_in_32_and_64_bits_past_the_counters_end():
    state = np.array([2**63 + 5, 2**64 - 2], np.uint64)
    following, words = rng_words(state, 6)
    for dtype in (hl.uint32, hl.int32, hl.uint64, hl.int64):
        expected = words.reshape(-1).view(dtype)
        result = ops.rng(state, expected.shape, dtype)
        np.testing.assert_array_equal(result[0], following)
        np.testing.assert_array_equal(result[1], expected)


def _draws(state):
    drawn = []
    for dtype in (hl.uint8, hl.int16, hl.uint32, hl.uint64):
        for shape in [(), (0,), (3, 5), (2, 2048)]:
            state, bits = ops.rng(state, shape, dtype)
            drawn.append(bits)
    return state, drawn


def test_rng_fills_every_bit_of_each_width_evenly():
    for bits in hl.jit(_draws)(np.array([7, 0], np.uint64))[1][3::4]:
        ones = np.unpackbits(np.asarray(bits).reshape(-1, 1).view(np.uint8), 1).mean(0)
        np.testing.assert_allclose(ones, 0.5, atol=0.04)


def test_random_bits_on_the_gpu_equal_the_cpus(gpu):
    state = np.array([123, 456], np.uint64)
    there, here = (hl.tree.leaves(hl.jit(_draws, device=d)(state)) for d in (gpu, "cpu"))
    for a, b in zip(there, here, strict=True):
        assert a.device is gpu
        np.testing.assert_array_equal(a, b)
