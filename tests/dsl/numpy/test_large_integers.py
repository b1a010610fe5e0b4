"""Integers that float32 cannot hold. The results are NumPy's, rounded once to the usual dtype."""

import numpy as np
import pytest

import hostler as hl

TIMES = np.array([1700000001, 1700000003, 1700000060])

FUNCTIONS = {
    "spread": lambda xp, t: (xp.std(t), xp.var(t, ddof=1), xp.std(t, where=t < TIMES[2])),
    "means": lambda xp, t: (xp.mean(t), xp.nanmean(t), xp.average(t, weights=t - TIMES[0] + 1)),
    "ranks": lambda xp, t: (xp.median(t), xp.quantile(t, 0.3)),
    "searchsorted": lambda xp, t: [
        xp.searchsorted(t, x) for x in (1700000030.0, [1700000002.5], np.float32(1.7e9))
    ],
    "searchsorted in floats": lambda xp, t: xp.searchsorted(np.float32([1.7e9, 2e9]), t),
    "isin": lambda xp, t: (xp.isin(t, [1700000003.0]), xp.isin(t, 1700000001.0 + np.arange(40))),
    "interp": lambda xp, t: [
        xp.interp(x, t, [0.0, 2.0, 59.0]) for x in (1700000030.0, [1700000002.5], t + 1)
    ],
    "comparisons": lambda xp, t: (
        t > 1700000002.5,
        t == np.float32(1.7e9),
        xp.equal(1700000001, 1.7e9),
        xp.less_equal(1700000003.0, t),
        t != [1700000001.0, 0.0, 1700000061.0],
    ),
    "closeness": lambda xp, t: (
        xp.isclose(t, 1700000002, rtol=0, atol=1),
        xp.allclose(t, [1700000001.0] * 3, rtol=0),
        xp.array_equal(t, np.float32(TIMES)),
    ),
    "arithmetic": lambda xp, t: (
        t - 1.7e9,
        -1.7e9 + t,
        t % 60.0,
        xp.fmod(t, 7.0),
        t // 1700000002.0,
    ),
    "division": lambda xp, t: (t / 3, t / t[::-1], 7 / t),
    "diff": lambda xp, t: xp.diff(t, prepend=1700000000.0),
    "pad": lambda xp, t: xp.pad(t, 1, "mean"),
    "linspace": lambda xp, t: xp.linspace(t[0], t[2], 5, dtype=t.dtype),
    "arange": lambda xp, t: xp.arange(1700000001.0, 1700000007, 2.0, dtype=t.dtype),
}


@pytest.mark.parametrize("dtype", ["int64", "int32"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_large_integers_are_not_rounded_on_the_way(name, dtype):
    def function(t):
        return FUNCTIONS[name](hl, t)

    times = TIMES.astype(dtype)
    expected = hl.tree.leaves(FUNCTIONS[name](np, times))
    for run in (function, hl.jit(function), hl.load(hl.export(function, times))):
        for found, wanted in zip(hl.tree.leaves(run(hl.asarray(times))), expected, strict=True):
            is_float = np.asarray(wanted).dtype.kind == "f"
            np.testing.assert_array_equal(found, np.float32(wanted) if is_float else wanted)
            assert (found.dtype == hl.float32) == is_float


def test_large_integers_cancel_exactly():
    x = np.array([2**30 + 1, -(2**30)], "int32")
    results = hl.mean(x), hl.median(x), hl.average(x, weights=[1.0, 1.0]), hl.linspace(*x, 3)[1]
    assert [float(y) for y in results] == [0.5] * 4


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_the_spread_of_integers_beyond_float64(dtype):
    offsets, info = np.array([1, 3, 60]), np.iinfo(dtype)
    assert float(hl.std((2**62 + offsets).astype(dtype))) == pytest.approx(offsets.std())
    assert float(hl.std(np.array([info.min, info.max], dtype))) == pytest.approx(2.0**63)


def test_integers_are_not_rounded_to_a_narrow_float_that_they_meet():
    assert not hl.equal(np.int16(257), hl.asarray(256, hl.bfloat16))
    assert float(hl.divide(np.float16(1000), np.int32(100_000))) == np.float16(0.01)
