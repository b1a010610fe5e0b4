"""Wrote the files of this folder, with the first release on the path. They must never change."""

import pickle
from pathlib import Path

import numpy as np

import hostler as hl

weight = np.arange(12, dtype=np.float32).reshape(3, 4) / 8 - 0.5


def layer(batch, shift):
    hl.check((batch["counts"] > 0).all(), "no count may be 0: {}", batch["counts"])
    hidden = hl.nn.relu(batch["x"] @ weight)
    return {"top": hl.top_k(hidden, 2)[0], "counts": batch["counts"] + shift, "tail": hidden[1:]}


def solve(a, b):
    return hl.linalg.solve(a, b), hl.linalg.eigvalsh(a), hl.linalg.cholesky(a)


def attend(q):
    return hl.nn.attention(q, q, q, causal=True)


def ranked(x):
    doubled = hl.scan(lambda total, row: (total + row, total + row), hl.zeros(4), x @ weight)[1]
    return hl.top_k(hl.nn.linear(x, weight, activation="relu"), 2)[0], doubled


entries = {
    "layer": (layer, {"x": "f32[n,3]", "counts": np.zeros(2, np.uint8)}, 1),
    "solve": (solve, "f64[3,3]", "f64[3,k]"),
    "attend": (attend, "f32[1,s,2,4]"),
}
hl.export(entries, bounds={"n": (1, 64)}).save("entries.hostler")
for suffix in ("mlir", "mlirbc"):
    hl.export(ranked, "f32[n,3]").save(f"ranked.{suffix}")
Path("ranked.hir").write_text(str(hl.trace(ranked, "f32[n,3]")) + "\n")

COMPOSITES = """
def scaled(x: f32[m]) { return tanh(x) * 3 }
def layer(x: f32[1,m], w: f32[m,1]) { return relu(x @ w) }
def main(x: f32[n]) {
  y = composite(x, function="user.scaled", version=2, options=[["by", 3.0]], body=scaled)
  return y, composite(reshape(y, shape=[1, n]), reshape(y, shape=[n, 1]), function="hostler.linear",
    version=1, body=layer, options=[["activation", "relu"], ["transpose_x", false],
    ["transpose_w", false], ["tf32", false]])
}
"""
Path("composites.hir").write_text(str(hl.parse(COMPOSITES)) + "\n")

dtypes = ["float32", "float64", "bfloat16", "float8_e4m3fn", "int64", "uint8", "bool", "complex64"]
arrays = {name: hl.asarray([[0, 1], [2, 3]]).astype(getattr(hl, name)) for name in dtypes}
arrays |= {"scalar": hl.asarray(2.5), "empty": hl.zeros((0, 3))}
for protocol in (2, 5):
    Path(f"arrays{protocol}.pickle").write_bytes(pickle.dumps(arrays, protocol))
