"""`hostler-run`: the files that it reads, and what it says of a bad folder or plugin."""

import os
import re

import numpy as np

import hostler as hl
from hostler.compiler import mlir
from hostler.preparation import programs, targets
from hostler.specialize.kernels.cpu import library
from tests.native import runner
from tests.native.runner import ROOT, execute

X = np.float32([[1, 2, 3], [4, 5, 6]])
SPREAD = 2 * X + X.sum(1, keepdims=True) + 10
ENTRY = ("--entry", "spread")


def test_it_lists_the_entry_points(built, service):
    listed = execute(built / "hostler-run", service)
    assert "spread\n  input 0: x f32[batch,n]\n  input 1: gain f32[], with a default\n" in listed
    assert "  1 <= n <= 32\nadd\n  input 0: state i32[4], donated\n" in listed
    for misuse in ([], [service, "x.npy"], [service, "--size"]):
        assert "usage:" in execute(built / "hostler-run", *misuse, status=2)


def test_an_array_is_read_however_numpy_saved_it(built, service, run, tmp_path):
    for given in [(np.asfortranarray(X), 2.0), (X.astype(">f4"), 2)]:
        np.testing.assert_array_equal(run(service, *given, options=ENTRY)[0], SPREAD, strict=True)
    with open(path := tmp_path / "X.NPY", "wb") as file:
        np.lib.format.write_array(file, X, (3, 0))
    execute(built / "hostler-run", service, path, "-o", tmp_path / "a b", *ENTRY)
    np.testing.assert_array_equal(np.load(tmp_path / "a b/0.npy"), SPREAD)
    (y,) = run(service, [-5, 0, 0, 2**31 - 9], np.uint8([1, 1, 1, 2]), options=["--entry=add"])
    assert y.tolist() == [-4, 2, 3, 2**31 - 1]
    said = run(service, [0, 2**31, 0, 0], [0] * 4, options=["--entry=add"], status=1)
    assert "element 1 of" in said and "does not fit" in said
    assert "must be f32[batch,n], not f64[2,3]" in run(service, X + [0.0], options=ENTRY, status=1)


def test_columns_of_three_axes_and_bfloat16_as_float32(prepared, run):
    folder = prepared(lambda x: -x, "bf16[2,3,4]")
    x = np.arange(24, dtype=np.float32).reshape(4, 3, 2).T
    np.testing.assert_array_equal(run(folder, x)[0], -x, strict=True)
    assert "does not fit" in run(folder, x + np.float32(0.001), status=1)


def test_a_bad_input_file_is_named(built, service, tmp_path):
    np.save(path := tmp_path / "x.npy", X)
    whole, command = path.read_bytes(), (built / "hostler-run", service, path, *ENTRY, "-o")
    assert "cannot make" in execute(*command, tmp_path / "no/such", status=1)
    huge = [whole.replace(b"(2, 3), }" + b" " * 20, b"%-29s" % s) for s in (b"(99999999999,)}",)]
    changes = [(b"<f4", b"<U4"), (b"<f4", b"<f3"), (b"(2,", b"(-2"), (b"False", b"Maybe")]
    for content in [b"", whole[:9], whole[:-1], *huge, *(whole.replace(*c) for c in changes)]:
        path.write_bytes(content)
        assert f"cannot read {path}: it is truncated" in execute(*command, tmp_path, status=1)
    path.unlink()
    assert "No such file" in execute(*command, tmp_path, status=1)


def test_a_bad_folder_is_named(own_service, run, tmp_path):
    assert "No such file" in run(tmp_path / "none", status=1)
    assert "manifest.bin: No such file" in run(tmp_path, status=1)
    assert "what `hostler prepare` writes" in run(own_service / "manifest.bin", status=1)
    (weights,) = own_service.glob("weights-*")
    weights.write_bytes(weights.read_bytes()[::-1])
    assert f"{weights} is damaged" in run(own_service, status=1)
    os.truncate(weights, 5)
    assert "it has 5 bytes" in run(own_service, status=1)
    whole = (manifest := own_service / "manifest.bin").read_bytes()
    manifest.write_bytes(whole[:8] + b"\2" + whole[9:])
    assert "has format 2, and this runner reads format 1" in run(own_service, status=1)


def test_a_bad_plugin_is_named(built, service, run, tmp_path):
    def said(plugin):
        return run(service, options=["--plugin", plugin], status=1)

    assert "cannot load the PJRT plugin" in said(tmp_path / "none.so")
    assert "cannot load the PJRT plugin" in said(service / "manifest.bin")
    assert "is no PJRT plugin" in said(built / "libhostler.so")
    assert "has PJRT's C API 0.40" in said(built / "libold_plugin.so")
    assert "none.so" in run(service, status=1, HOSTLER_PJRT_PLUGIN=str(tmp_path / "none.so"))


def test_a_plugin_that_is_too_old_for_the_program_says_so(prepared, run, monkeypatch, cpu_only):
    monkeypatch.setattr(programs, "_OLDEST_VERSION", mlir.NEWEST_VERSION)
    said = run(prepared(lambda x: -x, "f32[]"), status=1)
    assert "is too old: it reads StableHLO up to 1.13, and the programs need 1." in said


def test_a_folder_for_another_device_is_refused(built, prepared, run, monkeypatch):
    folder = prepared(lambda x: -x, "f32[]", options="--device gpu --arch sm_70")
    if runner.platform() == "gpu":
        assert "prepared for sm_70: this GPU needs --arch sm_" in run(folder, status=1)
        return
    plugin = re.search("HOSTLER_CPU_PLUGIN:FILEPATH=(.*)", (built / "CMakeCache.txt").read_text())[
        1
    ]
    assert "prepared for a GPU" in run(folder, options=["--plugin", plugin], status=1)
    target = targets.target_for("cpu", None)
    target = target._replace(cpu_features=(*target.cpu_features, "av"))
    monkeypatch.setattr(targets, "target_for", lambda *_: target)
    folder = prepared(lambda x: hl.sort(x), "f32[16384]")
    assert f"for {library.instruction_set(target)}, and this processor lacks av" in run(
        folder, status=1
    )


def test_the_cache_is_used_and_may_be_elsewhere_or_off(prepared, run, tmp_path):
    folder = prepared(lambda x: -x, "f32[]")
    for cache in ("", tmp_path / "no/such", tmp_path / "other"):
        assert run(folder, 2.0, options=["--cache", cache]) == [-2]
    unwritable = ["--warm", "--cache", tmp_path / "no/such"]
    assert "cannot write the cache" in run(folder, 2.0, options=unwritable, status=1)
    (stored,) = (tmp_path / "other").iterdir()
    written = stored.stat().st_ino
    assert run(folder, 2.0, options=["--cache", tmp_path / "other"]) == [-2]
    assert stored.stat().st_ino == written and not (folder / "cache").exists()
    flags = {"XLA_FLAGS": "--xla_backend_optimization_level=1"}
    assert run(folder, 2.0, options=["--cache", tmp_path / "other"], **flags) == [-2]
    assert len(list(stored.parent.iterdir())) == 2


def test_the_folder_of_format_1_still_runs(run, cpu_only):
    folder, off = ROOT / "tests/samples/prepared1/deploy", ["--cache", ""]
    weight = np.arange(6, dtype=np.float32).reshape(3, 2)
    np.testing.assert_array_equal(run(folder, X, options=off)[0], X @ weight * 2)
    assert "make.py:14: the least is -6" in run(folder, -X, options=off, status=1)
    assert "does not fit i8" in run(folder, X, 200, options=off, status=1)


def test_the_program_in_the_manual_builds_and_runs(built, tmp_path, monkeypatch):
    page = (ROOT / "docs/native.md").read_text("utf-8")
    export, source = (re.search(rf"```{kind}\n(.*?)```", page, re.S)[1] for kind in ("python", "c"))
    monkeypatch.chdir(tmp_path)
    exec(export, {})
    options = re.search(r"hostler prepare m.hostler --device cpu (.*) -o deploy/", page)[1]
    runner.prepare("m.hostler", tmp_path / "deploy", options)
    (tmp_path / "app.c").write_text(source)
    flags = ["-Wall", "-Wextra", "-Werror", "-fsanitize=address,undefined", f"-Wl,-rpath,{built}"]
    execute("cc", "app.c", f"-I{ROOT}/native/include", f"-L{built}", "-lhostler", *flags, "-oapp")
    assert execute("./app", "deploy") == "-1 0 1\n-20 -10 30\n"
    assert "No such file" in execute("./app", "none", status=1)
