import itertools

import numpy as np
import pytest

import hostler as hl
from hostler.ir import dtypes
from hostler.ir.promotion import join, settle

STANDARD_FLOATS = {hl.float32, hl.float64, hl.complex64, hl.complex128}


def has_no_common_dtype(a, b):
    return hl.uint64 in (a, b) and not dtypes.SIGNED.isdisjoint({a, b})


def test_it_agrees_with_numpy_where_the_array_api_speaks():
    for kind in (dtypes.INTEGER, STANDARD_FLOATS):
        for a, b in itertools.product(kind, repeat=2):
            if not has_no_common_dtype(a, b):
                assert join(a, b) == np.result_type(a, b), (a, b)


def test_the_order_of_two_operands_does_not_matter():
    for a, b in itertools.combinations([*dtypes.NAMES, bool, int, float, complex], 2):
        if isinstance(b, type) or not has_no_common_dtype(a, b):
            assert settle(join(a, b)) == settle(join(b, a)), (a, b)


@pytest.mark.parametrize(
    ("a", "b", "result"),
    [
        (hl.int64, hl.float16, hl.float16),
        (hl.bfloat16, hl.float16, hl.float32),
        (hl.bool, hl.uint8, hl.uint8),
        (hl.bfloat16, float, hl.bfloat16),
        (hl.uint8, int, hl.uint8),
        (hl.int64, float, hl.float32),
        (hl.float64, complex, hl.complex128),
        (bool, int, hl.int32),
    ],
)
def test_kinds_and_python_scalars(a, b, result):
    assert settle(join(a, b)) == result


def test_u64_with_a_signed_integer_is_refused():
    with pytest.raises(hl.DTypeError, match="u64 and i8"):
        join(hl.uint64, hl.int8)


@pytest.mark.parametrize(("name", "dtype"), [("i8", hl.int8), ("u8", hl.uint8)])
def test_a_name_that_numpy_reads_as_8_bytes_is_a_dtype_only_in_a_spec(name, dtype):
    with pytest.raises(hl.DTypeError, match="ambiguous"):
        hl.zeros(2, dtype=name)
    assert hl.trace(lambda x: x, f"{name}[3]").input_types[0].dtype == dtype


def test_arithmetic_on_a_loop_index_is_as_wide_as_pythons():
    def step(i, _):
        return hl.stack([zero + i * i * 1.0, zero + i * 0.1])

    zero = np.float64(0)
    assert hl.fori_loop(99_999, 100_000, step, np.zeros(2)).tolist() == [99_999**2, 99_999 * 0.1]


@pytest.mark.parametrize(
    "f",
    [
        lambda a, b: a * b + 1,
        lambda a, b: hl.ones((), dtype=hl.int32) * (a * b),
        lambda a, b: hl.jit(lambda c: c * c)(a + 1),
        lambda a, b: -(2**b),
        lambda a, b: a << b,
    ],
)
def test_arithmetic_on_python_ints_that_outgrows_its_dtype_is_an_error(f):
    compiled = hl.jit(f)
    assert compiled(3, 5) == f(3, 5)
    with pytest.raises(hl.IntegerRangeError):
        compiled(2**20, 2**20)


def test_python_ints_may_outgrow_int32_on_their_way_to_a_result():
    assert hl.jit(lambda b: (b * b * 1.0, b * b % 7))(2**20) == (2**40, 2**40 % 7)


def test_a_symbolic_size_meets_floats_as_a_python_int_does():
    def f(x):
        n = x.shape[0]
        return [x * scale for scale in (1 / n, n / 2, n * 0.1, 1.5 - n, n**-0.5, n**-1, 0.9**n)]

    x = np.ones(3)
    np.testing.assert_allclose(hl.jit(hl.trace(f, "f64[n]"))(x), f(x), rtol=1e-14)
