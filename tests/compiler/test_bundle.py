"""The `.hostler` file: what it promises, and what damage to it gives."""

import hashlib
import json
import signal
import struct
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import hostler as hl
from hostler.ir import dtypes

ROOT = Path(__file__).parents[2]
W = np.arange(12, dtype=np.float32).reshape(4, 3)
X = np.ones((2, 4), np.float32)


@pytest.fixture(scope="module")
def artifact():
    return hl.export(lambda x: x @ W, "f32[batch,4]")


@pytest.fixture
def path(artifact, tmp_path):
    artifact.save(tmp_path / "m.hostler")
    return tmp_path / "m.hostler"


def repack(path, change=lambda manifest: None, compression=zipfile.ZIP_STORED, **replaced):
    """Writes the bundle again as another writer would, with a valid seal on the new manifest."""
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    change(manifest := json.loads(parts["manifest.json"]))
    parts["manifest.json"] = json.dumps(manifest).encode()
    parts["manifest.sha256"] = hashlib.sha256(parts["manifest.json"]).hexdigest()
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in (parts | replaced).items():
            if data is not None:
                archive.writestr(name, data)


def test_the_saved_sample_of_format_version_1_still_runs():
    model = hl.load(ROOT / "tests/samples/format1.hostler")
    result = model["layer"]({"x": X, "shift": 2.0})
    np.testing.assert_array_equal(result.rows, X @ W + 2)
    np.testing.assert_array_equal(result.tail, X[1:])
    np.testing.assert_array_equal(model["total"](), W.sum())
    with pytest.raises(hl.ShapeError, match="must be at most 64"):
        model["layer"]({"x": np.ones((65, 4), np.float32), "shift": 2.0})


def test_ordinary_tools_read_the_parts(path):
    with zipfile.ZipFile(path) as archive:
        manifest = json.loads(archive.read("manifest.json"))
        for name in set(archive.namelist()) - {"manifest.json", "manifest.sha256"}:
            assert hashlib.sha256(archive.read(name)).hexdigest() == manifest["sha256"][name]
        weights = safetensors.numpy.load(archive.read("weights.safetensors"))
    np.testing.assert_array_equal(weights["W"], W)


def test_the_same_program_gives_the_same_bytes_in_every_process(tmp_path):
    code = (
        "import sys, numpy as np, hostler as hl; a, b = np.ones(3), np.eye(3)\n"
        "art = hl.export(lambda x, y: (x @ b + a, y[1:]), 'f64[n,3]', 'i8[m]')\n"
        "[art.save(sys.argv[1] + suffix) for suffix in ('.hostler', '.mlirbc')]"
    )
    for name in "ab":
        subprocess.run([sys.executable, "-c", code, tmp_path / name], check=True, cwd=ROOT)
    for suffix in (".hostler", ".mlirbc"):
        assert (tmp_path / f"a{suffix}").read_bytes() == (tmp_path / f"b{suffix}").read_bytes()


def test_weights_of_every_dtype_and_of_no_elements_keep_their_bits(tmp_path):
    held = {name: np.arange(6).reshape(2, 3).T.astype(d) for name, d in dtypes.BY_NAME.items()}
    held["empty"] = np.ones((0, 3), np.complex128)
    artifact = hl.export(lambda: hl.tree.map(hl.asarray, held), target="1.7.0")
    artifact.save(path := tmp_path / "m.hostler")
    stored, results = hl.Artifact.read(path).weights, hl.load(path)()
    for name, array in held.items():
        for found in (stored[f"held.{name}"], np.asarray(results[name])):
            assert (found.dtype, found.shape) == (array.dtype, array.shape)
            assert found.tobytes() == array.tobytes()


def test_keys_that_a_later_release_adds_are_ignored(path):
    def extend(manifest):
        entry = manifest["entry_points"][0]
        for part in (manifest, entry, entry["inputs"][0], manifest["weights"]["W"]):
            part["later"] = {"anything": [1]}

    repack(path, extend, notes=b"a part of its own")
    np.testing.assert_array_equal(hl.load(path)(X), X @ W)


def entry(manifest):
    return manifest["entry_points"][0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.update(format_version=2), "format version 2, and this hostler reads up to"),
        (lambda m: m.update(format="other"), "not that of a hostler bundle"),
        (lambda m: m.update(target="1.1.0"), "says StableHLO 1.1.0"),
        (lambda m: m.update(entry_points=[]), "no entry point"),
        (lambda m: m.pop("weights"), "malformed"),
        (lambda m: m["weights"]["W"].update(shape=[3, 4]), r"takes f32\[3,4\], and it takes"),
        (lambda m: m["weights"].update(V=m["weights"]["W"]), "'V' is missing"),
        (lambda m: entry(m)["inputs"][0].update(dtype="i32"), r"takes i32\[batch,4\]"),
        (lambda m: entry(m)["inputs"][0].update(shape=["a*b", 4]), "malformed"),
        (lambda m: entry(m)["outputs"][0].update(shape=["2*batch", 3]), r"returns \(f32\[4,3\]"),
        (lambda m: entry(m)["outputs"][0].update(shape=["other", 3]), "no argument gives"),
        (lambda m: entry(m).update(weights=[]), "takes 1 arrays, and it takes 2"),
        (lambda m: entry(m).update(result=3), "each array once"),
        *(
            (lambda m, v=value: entry(m).update(checks=[{"value": v, "dtype": "i8"}]), "malformed")
            for value in (["input", 0], ["input", 5], ["eval", 1], ["add", 1], "other", 1.5, [])
        ),
        (lambda m: m["sha256"].update({"programs/0.mlirbc": "0"}), "checksum"),
        (lambda m: m["sha256"].update({"weights.safetensors": "0"}), "checksum"),
    ],
)
def test_a_manifest_that_disagrees_is_refused(path, change, message):
    repack(path, change)
    with pytest.raises(hl.ArtifactError, match=message):
        hl.load(path)(X)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"compression": zipfile.ZIP_DEFLATED}, "compressed"),
        ({"manifest.json": None}, "not a hostler bundle"),
        ({"manifest.sha256": "0" * 64}, "'manifest.json' is damaged"),
        ({"programs/0.mlirbc": None}, "is missing"),
        ({"weights.safetensors": safetensors.numpy.save({"W": W + 1})}, "checksum"),
        ({"weights.safetensors": struct.pack("<Q", 2**60)}, "not a safetensors file"),
    ],
)
def test_a_wrong_part_is_refused(path, options, message):
    repack(path, **options)
    with pytest.raises(hl.ArtifactError, match=message):
        hl.load(path)


def test_a_zip_that_claims_more_than_it_holds_is_refused(path):
    data = bytearray(path.read_bytes())
    struct.pack_into("<II", data, data.index(b"PK\x01\x02") + 20, 2**31, 2**31)
    path.write_bytes(data)
    with pytest.raises(hl.ArtifactError, match="parts claim"):
        hl.load(path)


def test_a_save_that_is_killed_leaves_the_old_file_whole(path):
    before = path.read_bytes()
    code = (
        "import os, sys, hostler as hl; os.fsync = lambda _: os.kill(os.getpid(), 9)\n"
        "hl.export(hl.sin, 'f32[]').save(sys.argv[1])"
    )
    assert (
        subprocess.run([sys.executable, "-c", code, path], cwd=ROOT).returncode == -signal.SIGKILL
    )
    assert path.read_bytes() == before


def test_a_save_that_fails_leaves_nothing_behind(artifact, tmp_path):
    (tmp_path / "folder.hostler").mkdir()
    for name in ("folder.hostler", "absent/m.hostler", "m.onnx"):
        with pytest.raises(hl.ArtifactError, match="cannot write"):
            artifact.save(tmp_path / name)
    assert [found.name for found in tmp_path.iterdir()] == ["folder.hostler"]


def test_mutated_files_never_crash_hang_or_give_a_wrong_result():
    command = [sys.executable, "-m", "tests.mutations", "300"]
    run = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert run.returncode == 0, run.stderr[-2000:]
    outcomes = json.loads(run.stdout)["outcomes"]
    assert sum(sum(counts.values()) for counts in outcomes.values()) == 300
