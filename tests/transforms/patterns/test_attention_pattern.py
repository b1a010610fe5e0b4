import math

import numpy as np
import pytest
from ml_dtypes import bfloat16

import hostler as hl
from hostler.ir import ops
from hostler.transforms import patterns


def written_out(x):
    powers = hl.exp(x - hl.stop_gradient(hl.max(x, axis=-1, keepdims=True)))
    return powers / hl.sum(powers, axis=-1)[..., None]


def attend(scores, softmax=hl.nn.softmax):
    """Heads first, by matmul. `scores(product, bias, mask)` is what the softmax is taken of."""
    return lambda q, k, v, bias, mask: softmax(scores(q @ k.mT, bias, mask)) @ v


def by_einsum(q, k, v, bias, mask):
    q, k, v = (hl.permute_dims(x, (0, 2, 1, 3)) for x in (q, k, v))
    scores = hl.einsum("bthd,bshd->bhst", k, q).astype(hl.float32) / hl.sqrt(3.0)
    weights = hl.nn.softmax(scores, where=lower(scores)).astype(v.dtype)
    return hl.einsum("bthd,bhst->bshd", v, weights)


def keys_first(q, k, v, bias, mask):
    return v.mT @ hl.nn.softmax(hl.where(mask.mT, k @ q.mT, -math.inf), axis=-2)


def lower(s, k=0):
    return hl.tril(hl.ones(s.shape[-2:], dtype=hl.bool), k=k)


def later(s):
    return hl.arange(s.shape[-1]) > hl.arange(s.shape[-2])[:, None]


def sliced_triangle(s):
    return hl.tril(hl.ones((1, 1, 64, 64)))[..., : s.shape[-2], : s.shape[-1]] == 0


# Each with the flags that its op must have: (c)ausal, (b)ias, (m)ask.
FORMS = {
    "no mask": (attend(lambda s, b, m: 0.3 * s), ""),
    "einsum": (by_einsum, "c"),
    "keys first": (keys_first, "m"),
    "written out": (attend(lambda s, b, m: hl.where(m, b + s / 2, -hl.inf), written_out), "bm"),
    "softmax": (attend(lambda s, b, m: hl.where(~m, -hl.inf, s * 0.5 + b)), "bm"),
    "finite fill": (attend(lambda s, b, m: hl.where(m & lower(s), s, -1e9), written_out), "cm"),
    "scaled last": (attend(lambda s, b, m: hl.where(later(s), -hl.inf, s) / 3, written_out), "c"),
    "sliced triangle": (attend(lambda s, b, m: hl.where(sliced_triangle(s), -1e30, s)), "c"),
    "off the diagonal": (attend(lambda s, b, m: hl.where(lower(s, -1), s, -hl.inf)), "m"),
    "upper triangle": (attend(lambda s, b, m: hl.where(lower(s), -hl.inf, s)), "m"),
    "one matrix": (lambda q, k, v, b, m: written_out(q[0, 0] @ k[0, 0].T) @ v[0, 0], ""),
    "no heads": (lambda q, k, v, b, m: written_out(q[:, 0] @ k[:, 0].mT + b[0]) @ v[:, 0], "b"),
}


def operands(seed, dtype=np.float32):
    rng = np.random.default_rng(seed)
    batch, heads, queries, keys, width, out = rng.integers([1, 1, 2, 2, 1, 1], 7).tolist()
    shapes = [(queries, width), (keys, width), (keys, out)]
    q, k, v = (rng.normal(size=(batch, heads, *shape)).astype(dtype) for shape in shapes)
    mask = rng.random((batch, 1, queries, keys)) < 0.7
    mask[..., 0] = True
    return q, k, v, rng.normal(size=(heads, queries, keys)).astype(dtype), mask


def flags(found):
    (op,) = {op for op in found if isinstance(op, ops.Attention)}
    return "c" * op.causal + "b" * op.has_bias + "m" * op.has_mask


@pytest.mark.parametrize("name", FORMS)
def test_plain_attention_keeps_its_values_edge_values_and_gradients(name, both_forms):
    form, wanted = FORMS[name]
    usual = operands(list(FORMS).index(name))
    q, k, v, bias, mask = (x.copy() for x in usual)
    mask[0, 0, 0], bias[0, 1, 0], q[-1, -1, -1, 0], k[-1, 0, 0, 0] = False, np.inf, np.nan, np.inf
    if name in ("finite fill", "sliced triangle"):
        k = usual[1]  # A finite fill stands for -inf only while no score is below it.

    def checks(usual, edgy):
        out, pull = hl.vjp(lambda *x: form(*x, usual[4]), *usual[:4])
        return out, pull(hl.sin(hl.arange(out.size) * 1.0).reshape(out.shape)), form(*edgy)

    found, rewritten, plain = both_forms(checks, usual, (q, k, v, bias, mask))
    assert flags(found) == wanted
    assert any(isinstance(op, ops.AttentionBackward) for op in found)
    assert not any(isinstance(op, ops.DotGeneral) for op in found)
    for ours, theirs in zip(rewritten, plain, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


def test_narrow_floats_with_a_wide_softmax_are_attention(both_forms):
    found, (rewritten,), (plain,) = both_forms(by_einsum, *operands(1, bfloat16))
    assert flags(found) == "c" and rewritten.dtype == bfloat16
    np.testing.assert_allclose(rewritten.astype(float), plain.astype(float), atol=4e-2)


def test_a_causal_mask_of_symbolic_size_is_recognized():
    specs = [*["f32[b,2,n,4]"] * 3, "f32[]", "bool[]"]
    graph = patterns.optimize(hl.trace(FORMS["scaled last"][0], *specs))
    assert flags(node.op for node in graph.nodes) == "c"


def also_its_weights(q, k, v, bias, mask):
    weights = hl.nn.softmax(q @ k.mT)
    return weights @ v, weights


def summed_over_queries(x):
    powers = hl.exp(x - hl.max(x, axis=-1, keepdims=True))
    return powers / hl.sum(powers, axis=-1)[..., None, :]


def with_a_constant_sum(x):
    powers = hl.exp(x - hl.max(x, axis=-1, keepdims=True))
    return powers / hl.stop_gradient(hl.sum(powers, axis=-1, keepdims=True))


@pytest.mark.parametrize(
    "form",
    [
        also_its_weights,
        attend(lambda s, b, m: s, with_a_constant_sum),
        attend(lambda s, b, m: s, summed_over_queries),
        attend(lambda s, b, m: s, lambda x: hl.nn.softmax(x, axis=-2)),
        attend(lambda s, b, m: s, lambda x: hl.exp(x) / hl.exp(x).sum(-1, keepdims=True)),
        attend(lambda s, b, m: hl.where(lower(s), s, -10.0)),
        attend(lambda s, b, m: hl.where(m, s + b, -1e9)),
        attend(lambda s, b, m: hl.where(m, s, -hl.inf) * -1),
        attend(lambda s, b, m: (s + b) / 2),
        attend(lambda s, b, m: 2 / s),
        attend(lambda s, b, m: s * b),
        attend(lambda s, b, m: s.astype(hl.bfloat16).astype(hl.float32)),
    ],
)
def test_what_only_resembles_attention_is_left(form):
    graph = hl.trace(form, *["f32[4,4,4,4]"] * 4, "bool[4,4]")
    assert ops.Attention not in patterns.optimize(graph).op_classes
