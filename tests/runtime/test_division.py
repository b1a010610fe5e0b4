"""A division gives what NumPy's does, whatever is known of its divisor."""

import numpy as np
import pytest

import hostler as hl
from hostler import nn
from hostler.ir import dtypes
from hostler.specialize import division

FLOATS = [hl.float16, hl.bfloat16, hl.float32, hl.float64, hl.float8_e4m3fn, hl.float8_e5m2]


def quotients(xp, x, y):
    divisor, table = y.dtype.type(40), np.arange(1, 65).astype(y.dtype)
    by_constants = x / divisor, x / table, x[0, 0] / divisor, divisor / x
    return *by_constants, x / y[3], x / y[:, None], xp.asarray(table) / y[3]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_quotients_are_correctly_rounded(dtype, rng):
    if dtype == hl.float16 and hl.devices()[0].platform == "gpu":
        pytest.skip("a GPU rounds an approximate float32 quotient")
    x, y = (rng.uniform(1, 100, shape).astype(dtype) for shape in ((50, 64), 50))
    x[1, :3], y[:3] = [np.nan, -0.0, np.inf], [np.nan, 0, -np.inf]

    def function(x, y):
        return quotients(hl, x, y)

    with np.errstate(all="ignore"):
        expected = quotients(np, x, y)
    name = dtypes.NAMES[dtype]
    symbolic = hl.export(function, f"{name}[n,64]", f"{name}[n]")
    assert "stablehlo.divide" in symbolic.mlir() and "stablehlo.select" not in symbolic.mlir()
    for run in (function, hl.jit(function), hl.load(symbolic)):
        for found, wanted in zip(run(hl.asarray(x), hl.asarray(y)), expected, strict=True):
            np.testing.assert_array_equal(np.float64(found), np.float64(wanted))


def test_what_a_gpu_is_given_is_correctly_rounded_too(monkeypatch, rng):
    keep_exact, modules = division.keep_exact, []

    def as_on_a_gpu(module, platform):
        keep_exact(module, "gpu")
        modules.append(str(module))

    monkeypatch.setattr(division, "keep_exact", as_on_a_gpu)
    x = np.append(rng.uniform(1, 100, 10**5), [3e38, 0, np.inf]).astype("f4")
    for divisor in np.float32([41, 3e38, 0.1, 0]):
        with np.errstate(all="ignore"):
            expected = x / divisor
        found = hl.jit(lambda x, y: (x / divisor, x / y))(x, divisor)  # noqa: B023
        normal = ~(np.abs(expected) < np.finfo("f4").tiny)
        np.testing.assert_array_equal(np.array(found)[:, normal], [expected[normal]] * 2)
    assert modules and all("f64" in text for text in modules)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "count"), [("f2", 107), ("f4", 41), ("f8", 49)])
def test_a_number_over_itself_is_one(dtype, count):
    def ones(x):
        signs = hl.concat([x, -x])
        return [
            x.mean(),
            x.mean(where=x > 0),
            hl.average(x, weights=x),
            signs.var(),
            nn.avg_pool(x[None, None], count),
            nn.rms_norm(x, eps=0),
            nn.layer_norm(x) + 1,
            hl.floor(x * count / count),
            x * count // count,
            x * count % count + 1,
            (x * count / (x * count).max()).min(),
            hl.linspace(x[0] * 0, x[0] * count, count + 1)[1],
            hl.scan(lambda c, y: (c, y * count / c), x.sum(), x)[1],
            (x.astype("complex128") * count * 1j / count).imag,
        ]

    x = hl.ones(count, dtype)
    for run in (ones, hl.jit(ones)):
        assert [np.unique(y).tolist() for y in run(x)] == [[1]] * 14
    assert hl.jit(lambda: hl.ones(count, dtype).mean())() == 1


def test_a_reciprocal_or_a_product_of_divisors_does_not_leave_the_range():
    x = np.float32([3e38, 1.5e38])
    found = hl.jit(lambda x, y: (x / 3e38, x / x[0], x / y / y))(x, np.float32([1e20, 1e20]))
    np.testing.assert_allclose(found, [[1, 0.5], [1, 0.5], [0.03, 0.015]], rtol=1e-6)


@pytest.mark.parametrize("dtype", ["int32", "uint8", "int64"])
def test_an_integer_divisor_may_fold_to_zero(dtype):
    def divide(xp, x):
        seven, none = xp.full((), 7, dtype), xp.full((), 0, dtype)
        some = xp.arange(3, dtype=dtype)
        size = xp.asarray(x.shape[0]).astype(dtype)
        pairs = (seven, none), (seven, some), (seven, size - 3), (size + none * x, none), (x, x)
        return [y for a, b in pairs for y in (a // b, a % b)]

    def function(x):
        return divide(hl, x)

    x = np.array([9, 0, 4], dtype)
    with np.errstate(divide="ignore"):
        expected = divide(np, x)
    symbolic = hl.export(function, f"{dtypes.NAMES[x.dtype]}[n]")
    for run in (hl.jit(function), hl.load(symbolic), hl.load(symbolic, buckets=True)):
        for found, wanted in zip(run(x), expected, strict=True):
            np.testing.assert_array_equal(found, wanted, strict=True)


@pytest.mark.parametrize("size", ["2", "?"])
def test_another_producer_may_divide_constants_by_zero(size, tmp_path):
    (path := tmp_path / "zero.mlir").write_text(
        f"""func.func @main(%x: tensor<{size}xi32>) -> (tensor<2xi32>, tensor<2xi32>) {{
          %a = stablehlo.constant dense<[7, 9]> : tensor<2xi32>
          %b = stablehlo.constant dense<[0, 2]> : tensor<2xi32>
          %q = stablehlo.divide %a, %b : tensor<2xi32>
          %r = stablehlo.remainder %a, %b : tensor<2xi32>
          return %q, %r : tensor<2xi32>, tensor<2xi32>
        }}"""
    )
    # StableHLO leaves it open. In XLA, x / 0 is -1 and x % 0 is x.
    for source in (path, hl.from_stablehlo(path)):
        assert [y.tolist() for y in hl.load(source)(np.int32([1, 2]))] == [[-1, 4], [7, 1]]


def test_a_quotient_of_two_sizes_is_still_a_size():
    artifact = hl.export(lambda x, y: hl.arange(x.shape[0] // y.shape[0]), "f32[n]", "f32[m]")
    assert hl.load(artifact)(np.ones(7, np.float32), np.ones(2, np.float32)).tolist() == [0, 1, 2]
