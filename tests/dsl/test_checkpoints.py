"""Checkpoints in one process. tests/runtime has those across meshes and processes."""

import os
from pathlib import Path

import numpy as np
import pytest

import hostler as hl
from hostler.artifact import mapped, safetensors
from hostler.ir.types import TensorType

TREE = {"w": np.arange(6, dtype=np.float32).reshape(2, 3), "step": 3}


def test_a_checkpoint_of_format_1_still_opens():
    opened = hl.load_checkpoint(Path(__file__).parents[1] / "samples" / "checkpoint1", like=TREE)
    np.testing.assert_array_equal(opened["w"], TREE["w"])
    assert opened["step"] == 3 and type(opened["step"]) is int


@pytest.mark.parametrize("failing", ["fsync", "replace"])
def test_a_save_that_is_cut_off_leaves_the_last_one_whole(failing, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(28, "No space left on device")

    (tmp_path / "notes.txt").touch()
    hl.save_checkpoint(tmp_path, TREE)
    with monkeypatch.context() as patch, pytest.raises(hl.ArtifactError, match="No space"):
        patch.setattr(os, failing, fail)
        hl.save_checkpoint(tmp_path, TREE | {"step": 4})
    assert hl.load_checkpoint(tmp_path)["step"] == 3
    hl.save_checkpoint(tmp_path, TREE | {"step": 5})
    assert hl.load_checkpoint(tmp_path)["step"] == 5
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".json", ".safetensors", ".txt"]


def test_damage_to_any_file_is_named(tmp_path):
    hl.save_checkpoint(tmp_path, TREE)
    for path in list(tmp_path.iterdir()):
        whole = path.read_bytes()
        flipped = [
            whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :] for i in range(0, len(whole), 7)
        ]
        for data in (b"", whole[:-1], *flipped):
            path.write_bytes(data)
            with pytest.raises(hl.ArtifactError):
                hl.load_checkpoint(tmp_path)
        path.unlink()
        with pytest.raises(hl.ArtifactError, match=path.name):
            hl.load_checkpoint(tmp_path)
        path.write_bytes(whole)


def test_a_tree_that_does_not_fit_is_named(tmp_path):
    hl.save_checkpoint(tmp_path, TREE)
    with pytest.raises(hl.ShapeError, match=r"\['w'\] is f32\[2,3\] in the checkpoint"):
        hl.load_checkpoint(tmp_path, like=TREE | {"w": TREE["w"].T})
    with pytest.raises(hl.ShapeError, match="keys"):
        hl.load_checkpoint(tmp_path, like={"w": TREE["w"]})


def test_a_block_is_refused_if_and_only_if_a_stretch_under_it_is_damaged(
    tmp_path, rng, monkeypatch
):
    monkeypatch.setattr(mapped, "CRC_BLOCK_BYTES", 32)
    array, sums = np.arange(4 * 6 * 20, dtype=np.int32).reshape(4, 6, 20), bytearray()
    whole = b"".join(mapped.summed(safetensors.chunks({"x": array}), sums))
    start, refused = len(whole) - array.nbytes, 0
    for number in range(100):
        data, damaged = bytearray(whole), rng.integers(start, len(whole))
        data[damaged] ^= 1
        (path := tmp_path / str(number)).write_bytes(data)
        with open(path, "rb") as file:
            checked = mapped.CheckedFile(file, 0, len(data), bytes(sums), "it")
        stored = mapped.Stored(checked, start, TensorType(array.shape, array.dtype))
        index = tuple(slice(rng.integers(2), n - rng.integers(2) * n // 2) for n in array.shape)
        if damaged // 32 in (start + 4 * array[index]) // 32:
            refused += 1
            with pytest.raises(hl.ArtifactError, match="damaged"):
                stored.read(index)
        else:
            np.testing.assert_array_equal(stored.read(index), array[index])
    assert 10 < refused < 90
