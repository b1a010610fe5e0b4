"""The table of workarounds for XLA, and the differential run that finds what belongs in it."""

import re
from pathlib import Path

import numpy as np
import pytest

import hostler as hl
from hostler.compiler import mlir
from hostler.runtime.executable import Executable
from hostler.specialize import workarounds
from hostler.specialize.core import Options, specialize
from hostler.specialize.target import Target
from hostler.specialize.workarounds import WORKAROUNDS
from tests import large_programs

ROOT = Path(__file__).parents[2]
YNNPACK = "xla_cpu_experimental_ynn_fusion_type"
# Without its flag, jaxlib 0.10.2 is wrong past row 32,768, crashes, and is wrong on 7 axes.
YNNPACK_SEEDS = [257, 261, 44]


def faults(seeds, **options):
    return {seed: fault for seed, fault in large_programs.run(seeds, **options) if fault}


def flags(function, *specs, on=("cpu", (0, 10, 2))):
    entry = hl.export(function, *specs)._contents.entries["main"]
    return specialize(entry, entry.signature.input_types, Target(*on), Options()).flags


def test_a_product_with_a_vector_is_true_float32_at_the_default_precision(rng):
    x, w = (rng.normal(size=(3, *shape)).astype(np.float32) for shape in ((1, 300), (300, 70)))
    product = hl.jit(hl.matmul, device="cpu", kernels="portable")
    np.testing.assert_allclose(product(x, w), x.astype(np.float64) @ w, atol=1e-4)
    entry = hl.export(hl.matmul, x, w)._contents.entries["main"]
    for target, is_kept in ((Target("cpu", (0, 12, 1)), False), (Target("gpu", (0, 12, 1)), True)):
        program = specialize(entry, entry.signature.input_types, target, Options("portable"))
        with mlir.context():
            assert ("HIGHEST" in mlir.to_text(mlir.deserialize(program.bytecode))) == is_kept


def test_each_workaround_names_a_test_and_files_that_exist():
    sources = "\n".join(path.read_text("utf-8") for path in ROOT.glob("tests/**/*.py"))
    defined = set(re.findall(r"^def ((?:test|check)_\w+)\(", sources, re.MULTILINE))
    for row in WORKAROUNDS:
        files = re.findall(r"[\w/]+\.py", row.remedy)
        assert row.test in defined, row
        assert (files or row.flags) and all((ROOT / "hostler" / f).exists() for f in files), row


@pytest.mark.parametrize(
    ("platform", "jaxlib", "needs_it"),
    [("cpu", (0, 11, 1), True), ("cpu", (0, 11, 2), False), ("gpu", (0, 10, 2), False)],
)
def test_a_flag_goes_only_to_targets_with_the_fault(platform, jaxlib, needs_it):
    assert (
        YNNPACK in flags(column_norms, "f32[3,3]", "f32[9,3]", on=(platform, jaxlib))
    ) == needs_it


def column_norms(m, x):
    return ((m @ x.T) ** 2).sum(0)


def weighted_planes(x, w):
    return (x * w).sum(0, keepdims=True)


def seventh_axis(a, b):
    return (a * b).sum(3)


@pytest.mark.parametrize("how", ["jit", "portable", "eager", "mesh", "loaded", "donated"])
def test_a_product_that_feeds_a_reduction(how, rng):
    def runner(function):
        if how == "eager":
            return lambda *xs: hl.cond(True, function, function, *xs)
        if how == "loaded":
            return lambda *xs: hl.load(hl.export(function, *xs))(*xs)
        options = {
            "portable": {"kernels": "portable"},
            "mesh": {"mesh": hl.Mesh(hl.devices()[:1], "x")},
            "donated": {"donate_argnums": 0},
        }
        return hl.jit(function, **options.get(how, {}))

    for function, shapes in [
        (column_norms, [(3, 3), (40000, 3)]),
        (weighted_planes, [(3, 8, 20001), (3, 1, 1)]),
        (seventh_axis, [(2, 1, 3, 2, 8, 8, 8)] * 2),
    ]:
        xs = [rng.integers(-3, 4, shape).astype(np.float32) for shape in shapes]
        np.testing.assert_array_equal(runner(function)(*xs), function(*xs), strict=True)


def test_an_executable_built_without_a_flag_is_not_taken_from_the_disk_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HOSTLER_CACHE_DIR", str(tmp_path))
    entry = hl.export(hl.sin, "f32[]")._contents.entries["main"]
    for count, value in [(1, True), (2, False), (2, True)]:
        row = workarounds.Workaround("", "", "", flags=(("xla_cpu_enable_fast_min_max", value),))
        monkeypatch.setattr(workarounds, "WORKAROUNDS", [row])
        Executable(entry, entry.signature.input_types, hl.devices("cpu")[0], Options())
        assert len(list(tmp_path.glob("**/*.bin"))) == count


def test_a_dynamic_slice_of_a_dynamic_slice_clamps_twice():
    def window(x, i, j):
        return hl.ops.dynamic_slice(hl.ops.dynamic_slice(x, [i], [4]), [j], [2])

    x, compiled = np.arange(10), hl.jit(window)
    for i, j in [(1, 1), (0, 5), (3, -2), (9, 9), (-4, 3), (8, -1)]:
        start = np.clip(i, 0, 6) + np.clip(j, 0, 2)
        assert compiled(x, np.int32(i), np.int32(j)).tolist() == [start, start + 1]


@pytest.mark.parametrize("make", [hl.ones_like, hl.sin, lambda x: x.sum() + x, hl.flip])
def test_a_result_may_also_feed_a_print(make, capsys):
    def function(x):
        result = make(x)
        hl.debug_print("{}", (x + result).max() > 0)
        hl.check((x + result < 9).all())
        return result

    x = hl.asarray([1.0, 2.0])
    assert hl.jit(function)(x).tolist() == make(x).tolist()
    assert capsys.readouterr().out == "True\n"


@pytest.mark.parametrize("read", [lambda go: go, lambda go: go & True, lambda go: go[None].any()])
def test_a_loop_on_a_carried_flag_stops_in_time(read):
    def double(carry):
        return (2 * carry[1]).max() < 50, 2 * carry[1]

    loop = hl.jit(lambda go, x: hl.while_loop(lambda carry: read(carry[0]), double, (go, x))[1])
    assert loop(np.True_, np.ones(2, np.float32)).tolist() == [64, 64]


def test_sizes_that_would_overflow_are_refused():
    with pytest.raises(hl.ShapeError, match=r"2\*\*48"):
        hl.zeros((2**31, 2**31))
    with pytest.raises(hl.ShapeError, match=r"2\*\*48"):
        hl.ops.pad(hl.ones(2), 0, [(2**62, -(2**62), 0)])


def test_a_few_large_programs_agree_with_numpy():
    assert faults([7, *YNNPACK_SEEDS]) == {}


@pytest.mark.slow
def test_more_large_programs_agree_with_numpy():
    assert faults(range(40)) == {}


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["auto", "portable"])
def test_large_programs_agree_with_numpy_on_the_gpu(gpu, kernels):
    assert faults(range(25), device="gpu", kernels=kernels) == {}


@pytest.mark.slow
@pytest.mark.skipif(mlir.JAXLIB_VERSION != (0, 10, 2), reason="the faults are those of 0.10.2")
def test_the_run_finds_ynnpacks_faults_when_the_flag_is_left_out():
    # Which programs YNNPACK gets wrong may depend on the processor's vector width.
    assert faults(YNNPACK_SEEDS, device="cpu", workarounds=False)


@pytest.mark.slow
def test_a_wrong_value_an_error_a_crash_and_a_hang_each_cost_one_seed():
    server = (
        "import os, signal, time; from tests import large_programs as p\n"
        "def fault_in(seed, *_):\n"
        "    if seed == 1: os.kill(os.getpid(), signal.SIGKILL)\n"
        "    if seed == 2: time.sleep(600)\n"
        "    if seed == 3: return 'wrong'\n"
        "    if seed == 4: raise ZeroDivisionError\n"
        "p.draw, p.fault_in = int, fault_in; p.serve(*{!r})"
    )
    found = faults(range(6), server=server, limit=5)
    assert found.keys() == {1, 2, 3, 4}
    assert "SIGKILL" in found[1] and "no result" in found[2] and "ZeroDivision" in found[4]


def test_the_comparison_notices_one_element_that_is_off_by_one():
    program = large_programs.draw(257)
    known = next(y for y in program.outputs if y.is_exact)
    known.value.flat[-1] += 1
    assert large_programs.fault_in(program).startswith("1 of")
