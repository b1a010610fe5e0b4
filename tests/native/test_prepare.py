"""`hostler prepare`: what it writes and says. None of this needs the runner, or a GPU."""

import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

import hostler as hl
from hostler.artifact import files, versions
from hostler.compiler import mlir, modules
from hostler.specialize.kernels.gpu import nvrtc
from tests.native import runner

PIPED = {"stdout": subprocess.PIPE, "text": True, "env": os.environ | runner.SANITIZERS}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def custom_calls(folder):
    with mlir.context():
        read = [mlir.deserialize(path.read_bytes()) for path in folder.glob("program-*")]
        return {name for module in read for name in modules.custom_calls(module)}


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        ("", 1, "write --size n=1:128"),
        ("--size n=1:8 --size m=2", 1, "there is no size m"),
        ("--size n=9:8", 2, "from its lowest to its highest"),
        ("--size n=4 --size n=5", 2, "one range"),
        ("--size n=1..8", 2, "write --size n=1:128"),
        ("--size n=1", 1, "needs 3 <= n"),
        ("--size n=0:2 --buckets n=2", 1, "none of these sizes suit 'main'"),
        ("--size n=1:8 --buckets n=0,8", 1, "positive ints"),
        ("--size n=1:8 --buckets n", 2, "write --buckets"),
        ("--size n=8 --entry other", 1, "there is 'main'"),
        ("--size n=8 --donate y", 1, "no parameter 'y'"),
        ("--size n=8 --device tpu", 1, "cpu or gpu"),
        ("--size n=8 --device cpu --arch sm_90", 1, "avx512, avx2, plain"),
        ("--size n=8 --device gpu --arch avx2", 1, "as in sm_90"),
    ],
)
def test_a_bad_option_is_named_and_writes_nothing(options, status, words, tmp_path, capsys):
    runner.prepare(hl.export(lambda x: x[2], "f32[n]"), tmp_path / "deploy", options, status)
    assert words in capsys.readouterr().err and not (tmp_path / "deploy").exists()


def test_preparing_again_replaces_only_its_own_files(prepared):
    first = contents(folder := prepared(lambda x: -x, "f32[n]", options="--size n=1:32"))
    (folder / "cache").mkdir()
    compiled = [folder / "cache" / f"{name}.0123abcd" for name in first if "program" in name]
    for path in (*compiled, foreign := folder / f"weights-{'0' * 32}.safetensors"):
        path.write_text("kept")
    prepared(lambda x: -x, "f32[n]", options="--size n=1:16")
    second = contents(folder)
    assert second.pop(foreign.name) and len(first.keys() - second.keys()) == 1
    assert sorted(path.exists() for path in compiled) == [False, True]


def test_another_programs_manifest_is_not_overwritten(tmp_path, capsys):
    (folder := tmp_path / "deploy").mkdir()
    (folder / "manifest.bin").write_bytes(b"mine")
    runner.prepare(hl.export(lambda x: -x, "f32[]"), folder, status=1)
    assert "not hostler's" in capsys.readouterr().err
    assert contents(folder) == {"manifest.bin": b"mine"}


def test_an_open_waits_for_the_files_to_be_replaced(built, prepared, monkeypatch):
    folder, remove, opening = prepared(lambda x: -x, "f32[]"), files.remove, []

    def open_meanwhile(path):
        if Path(path).parent == folder and not opening:
            opening.append(subprocess.Popen([built / "hostler-run", folder], **PIPED))
            with pytest.raises(subprocess.TimeoutExpired):
                opening[0].wait(1)
        remove(path)

    monkeypatch.setattr(files, "remove", open_meanwhile)
    prepared(lambda renamed: -renamed, "f32[2]")
    assert "renamed f32[2]" in opening[0].communicate()[0]


def test_a_failed_write_leaves_the_old_folder_whole(prepared, run, monkeypatch):
    folder, replacing = prepared(lambda x: x * np.float32([2, 3]), "f32[2]"), files.replacing

    def fill_the_disk(path):
        if Path(path).name == "manifest.bin":
            raise OSError(28, "No space left on device")
        return replacing(path)

    monkeypatch.setattr(files, "replacing", fill_the_disk)
    runner.prepare(hl.export(lambda x: x * np.float32([4, 5]), "f32[2]"), folder, status=1)
    assert run(folder, np.float32([1, 1]))[0].tolist() == [2, 3]


def test_weights_are_swapped_and_entry_points_chosen(built, run, tmp_path):
    scale = np.arange(64, dtype=np.float32)
    artifact = hl.export({"a": (lambda x: x * scale, "f32[]"), "b": (lambda x: x, "f32[n]")})
    hl.nn.save_weights(
        swapped := tmp_path / "w.safetensors", dict.fromkeys(artifact.weights, -scale)
    )
    folder = runner.prepare(artifact, tmp_path / "deploy", f"--entry a --weights {swapped}")
    np.testing.assert_array_equal(run(folder, 2.0)[0], -2 * scale)


def test_a_kernel_is_machine_code_in_the_folder_unless_it_cannot_be_built(
    prepared, monkeypatch, capsys
):
    def kernels(options=""):
        folder = prepared(lambda x: hl.sort(x), "f32[16384]", options=f"--device cpu {options}")
        assert custom_calls(folder) == {path.name for path in folder.glob("*.so")}
        return len(custom_calls(folder))

    assert kernels() == 1 and "kernels: C++ sort" in capsys.readouterr().out
    assert kernels("--kernels portable") == 0
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert kernels() == 0 and "'no-such-compiler' cannot be run" in capsys.readouterr().out


@pytest.mark.skipif(nvrtc.version() < 13000, reason="NVRTC 13 is not installed")
def test_a_gpu_that_is_not_here_gets_cudnn_and_our_kernels(prepared, capsys):
    def mixed(q, x, a):
        return hl.nn.attention(q, q, q, causal=True), hl.cumsum(x, axis=1), hl.linalg.qr(a)[1]

    specs = "bf16[2,256,4,64]", "f32[64,8192]", "f32[40,40]"
    folder = prepared(mixed, *specs, options="--device GPU --arch SM_90")
    assert custom_calls(folder) == {"__cudnn$fmhaSoftmax", "__gpu$xla.gpu.ptx"}
    assert "cuSOLVER geqrf and orgqr: only Python can call it" in capsys.readouterr().out
    (program,) = folder.glob("program-*")
    assert versions.readable_version(program.read_bytes()) == "1.3.0"
    assert set(re.findall(rb"\.version ([0-9.]+)", program.read_bytes())) == {b"9.0"}


def test_a_custom_call_into_python_is_refused(tmp_path, capsys):
    (source := tmp_path / "lu.mlir").write_text(
        """func.func @main(%x: tensor<2x2xf32>) -> tensor<2x2xf32> {
          %y = stablehlo.custom_call @lapack_spotrf_ffi(%x) : (tensor<2x2xf32>) -> tensor<2x2xf32>
          return %y : tensor<2x2xf32>
        }"""
    )
    runner.prepare(source, tmp_path / "deploy", status=1)
    assert "'lapack_spotrf_ffi', which only Python can make" in capsys.readouterr().err
