import itertools

import numpy as np
import pytest

import hostler as hl
from hostler.dsl.promotion import join, settle
from hostler.ir import dtypes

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
