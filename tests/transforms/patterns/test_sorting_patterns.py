import numpy as np
import pytest
from ml_dtypes import bfloat16, finfo

import hostler as hl
from hostler.ir import dtypes, ops
from hostler.transforms import patterns


def with_ties_and_edges(rng, shape, dtype, nan=True):
    tiny, huge = float(finfo(dtype).smallest_subnormal), float(finfo(dtype).max)
    edges = [np.inf, -np.inf, huge, -huge, 0.0, -0.0, *([np.nan, tiny, -tiny] if nan else [])]
    x = rng.choice([*edges, *rng.normal(size=8)], shape)
    if nan:
        # Rows that leave no choice but edge values.
        x[0], x[1] = rng.choice([np.nan] * 20 + [np.inf], shape[1]), rng.choice(edges[4:], shape[1])
    return x.astype(dtype)


def assert_same_bits(ours, theirs):
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(a.astype(float), b.astype(float))
        np.testing.assert_array_equal(np.signbit(a.astype(float)), np.signbit(b.astype(float)))


@pytest.mark.parametrize("dtype", [np.float32, bfloat16, np.float16])
def test_a_sliced_sort_is_top_k_with_the_same_ties_and_edge_values(dtype, rng, both_forms):
    def ends(x):
        cuts = [np.s_[:, :4], np.s_[1:, -5:-1:2]]
        return [
            *(hl.argsort(x, descending=down)[cut] for down in (False, True) for cut in cuts),
            hl.sort(x)[:, ::-1][:, :3],
            hl.argsort(x.T, axis=0)[::-1][-2:],
            hl.sort(x[1])[0],
        ]

    x = with_ties_and_edges(rng, (rng.integers(3, 6), rng.integers(40, 90)), dtype)
    found, rewritten, plain = both_forms(ends, x)
    assert not any(isinstance(op, ops.Sort) for op in found)
    assert_same_bits(rewritten, plain)


def test_the_gradient_of_a_sliced_sort_needs_no_sort(rng, both_forms):
    slope = hl.grad(lambda x: hl.sum(hl.sort(x)[-3:] * hl.arange(1, 4)))
    found, rewritten, plain = both_forms(slope, rng.integers(9, size=40).astype(np.float32))
    assert not any(isinstance(op, ops.Sort) for op in found)
    assert_same_bits(rewritten, plain)


@pytest.mark.parametrize(
    "function",
    [lambda x: hl.sort(x)[:30], lambda x: hl.sort(x)[30:32], lambda x: (y := hl.sort(x), y[:2])],
)
def test_a_sort_of_which_much_is_read_stays(function):
    assert ops.TopK not in patterns.optimize(hl.trace(function, "f32[64]")).op_classes


@pytest.mark.parametrize("dtype", [np.float32, np.float64, bfloat16])
def test_a_plain_float_comparator_becomes_integer_keys(dtype, rng, both_forms):
    def sorts(x, tags):
        orders = [lambda a, b: a[1] < b[1], lambda a, b: a[1] > b[1], lambda a, b: b[1] < a[1]]
        return [hl.ops.sort((tags, x), order, axis=n % 2) for n, order in enumerate(orders)]

    x = with_ties_and_edges(rng, rng.integers(2, 40, 2), dtype, nan=False)
    found, rewritten, plain = both_forms(sorts, x, np.arange(x.size).reshape(x.shape))
    keys = [op.comparator.input_types[0] for op in found if isinstance(op, ops.Sort)]
    assert [op.count for op in found if isinstance(op, ops.Sort)] == [3, 3, 3]
    assert all(key.dtype in dtypes.SIGNED for key in keys)
    assert_same_bits(rewritten, plain)
