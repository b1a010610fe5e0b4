"""Inputs that other array libraries get wrong. A gradient is that of the summed output."""

import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

import hostler as hl
from hostler import nn


def with_gradients(function, *inputs):
    def both(*xs):
        result, pull_back = hl.vjp(function, *xs)
        return result, *pull_back(hl.ones_like(result))

    return [np.asarray(y) for y in hl.jit(both)(*(np.asarray(x, np.float32) for x in inputs))]


@pytest.mark.parametrize("hidden", [200, inf, nan])
def test_a_masked_entry_of_softmax_reaches_no_gradient(hidden):
    first, gradient = with_gradients(
        lambda x: nn.softmax(x, where=[True, True, False])[0], [0, 0, hidden]
    )
    assert first == 0.5
    assert_array_equal(gradient, [0.25, -0.25, 0])


def test_logsumexp_of_all_minus_infinity_has_gradient_zero():
    result, gradient = with_gradients(nn.logsumexp, [-inf, -inf])
    assert result == -inf
    assert_array_equal(gradient, [0, 0])


@pytest.mark.parametrize("dtype", [hl.float16, hl.bfloat16, hl.float32, hl.float64])
def test_infinite_entries_share_the_probability(dtype):
    x = np.array([[inf, 3, inf], [-inf, -inf, -inf], [0, nan, 0], [6e4, -inf, 6e4]]).astype(dtype)
    found = hl.jit(lambda x: (nn.softmax(x), hl.exp(nn.log_softmax(x)), nn.logsumexp(x, 1)))(x)
    assert {y.dtype for y in found} == {x.dtype}
    shares, from_logs, total = (np.asarray(y).astype(np.float64) for y in found)
    assert_array_equal(shares, [[0.5, 0, 0.5], [0, 0, 0], [nan] * 3, [0.5, 0, 0.5]])
    assert_allclose(from_logs, shares, atol=4e-3)
    assert_allclose(total, [inf, -inf, nan, 6e4], rtol=4e-3)


def test_cross_entropy_of_huge_and_masked_logits_and_of_a_label_out_of_range():
    logits = [[1e30, 1e30, 0], [0, -inf, 0], [inf, 0, 0]]
    loss, gradient = with_gradients(
        lambda x: nn.cross_entropy(x, [0, 0, 0], reduction="none"), logits
    )
    assert_allclose(loss, [np.log(2), np.log(2), 0], rtol=1e-6)
    assert_array_equal(gradient, [[-0.5, 0.5, 0], [-0.5, 0, 0.5], [0, 0, 0]])
    assert np.isnan(nn.cross_entropy(np.zeros((2, 3)), [3, -1], reduction="none")).all()


def test_a_query_that_sees_no_key_gives_zero_and_finite_gradients():
    mask, ones = np.array([[True, False], [False, False]]), np.ones((1, 2, 1, 1))
    out, dq, dk, dv = with_gradients(
        lambda *xs: nn.attention(*xs, mask), ones, ones, [[[[2]], [[6]]]]
    )
    assert_array_equal(out.ravel(), [2, 0])
    assert_array_equal([dq.ravel(), dk.ravel(), dv.ravel()], [[0, 0], [0, 0], [1, 0]])


def test_a_huge_negative_bias_on_a_whole_row_keeps_its_gradient_in_blocks():
    zeros, bias = np.zeros((1, 1100, 1, 1)), np.float32(-1e30)
    *_, dv = with_gradients(lambda *xs: nn.attention(*xs, bias=bias), zeros, zeros, zeros)
    assert_allclose(dv, 1, rtol=1e-4)


def test_a_traced_scale_of_attention_has_a_gradient():
    k, v = np.float32([0, 1]).reshape(1, 2, 1, 1), np.float32([0, 4]).reshape(1, 2, 1, 1)
    out, gradient = with_gradients(lambda s: nn.attention(k[:, 1:], k, v, scale=s), 0)
    assert (out.item(), gradient) == (2, 1)


def test_attention_to_no_keys_gives_zeros():
    none = np.ones((1, 0, 1, 2))
    out, dq, *_ = with_gradients(nn.attention, np.ones((1, 3, 1, 2)), none, none)
    assert_array_equal([out, dq], np.zeros((2, 1, 3, 1, 2)))


@pytest.mark.parametrize("stride", [3, 1])
@pytest.mark.parametrize(("x", "expected"), [([1, 5, 5], 1), ([-inf] * 3, 0), ([1, nan, 5], 1)])
def test_max_pool_gives_the_gradient_to_the_first_maximum(x, expected, stride):
    result, gradient = with_gradients(lambda x: nn.max_pool(x, 3, stride), [[x]])
    assert_array_equal(result, x[expected])
    assert_array_equal(gradient[0, 0], np.eye(3)[expected])


def test_a_stride_that_leaves_a_tail():
    _, dx, dw = with_gradients(lambda x, w: nn.conv(x, w, 2), [[range(6)]], [[[1, 2, 3]]])
    assert_array_equal(dx[0, 0], [1, 2, 4, 2, 3, 0])
    assert_array_equal(dw[0, 0], [2, 4, 6])


@pytest.mark.parametrize(("length", "expected"), [(3, [0.5, 0.5, 1]), (1, [1])])
def test_a_partial_window_averages_what_it_holds(length, expected):
    _, gradient = with_gradients(lambda x: nn.avg_pool(x, 2, 2, ceil_mode=True), [[range(length)]])
    assert_array_equal(gradient[0, 0], expected)


def test_bfloat16_accumulates_in_float32():
    def sums(ones):
        keys = ones.reshape(1, -1, 1, 1)
        means = nn.avg_pool(ones, 1024, 1), nn.attention(keys[:, :1], keys, keys), nn.rms_norm(ones)
        return [nn.linear(ones, ones[0].T), nn.conv(ones, ones), *(1024 * x for x in means)]

    for total in hl.jit(sums)(np.ones((1, 1, 1024), hl.bfloat16)):
        assert total.dtype == hl.bfloat16 and (np.asarray(total) == 1024).all()


def test_dropout_keeps_the_mean_and_its_gradient_has_the_same_mask():
    key, ones = hl.random.key(0), np.ones((200, 100))
    result, gradient = with_gradients(lambda x: nn.dropout(key, x, 0.75), ones)
    assert set(result.ravel()) == {0, 4} and abs(result.mean() - 1) < 0.05
    assert_array_equal(gradient, result)
    rows = np.asarray(nn.dropout(key, ones, shared_axes=1))
    assert (rows == rows[:, :1]).all() and set(rows[:, 0]) == {0, 2}
    assert_array_equal(nn.dropout(key, ones, training=False), ones)
    assert_array_equal(nn.dropout(key, ones, 1), 0)
