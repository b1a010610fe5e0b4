"""What a prepared folder computes and refuses, through `hostler-run`."""

import itertools

import numpy as np
import pytest
import scipy.linalg

import hostler as hl
from hostler.artifact import int_checks
from hostler.ir import dtypes
from hostler.preparation import formulas, manifest
from tests.native import runner
from tests.processes import finish, start_python


def test_each_size_gets_its_bucket_and_is_trimmed(prepared, run, rng):
    def join(x, y):
        both = hl.concatenate([x, y - y.mean()], 1)
        return both[:, ::2], hl.nn.softmax(x).reshape(-1), y[:, :-3].sum(0)

    options = "--size batch=2:3 --size n=0:20"
    folder = prepared(join, "f32[batch,n]", "f32[batch,2*n+1]", options=options)
    for batch, n in [(2, 1), (3, 16), (2, 17), (3, 20)]:
        x, y = (rng.normal(size=(batch, k)).astype(np.float32) for k in (n, 2 * n + 1))
        softmax = np.exp(x) / np.exp(x).sum(1, keepdims=True)
        expected = np.hstack([x, y - y.mean()])[:, ::2], softmax.ravel(), y[:, :-3].sum(0)
        for found, wanted in zip(run(folder, x, y), expected, strict=True):
            np.testing.assert_allclose(found, wanted, atol=1e-6, strict=True)
    assert len(list(folder.glob("cache/*"))) == 4
    said = run(folder, x, y[:, 1:], status=1)
    assert "'y' must be f32[batch,2*n+1], not f32[3,40]; batch is 3, n is 20" in said


def test_a_constraint_of_the_program_is_named(prepared, run):
    folder = prepared(lambda x: x[4] + x.sum(), "f32[n]", options="--size n=0:9")
    assert run(folder, np.arange(5, dtype=np.float32)) == [14]
    said = run(folder, np.ones(4, np.float32), status=1)
    assert "the program needs 5 <= n" in said and "test_results.py" in said and "n is 4" in said


def test_empty_arrays_go_in_and_come_out(prepared, run):
    folder = prepared(lambda x: (x + 1, x.sum(0), x[:, :0]), "f32[n,2]", options="--size n=0:3")
    y, total, none = run(folder, np.ones((0, 2), np.float32))
    assert (y.shape, total.tolist(), none.shape) == ((0, 2), [0, 0], (0, 0))


def test_every_dtype_keeps_its_bits(prepared, run):
    assert sorted(manifest.DTYPES) == sorted(dtypes.BY_NAME)
    arrays = [np.arange(6).reshape(2, 3).astype(dtype) for dtype in dtypes.NAMES]
    specs = [f"{name}[2,n]" for name in dtypes.BY_NAME]
    folder = prepared(lambda *xs: [x.T for x in xs], *specs, options="--size n=1:4", target="1.7.0")
    for x, y in zip(arrays, run(folder, *arrays), strict=True):
        expected = x.astype(np.float32) if x.dtype == hl.bfloat16 else x
        assert (y.shape, y.tobytes()) == ((3, 2), expected.T.tobytes()), x.dtype


def test_a_maximum_keeps_nan(prepared, run):
    folder = prepared(
        lambda x, y: (hl.maximum(x, y), hl.minimum(y, x), x.max()), "f32[2]", "f32[2]"
    )
    results = run(folder, np.float32([np.nan, 1]), np.float32([0, np.nan]))
    assert all(np.isnan(y).all() for y in results)


def test_arithmetic_on_constants_is_that_of_arguments(prepared, run):
    def fold(x):
        low, nan = hl.full((2,), -3), hl.full((2,), np.nan)
        return hl.where(low >= 0, x, -x), hl.maximum(nan, 0.0) + x, hl.ops.pow(x, -3)

    signs, nans, powers = run(prepared(fold, "i32[2]"), np.int32([3, -1]))
    assert (signs.tolist(), powers.tolist()) == ([-3, 1], [0, -1]) and np.isnan(nans).all()


def test_factorizations_run_in_their_portable_forms(prepared, run, rng, capsys):
    def factor(a):
        return hl.linalg.solve(a, a[0]), hl.linalg.eigh(a)[0], hl.linalg.cholesky(a)

    folder = prepared(factor, "f64[n,n]", options="--size n=5:6")
    said = capsys.readouterr().out
    assert "hostler.lu runs in its portable form" in said and "only Python can call it" in said
    assert "n is exact: eigh at test_results.py" in said
    a = np.cov(rng.normal(size=(6, 20)))
    expected = np.eye(6)[0], scipy.linalg.eigvalsh(a), scipy.linalg.cholesky(a, lower=True)
    for found, wanted in zip(run(folder, a), expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-13)


def test_eigenvalues_are_balanced_also_in_a_file_of_the_first_release(run, tmp_path):
    folder = runner.prepare(runner.ROOT / "tests/samples/eigvals.hostler", tmp_path / "deploy")
    roots = -1000.0 * np.arange(6, 0, -1)
    (found,) = run(folder, scipy.linalg.companion(np.poly(roots)))
    np.testing.assert_allclose(np.sort(found), roots, rtol=1e-9)


def test_a_failed_check_shows_its_line_and_its_values(prepared, run, capsys):
    def guarded(x, k):
        hl.debug_print("k is {}", k)
        shown = x.max(), x.astype(hl.bfloat16), k, x[0] > 0, x.sum() + 2j
        hl.check(k != -4, "100%s {{ {:.2e} of {} at {}: {} {}", *shown)
        hl.check(k != 7, "{}", x.min() / 3)

        def goes_on(count):
            hl.check(count != 5, "it met {}", count)
            return count > 0

        return hl.while_loop(goes_on, lambda count: count - 3, k)

    folder, x = prepared(guarded, "f32[n]", "i32[]", options="--size n=1:20"), np.float32([1.5, 20])
    assert "debug_print prints nothing" in capsys.readouterr().out
    assert run(folder, x, np.int32(10)) == [-2]
    line = guarded.__code__.co_firstlineno + 3
    message = f"test_results.py:{line}: 100%s {{ 2.00e+01 of [1.5 20] at -4: True (21.5 + 2j)\n"
    assert run(folder, x, np.int32(-4), status=1).endswith(message)
    assert f"[{'1 ' * 16}...]" in run(folder, np.ones(17, np.float32), np.int32(-4), status=1)
    assert run(folder, x / 1.5, np.int32(7), status=1).endswith(": 0.33333334\n")
    assert "it met 5" in run(folder, x, np.int32(11), status=1)


def test_arithmetic_on_a_python_int_must_fit(prepared, run):
    folder = prepared(lambda x, k=3: x + k * k, "i8[]", 3)
    assert run(folder, np.int8(1)) == [10] and run(folder, np.int8(1), np.int64(-11)) == [122]
    assert "an int that comes from 'k' does not fit i8" in run(folder, np.int8(1), 12, status=1)


@pytest.mark.slow
def test_every_operator_of_a_formula_is_pythons(prepared, run, monkeypatch):
    numbers = [0, 1, -1, 2, -3, 7, 63, 2**31, -(2**63), 2**64 - 1]
    python = int_checks.OPERATORS | {"max": max, "pow": lambda a, b: a ** abs(b)}
    python |= {"if": lambda a, b: b if a else 0, "unless": lambda a, b: 0 if a else b}
    assert python.keys() == set(formulas.OPERATORS[4:])
    conditions = []
    for name, operator in python.items():
        for given in itertools.product(numbers, repeat=2 - (name in formulas.OPERATORS[6:10])):
            # A fraction is refused, and a large count takes Python too long.
            is_fraction = name == "pow" and given[1] < 0 and abs(given[0]) != 1
            if not (is_fraction or (name in ("pow", "lshift") and abs(given[1]) > 63)):
                value = int(operator(*given))
                # What is too large for the runner is invalid, and nothing that is invalid is equal.
                if abs(value) < 2**127:
                    conditions.append((("eq", (name, *given), value), f"{name}{given}"))
    conditions += [(("ne", ("if", ("input", 0), ("pow", 2, 128)), 5), "it overflows")]
    monkeypatch.setattr(manifest, "_conditions", lambda _: conditions)
    folder = prepared(lambda k: k, "i8[]")
    assert run(folder, np.int8(0)) == [0]
    assert "it overflows" in run(folder, np.int8(-1), status=1)


def test_another_producers_module_is_prepared_for_one_size(run, tmp_path, capsys):
    (source := tmp_path / "double.mlir").write_text(
        """func.func @main(%x: tensor<?xf32>) -> tensor<?xf32> {
          %y = stablehlo.add %x, %x : tensor<?xf32>
          return %y : tensor<?xf32>
        }"""
    )
    (size,) = hl.load(source)["main"].signature()["sizes"]
    runner.prepare(source, tmp_path / "deploy", f"--size {size}=1:3", status=1)
    assert "hostler compile" in capsys.readouterr().err
    folder = runner.prepare(source, tmp_path / "deploy", f"--size {size}=2")
    assert run(folder, np.float32([1, 2]))[0].tolist() == [2, 4]


@pytest.mark.slow
def test_the_edge_values_hold_in_the_cpu_plugin(built, cpu_only, tmp_path):
    chosen = "special_values and float32 or wrap_around and int32 or spread_nan or known_bits"
    options = ["-p", "tests.native.through_c", "-k", chosen, f"--basetemp={tmp_path / 'inner'}"]
    tests = runner.ROOT / "tests/ir/test_edge_values.py"
    status, lines, _ = finish(start_python("-m", "pytest", str(tests), *options), 600)
    assert status == 0, "\n".join(lines)
