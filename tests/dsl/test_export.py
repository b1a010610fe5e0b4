"""Export, save, load and call."""

import collections
import dataclasses
import functools
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import hostler as hl
from hostler.runtime import executable_cache
from hostler.tracing import tracer

SUFFIXES = [".hostler", ".mlirbc", ".mlir"]
W = np.arange(12, dtype=np.float32).reshape(4, 3)
X = np.arange(8, dtype=np.float32).reshape(2, 4)
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Layer:
    weight: object
    mode: str = "plain"

    def __call__(self, x):
        return x @ self.weight


def saved(artifact, tmp_path, suffix=".hostler", **options):
    artifact.save(tmp_path / f"m{suffix}")
    return hl.load(tmp_path / f"m{suffix}", **options)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_each_kind_of_file_keeps_names_trees_bounds_and_entry_points(suffix, tmp_path):
    def forward(batch, layer, scale):
        return {"b": Pair(layer(batch["x"]) * scale, None), "a": [Layer(batch["x"] @ W, "out")]}

    plans = {
        "forward": (forward, {"x": "f32[n,4]", "mask": None}, Layer(W), 1.0),
        "total": lambda: hl.sum(W),
    }
    model = saved(hl.export(plans, bounds={"n": (1, 8)}), tmp_path, suffix)
    result = model["forward"]({"x": X, "mask": None}, scale=2, layer={"weight": -W})
    np.testing.assert_array_equal(result["b"].left, -2 * X @ W)
    np.testing.assert_array_equal(result["a"][0].weight, X @ W)
    assert (result["a"][0].mode, result["b"].right) == ("out", None)
    assert float(model["total"]()) == W.sum()
    with pytest.raises(hl.ShapeError, match=r"batch\['x'\].* size 0 on axis 0.* at least 1"):
        model["forward"]({"x": X[:0], "mask": None}, Layer(W), 2)
    with pytest.raises(hl.ShapeError, match="was 'plain' at export"):
        model["forward"]({"x": X, "mask": None}, Layer(W, "other"), 2)
    with pytest.raises(hl.ArgumentError, match=r"no entry point 'main'(?s:.*)'forward', 'total'"):
        model(X)


def test_arguments_keep_their_order(tmp_path):
    model = saved(hl.export(lambda y, x: hl.sin(y) + hl.cos(x), "f32[]", "f32[]"), tmp_path)
    assert float(model(0, np.pi)) == float(model(x=np.pi, y=0)) == -1


def test_weights_are_named_after_what_holds_them():
    params = {"blocks": [Pair(W + 1, W + 2)]}
    layer = Layer(hl.asarray(W))

    def forward(given, x):
        return x @ (sum(params["blocks"][0], hl.asarray(given)) + np.ones((4, 3), "f4")) + layer(x)

    names = set(hl.export(functools.partial(hl.jit(forward), W + 3), X).weights)
    blocks = {"params.blocks.0.left", "params.blocks.0.right"}
    assert names == {"given", "layer.weight", "constant0", *blocks}
    assert (
        list(hl.export(layer, X).weights)
        == list(hl.export(layer.__call__, X).weights)
        == ["weight"]
    )


def test_a_loaded_model_keeps_the_names_of_its_weights_in_a_new_export():
    model = hl.load(hl.export(lambda x: x @ W, X))
    assert list(hl.export(lambda x: model(x) + 1, X).weights) == ["model.W"]
    assert "main" in model and "other" not in model


def test_a_missing_spec_names_its_argument():
    with pytest.raises(hl.TraceError, match=r"cannot take 1 specs.*'y'"):
        hl.export(lambda x, y: x + y, X)


def test_entry_points_share_one_copy_of_a_weight():
    artifact = hl.export({"a": (lambda x: x @ W, X), "b": (lambda x: x @ W + 1, "f32[n,4]")})
    assert list(artifact.weights) == ["W"]


def test_an_artifact_does_not_change_with_the_array_that_it_captured():
    weight = np.ones(3, np.float32)
    artifact = hl.export(lambda: hl.asarray(weight) * 1)
    weight[:] = 5
    np.testing.assert_array_equal(hl.load(artifact)(), 1)
    assert not artifact.weights["weight"].flags.writeable


def test_weights_are_replaced_with_no_new_export(tmp_path):
    artifact = hl.export(lambda x: x @ W, "f32[n,4]")
    safetensors.numpy.save_file({"W": 2 * W}, file := tmp_path / "new.safetensors")
    np.testing.assert_array_equal(saved(artifact, tmp_path, weights=file)(X), 2 * X @ W)
    np.testing.assert_array_equal(hl.load(artifact, weights={"W": hl.asarray(-W)})(X), -X @ W)
    changed = artifact.with_weights({"W": 3 * W})
    np.testing.assert_array_equal(saved(changed, tmp_path, ".mlirbc")(X), 3 * X @ W)
    np.testing.assert_array_equal(artifact.weights["W"], W)
    for replace in (artifact.with_weights, lambda weights: hl.load(artifact, weights=weights)):
        with pytest.raises(hl.ShapeError, match=r"'W' must be f32\[4,3\], not f32\[3,4\]"):
            replace({"W": W.T})
        with pytest.raises(hl.DTypeError):
            replace({"W": W.astype(np.float64)})
        with pytest.raises(hl.ArgumentError, match="no weight 'V'"):
            replace({"V": W})


def test_sizes_are_fixed_after_export(tmp_path):
    artifact = hl.export(lambda x: hl.reshape(x @ W, (-1,)), "f32[n,4]", bounds={"n": (1, 8)})
    assert "?" in artifact.mlir() and "?" not in artifact.with_sizes(n=2).mlir()
    np.testing.assert_array_equal(saved(artifact.with_sizes(n=2), tmp_path)(X), (X @ W).ravel())
    for sizes in ({}, {"n": 9}, {"n": -1}, {"n": 2, "m": 2}):
        with pytest.raises(hl.Error, match=r"size|at most 8"):
            artifact.with_sizes(**sizes)


def test_the_text_carries_the_users_file_and_line():
    def forward(x):
        return hl.tanh(x)

    line = forward.__code__.co_firstlineno + 1
    assert f'"test_export.py":{line}:' in hl.export(forward, "f32[3]").mlir()


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_names_that_users_choose_stay_text(suffix, tmp_path):
    name = 'a"} \\ @main <b>größe'
    held = {name: W}
    artifact = hl.export({name: (lambda tree: {name: tree[name] @ held[name]}, {name: X})})
    np.testing.assert_array_equal(saved(artifact, tmp_path, suffix)[name]({name: X})[name], X @ W)


@pytest.fixture(scope="module")
def constrained():
    def forward(x, y, pairs):
        return hl.ops.dynamic_slice(x + y[:, None], (0, 0), (3, 4)), hl.reshape(pairs, (-1, 2))

    return hl.load(hl.export(forward, "f32[n,4]", "f32[n]", "f32[2*m]"))


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(3, 5), 3, 4], "'x' has size 5 on axis 1, and must have 4"),
        ([(3, 4), 5, 4], r"'y' has size 5 on axis 0, and must have n = 3(?s:.*)'x' has size 3"),
        ([(3, 4), 3, 5], r"'pairs' has size 5 on axis 0, which is not 2\*m"),
        ([(2, 4), 2, 4], r"'x' has size 2 on axis 0.* 3 <= n(?s:.*)dynamic_slice at test_export"),
        ([3, 3, 4], r"'x' must be f32\[n,4\], not f32\[3\]"),
    ],
)
def test_a_broken_constraint_names_the_argument_the_axis_and_both_sizes(
    constrained, shapes, message
):
    with pytest.raises(hl.ShapeError, match=message):
        constrained(*[np.ones(shape, np.float32) for shape in shapes])


def test_a_wrong_call_says_what_the_model_takes(constrained):
    with pytest.raises(hl.TraceError, match=r"takes \(x, y, pairs\)"):
        constrained(X)
    with pytest.raises(hl.DTypeError, match=r"'x' must be f32\[n,4\], not f64\[2,4\]"):
        constrained(X.astype(np.float64), X[:, 0], X[0])
    with pytest.raises(hl.ShapeError, match="'y' must be one array"):
        constrained(X, [X, X], X[0])


def test_a_model_in_a_symbolic_trace_hands_its_constraints_on(constrained):
    outer = hl.load(hl.export(lambda x: constrained(x, x[:, 0], hl.ones(4))[0], "f32[k,4]"))
    np.testing.assert_array_equal(outer(np.ones((5, 4), np.float32)), np.full((3, 4), 2))
    with pytest.raises(hl.ShapeError, match="3 <= k"):
        outer(X)


def test_a_python_number_takes_the_inputs_dtype_if_it_fits():
    model = hl.load(hl.export(lambda x, k: x + k, "i8[]", 1))
    assert int(model(1, 2)) == int(model(np.int8(1), np.int32(2))) == 3
    for arguments in ((300, 1), (1, 300)):
        with pytest.raises(hl.IntegerRangeError):
            model(*arguments)
    with pytest.raises(hl.DTypeError):
        model(1.5, 1)


def test_each_shape_is_compiled_once_and_nothing_is_traced(monkeypatch):
    artifact, compiled = hl.export(lambda x: x @ W, "f32[n,4]"), []
    original = executable_cache.Executable
    monkeypatch.setattr(
        executable_cache, "Executable", lambda *a: compiled.append(a) or original(*a)
    )
    on_device = hl.asarray(X)
    monkeypatch.setattr(tracer, "trace", None)
    model = hl.load(artifact)
    for x in (X, X[:0], on_device, on_device, X[:0]):
        np.testing.assert_array_equal(model(x), np.asarray(x) @ W)
    assert len(compiled) == 2


def test_a_donated_argument_gives_up_its_memory():
    model = hl.load(hl.export(lambda x: x + W[0, 1], "f32[n,4]"), donate_argnames="x")
    x = hl.asarray(X)
    np.testing.assert_array_equal(model(x), X + 1)
    with pytest.raises(hl.DeviceError, match="donated"):
        np.asarray(x)


def test_a_symbolic_graph_is_called_jitted_and_exported():
    graph = hl.trace(lambda x: hl.scan(lambda c, r: (c + r, c), hl.zeros(4), x)[1], "f32[n,4]")
    expected = np.cumsum(X, 0) - X
    renamed = hl.export(lambda x: graph(hl.concat([x, x]))[: x.shape[0]], "f32[m,4]")
    for run in (graph, hl.jit(graph), hl.load(hl.export(graph)), hl.load(renamed)):
        np.testing.assert_array_equal(run(x=X), expected)
    with pytest.raises(hl.ShapeError, match="'x' has size 3 on axis 1, and must have 4"):
        graph(W)


@pytest.mark.parametrize("bounds", [{"n": (3, 1)}, {"n": 4}, {"n": (-1, 4)}, {"other": (1, 2)}])
def test_wrong_bounds_are_refused(bounds):
    with pytest.raises(hl.ArgumentError, match="bounds"):
        hl.export(hl.sin, "f32[n]", bounds=bounds)


RUN_IN_A_FRESH_PROCESS = """
import sys, numpy as np, hostler as hl
folder, device = sys.argv[1:]
model = hl.load(f"{folder}/m.hostler", device=device, weights=f"{folder}/weights.safetensors")
inputs = np.load(f"{folder}/inputs.npz")
results = {name: model(inputs[name]) for name in inputs}
assert all(y.device.platform == device for y in results.values())
np.savez(f"{folder}/results.npz", **results)
"""


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_the_gradient_of_a_scan_of_solves_runs_in_a_fresh_process(device, tmp_path, rng, request):
    if device == "gpu":
        request.getfixturevalue("gpu")

    def loss(xs):
        root = hl.asarray(weight)

        def step(state, x):
            matrix = root @ root.T + hl.eye(3) + x[:, :, None] * x[:, None, :]
            factor = hl.ops.cholesky(matrix)
            half = hl.ops.triangular_solve(factor, (state + x)[..., None], lower=True)
            return hl.ops.triangular_solve(factor.mT, half, lower=False)[..., 0], None

        return hl.sum(hl.scan(step, hl.zeros_like(xs[0]), xs)[0] ** 2)

    def in_numpy(xs, root):
        state = np.zeros_like(xs[0])
        for x in xs:
            matrix = root @ root.T + np.eye(3) + x[:, :, None] * x[:, None, :]
            state = np.linalg.solve(matrix, (state + x)[..., None])[..., 0]
        return np.sum(state**2)

    weight, trained = np.zeros((3, 3)), rng.normal(size=(3, 3))
    hl.export(hl.grad(loss), "f64[4,batch,3]").save(tmp_path / "m.hostler")
    safetensors.numpy.save_file({"weight": trained}, tmp_path / "weights.safetensors")
    inputs = {f"batch{batch}": rng.normal(size=(4, batch, 3)) for batch in (1, 2, 7)}
    np.savez(tmp_path / "inputs.npz", **inputs)
    command = [sys.executable, "-c", RUN_IN_A_FRESH_PROCESS, tmp_path, device]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2])
    for name, gradient in np.load(tmp_path / "results.npz").items():
        steps = 1e-6 * np.eye(gradient.size).reshape(-1, *gradient.shape)
        ends = [[in_numpy(inputs[name] + s * h, trained) for h in steps] for s in (1, -1)]
        np.testing.assert_allclose(gradient.ravel(), np.subtract(*ends) / 2e-6, atol=1e-7)
