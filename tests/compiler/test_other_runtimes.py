"""Our files in IREE, and JAX's modules here."""

import importlib.util
import os
import subprocess
import sys

import numpy as np
import pytest

import hostler as hl

W = np.random.default_rng(0).normal(size=(4, 4)).astype(np.float32)


def recurrent(x):
    last, rows = hl.scan(lambda h, row: (hl.tanh(h @ W + row), h), hl.zeros(4), x)
    return hl.sum(last * last) + hl.sum(hl.erf(rows))


def dense(x):
    y = hl.maximum(x @ W + W[0], 0)
    return y / (1 + hl.sum(y, axis=1, keepdims=True))


@pytest.mark.parametrize(
    "export",
    [
        lambda: hl.export(hl.value_and_grad(recurrent), "f32[3,4]"),
        lambda: hl.export(lambda x: hl.tanh(x @ W + W[0]), "f32[batch,4]"),
        # IREE has no dynamic_reshape.
        lambda: hl.export(dense, "f32[batch,4]").with_sizes(batch=3),
    ],
    ids=["gradient of a scan", "symbolic batch", "batch fixed later"],
)
def test_iree_gives_the_same_results(export, tmp_path, rng):
    pytest.importorskip("iree.compiler")
    from scripts.run_in_iree import in_iree

    export().save(path := tmp_path / "m.mlirbc")
    x = rng.normal(size=(3, 4)).astype(np.float32)
    for theirs, ours in zip(in_iree(path, [x]), hl.tree.leaves(hl.load(path)(x)), strict=True):
        np.testing.assert_allclose(theirs, ours, rtol=1e-4, atol=1e-5)


EXPORT_WITH_JAX = """
import sys, jax, jax.numpy as jnp, numpy as np
def f(x, y):
    _, rows = jax.lax.scan(lambda c, row: (jnp.tanh(c + row), c), y, x)
    softmax = jax.nn.softmax(jnp.concatenate([rows, x]), axis=0)
    return softmax, jax.scipy.special.erf(x).reshape(-1), jax.lax.top_k(y, 2)[1]
x, y = np.linspace(-1, 1, 12, dtype="f4").reshape(4, 3), np.array([0.5, -1, 2], "f4")
symbolic = jax.ShapeDtypeStruct(jax.export.symbolic_shape("2*b, 3"), "float32")
for name, spec in (("fixed", x), ("symbolic", symbolic)):
    exported = jax.export.export(jax.jit(f))(spec, y)
    open(f"{sys.argv[1]}/{name}.mlirbc", "wb").write(exported.mlir_module_serialized)
for name, g in (("sums", lambda x: jnp.cumsum(x, 0)), ("qr", jnp.linalg.qr)):
    exported = jax.export.export(jax.jit(g))(symbolic if name == "sums" else x)
    open(f"{sys.argv[1]}/{name}.mlirbc", "wb").write(exported.mlir_module_serialized)
open(f"{sys.argv[1]}/lowered.mlir", "w").write(jax.jit(f, donate_argnums=0).lower(x, y).as_text())
np.savez(f"{sys.argv[1]}/arrays.npz", x, y, *f(x, y))
"""


def test_modules_from_jax_agree_with_jax(tmp_path):

    if importlib.util.find_spec("jax") is None:
        pytest.skip("no jax")
    command = [sys.executable, "-c", EXPORT_WITH_JAX, tmp_path]
    subprocess.run(command, check=True, env=os.environ | {"JAX_PLATFORMS": "cpu"})
    x, y, *expected = np.load(tmp_path / "arrays.npz").values()
    on_device = hl.asarray(x)
    for name in ("fixed.mlirbc", "lowered.mlir", "symbolic.mlirbc"):
        model = hl.load(tmp_path / name)
        traced = hl.jit(lambda x, y, model=model: model(x + 0, y))
        for results in (model(on_device, y), traced(on_device, y)):
            for actual, wanted in zip(results, expected, strict=True):
                np.testing.assert_allclose(actual, wanted, rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(hl.load(tmp_path / "sums.mlirbc")(x), x.cumsum(0), atol=1e-6)
    assert "lapack_sgeqrf_ffi" in hl.describe(tmp_path / "qr.mlirbc")["custom_calls"]
    with pytest.raises(hl.ShapeError, match=r"cannot take \(f32\[3,3\](?s:.*)2\*b"):
        model(x[:3], y)
