import dataclasses
import json
from typing import NamedTuple

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import hostler as hl
from hostler import nn


class Layer(NamedTuple):
    weight: object
    bias: object


@dataclasses.dataclass
class Network:
    layers: list
    name: str = "mlp"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.safetensors"


def test_a_tree_is_saved_by_its_paths_and_comes_back_like_another(path, rng):
    network = Network([Layer(rng.random((2, 3)), hl.arange(3)), Layer(np.float32(2), None)])
    nn.save_weights(path, network)
    assert sorted(load_file(path)) == ["layers.0.bias", "layers.0.weight", "layers.1.weight"]
    loaded = nn.load_weights(path, like=network)
    assert isinstance(loaded.layers[0].weight, hl.Array)
    hl.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), loaded, network)


def test_a_foreign_file_becomes_dicts_and_lists(path):
    arrays = {f"h.{index}.w": np.full(1, index) for index in range(12)}
    save_file(arrays | {"head.0": np.ones(1), "head.2": np.ones(1)}, path, {"format": "pt"})
    loaded = nn.load_weights(path)
    assert [layer["w"].tolist() for layer in loaded["h"]] == [[index] for index in range(12)]
    assert list(loaded["head"]) == ["0", "2"]


def test_like_converts_floats_and_leaves_out_the_rest(path):
    nn.save_weights(path, {"w": np.full(2, 1.5, hl.bfloat16), "unused": 1})
    (loaded,) = nn.load_weights(path, {"w": np.empty(2, np.float32)}).values()
    assert loaded.dtype == hl.float32 and loaded.tolist() == [1.5, 1.5]


@pytest.mark.parametrize(
    ("like", "error", "words"),
    [
        ({"w": np.empty(3)}, hl.ShapeError, r"'w' is f64\[2\].* f64\[3\]"),
        ({"w": np.empty(2, np.int32)}, hl.DTypeError, r"must be i32\[2\]"),
        ({"b": np.empty(2)}, hl.ArtifactError, "weights.safetensors: it lacks 1 .*'b'"),
        (None, hl.ArtifactError, "'w' clash"),
    ],
)
def test_a_file_that_does_not_fit_names_the_weight(path, like, error, words):
    save_file({"w": np.ones(2), "w.scale": np.ones(1)}, path)
    with pytest.raises(error, match=words):
        nn.load_weights(path, like)


def test_a_missing_or_cut_file_is_an_artifact_error(path):
    with pytest.raises(hl.ArtifactError, match="cannot read"):
        nn.load_weights(path)
    nn.save_weights(path, {"w": np.ones(9)})
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(hl.ArtifactError, match="lists 72 bytes"):
        nn.load_weights(path)


@pytest.mark.parametrize(
    ("tree", "words"),
    [
        ({"a.b": 1, "a": {"b": 2}}, "both be named 'a.b'"),
        ([np.ones(1, complex)], "no dtype for '0'"),
    ],
)
def test_a_tree_that_cannot_come_back_is_not_saved(path, tree, words):
    with pytest.raises(hl.Error, match=words):
        nn.save_weights(path, tree)
    assert not path.exists()


def test_each_dtype_that_pytorch_saves_goes_both_ways(path):
    torch = pytest.importorskip("torch")
    import safetensors.torch

    names = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32"
    names += " float64 complex64 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz"
    tensors = {name: torch.tensor([0, 1, 6]).to(getattr(torch, name)) for name in names.split()}
    safetensors.torch.save_file(tensors, path)
    nn.save_weights(path, loaded := nn.load_weights(path))
    for name, back in safetensors.torch.load_file(path).items():
        assert (loaded[name].dtype.name, back.dtype) == (name, tensors[name].dtype)
        assert np.asarray(loaded[name]).tolist() == back.tolist() == tensors[name].tolist()


def write_by_hand(path, header, data):
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


@pytest.mark.parametrize(("code", "size"), [("F8_E8M0", 4), ("F4", 2), ("F6_E2M3", 3), ("X9", 9)])
def test_a_dtype_that_hostler_lacks_is_named_or_left_out(path, code, size):
    header = {
        "scale": {"dtype": code, "shape": [4], "data_offsets": [0, size]},
        "w": {"dtype": "U8", "shape": [2], "data_offsets": [size, size + 2]},
    }
    write_by_hand(path, header, bytes(size) + b"\5\6")
    with pytest.raises(hl.ArtifactError, match=f"'scale' has the unsupported dtype {code}"):
        nn.load_weights(path)
    assert nn.load_weights(path, {"w": np.empty(2, np.uint8)})["w"].tolist() == [5, 6]


@pytest.mark.parametrize("shape", [[0, 2**70], [0] * 99, [-1, 0], [0.0], "", None])
def test_an_impossible_shape_is_damage(path, shape):
    write_by_hand(path, {"w": {"dtype": "U8", "shape": shape, "data_offsets": [0, 0]}}, b"")
    with pytest.raises(hl.ArtifactError, match="header is damaged"):
        nn.load_weights(path)
