"""Each expression runs on NumPy, and on hostler: eagerly, differentiated, batched and exported.

It gets the namespace, x of the shape (n, 4) and y of the shape (n, 3, 4), both float64.
"""

import functools
import types

import numpy as np
import pytest
import scipy.fft
import scipy.ndimage
import scipy.special

import hostler as hl


def scatter_add(x, axis, indices, source):
    result = x.copy()
    for position in np.ndindex(indices.shape):
        result[(*position[:axis], indices[position], *position[axis + 1 :])] += source[position]
    return result


def index_add(x, axis, indices, source):
    result = x.copy()
    np.add.at(result, (*[slice(None)] * axis, indices), source)
    return result


def associative_scan(fn, elems, reverse=False):
    rows = list(zip(*elems, strict=True))[:: -1 if reverse else 1]
    prefixes = [functools.reduce(fn, rows[: n + 1]) for n in range(len(rows))]
    return tuple(map(np.stack, zip(*prefixes[:: -1 if reverse else 1], strict=True)))


def by_segment(ufunc, identity):
    def reduce(data, ids, count):
        return np.stack([ufunc.reduce(data[ids == k], initial=identity) for k in range(count)])

    return reduce


def affine(a, b):
    return a[0] * b[0], a[1] * b[0] + b[1]


NUMPY = types.SimpleNamespace(
    **{name: getattr(np, name) for name in np.__all__ if name != "fft"},
    fft=types.SimpleNamespace(**vars(scipy.fft) | vars(np.fft)),
    segment_sum=by_segment(np.add, 0),
    segment_max=by_segment(np.maximum, -np.inf),
    segment_min=by_segment(np.minimum, np.inf),
    map_coordinates=lambda x, at, order, *rest: scipy.ndimage.map_coordinates(
        x, at, None, order, *rest
    ),
    erf=scipy.special.erf,
    erfc=scipy.special.erfc,
    erfinv=scipy.special.erfinv,
    rsqrt=lambda x: 1 / np.sqrt(x),
    cummax=np.maximum.accumulate,
    cummin=np.minimum.accumulate,
    narrow=lambda x, axis, start, length: np.take(x, np.arange(length) + start, axis),
    index_select=lambda x, axis, indices: np.take(x, indices, axis),
    index_add=index_add,
    scatter_add=scatter_add,
    associative_scan=associative_scan,
)

GROUPS = {
    "elementwise": """
        x // y[:, 0], x % y[:, 0], xp.fmod(x, y[:, 0]), 2.5 % x, divmod(x, 0.7)[1]
        x**2, x**-3, x**0, x**11, abs(x) ** 0.3, 2**x, xp.power(abs(x), y[:, 1]), +x
        xp.hypot(x, y[:, 0]), xp.hypot(0.0, x), xp.logaddexp(x, y[:, 0]), xp.logaddexp(x, x)
        xp.copysign(x, y[:, 0]), xp.signbit(x), xp.arctan2(x, y[:, 0]), xp.reciprocal(x)
        xp.log2(abs(x)), xp.log10(abs(x)), xp.exp2(x), xp.rsqrt(abs(x)), xp.arcsin(x / 3)
        xp.sinc(x), xp.sinc(x / 200), xp.deg2rad(x), xp.rad2deg(x), xp.angle(x + 1j * y[:, 0])
        xp.erf(x), xp.erfc(x), xp.erfinv(x / 3), xp.trunc(x), xp.round(x), x.round(1)
        xp.clip(x, -1, 1), x.clip(y[:, 0]), xp.clip(x, None, y[:, 0]), xp.nan_to_num(x)
        xp.where(x > 0, x, 2), (x > 0) * (x < 1), (x > 1) + (x < 0), xp.logical_xor(x, x > 0)
        xp.isclose(x, x + y[:, 0] * 1e-5), (x * 1j + 1).conj().imag
    """,
    "manipulation": """
        x.reshape(-1, 2), y.reshape((-1,)), y.flatten(), y.T, y.mT, y.transpose(1, 0, 2), x.copy()
        xp.moveaxis(y, (0, 1), (2, 0)), y.swapaxes(0, 2), xp.expand_dims(x, (0, -1))
        x[:, None].squeeze(1), xp.atleast_2d(x[:, 0]), xp.broadcast_to(x[:, None], y.shape)
        xp.concatenate([x, y[:, 0]], 1), xp.concat([x, y], axis=None), xp.stack([x, x * x], -1)
        xp.vstack([x, x[0]]), xp.hstack([x, x]), xp.column_stack([x, x[:, 0]]), xp.append(x, y)
        *xp.split(x, 2, 1), *xp.split(x, [1, -1]), *xp.array_split(x, 3, 1), *xp.unstack(y, axis=1)
        xp.flip(y), xp.flip(y, 1), xp.roll(x, 5), xp.roll(y, (1, -1), (0, 2)), xp.tile(x, (2, 1, 2))
        xp.repeat(x, 2), xp.repeat(x, [1, 0, 3, 2], 1), xp.tril(y), xp.triu(x, 1)
        xp.diag(x[:, 0], -1), xp.diag(x, 1), xp.diagonal(y, -1, 1, 2), *xp.meshgrid(x[0], x[:, 0])
        xp.linspace(x[0], x[-1] + 1, 5), xp.full_like(y, x[0, 0]), xp.asarray([x[0, 0], 1.0])
    """,
    "padding": """
        xp.pad(x, 1), xp.pad(x, (1, 2), constant_values=((1, 2), (x[0, 0], 4)))
        xp.pad(x, ((1, 2), (0, 9)), "edge"), xp.pad(x, (7, 9), "reflect"), xp.pad(x, 8, "wrap")
        xp.pad(x, (9, 7), "symmetric"), xp.pad(x, 1, "mean"), xp.pad(x, [[1], [2]], "maximum")
    """,
    "reductions": """
        y.sum(0), y.prod((1, 2)), y.mean(-1, keepdims=True), y.max(1), y.min(), (y > 0).sum()
        y.var(1), y.std((0, 2), ddof=1), xp.var(y + 1j * y**2, axis=0), y.argmax(), y.argmin(0)
        (y > 0).all(1), (y > 0).any(), xp.count_nonzero(y > 0, axis=0), xp.max(y, 0, initial=1.0)
        xp.sum(y, 1, where=y > 0), xp.mean(y, where=y > -1), xp.average(x, 1, weights=x[0] ** 2)
        xp.nansum(xp.where(y > 1, xp.nan, y), 0), xp.nanmean(xp.where(y > 1, xp.nan, y))
        xp.nanmax(xp.where(y > 1, xp.nan, y)), xp.allclose(x, x + 1e-12), xp.array_equal(x, -x)
    """,
    "scans": """
        y.cumsum(), y.cumsum(0), xp.cumulative_sum(y, axis=1, include_initial=True), x.cumprod(0)
        xp.cumulative_prod(x, axis=1, include_initial=True), xp.cummax(x, 0), xp.cummin(y, 2)
        xp.diff(x, axis=0), xp.diff(y, 2, prepend=1.0, append=y), xp.diff(x > 0)
        *xp.associative_scan(affine, (x, y[:, 0])), *xp.associative_scan(affine, (x, x), True)
    """,
    "products": """
        y @ x[0], x[0] @ y.mT, y @ x.T, y[0] @ y.mT, y[:, None] @ y.mT[None], y @ y.mT
        xp.dot(y, y.mT), x.dot(2.0), xp.inner(x, y), xp.vdot(x, x * 1j), xp.outer(x, x[0])
        xp.tensordot(y, y[0]), xp.tensordot(x, y, ([0, 1], [0, 2])), xp.vecdot(y, x[:, None] + 1j)
        xp.cross(y, y[:1] ** 2, axis=1), xp.kron(x, y[0, 0]), (x > 1) @ (x > 1).T
        xp.einsum("ab,acb->ca", x, y), xp.einsum("ba", x), xp.einsum("...i,...i", x[:, None], y)
        xp.einsum("aii->ai", y[..., :3]), xp.einsum("ii", x.T @ x), xp.einsum("a b, c d -> ", x, x)
        xp.einsum("ab,acd,eb,efd->fc", x, y, x, y), xp.einsum("ij,ij,ij->j", x, x[:, :1], x)
        xp.einsum(x, [0, 1], y, [0, ..., 1], [..., 0]), xp.einsum(",a...->...a", 2.0, y)
    """,
    "sorting": """
        xp.sort(y), xp.sort(y, 0), xp.sort(x, None), xp.argsort(x, 0), xp.sort(x + 1j * y[:, 0])
        xp.median(y, 0), xp.median(y), xp.quantile(y, [0, 0.3, 1], (0, 2), keepdims=True)
        xp.searchsorted(xp.sort(y, None), x), xp.searchsorted(x[0], y, "right", xp.argsort(x[0]))
        xp.isin(xp.round(x * 4), xp.round(y * 4)), xp.isin(xp.round(x), [0, 2], invert=True)
        xp.interp(y, xp.sort(x[0]), x[-1]), xp.interp(y, xp.sort(x[:, 0]), x[:, 1], 5.0, 6.0)
    """,
    "indexing": """
        x[1:], x[:-1], x[::-1], x[-2::-2, 1], x[2:] - 2 * x[1:-1] + x[:-2], x[-2:], x[:100:3]
        y[0], y[-1, :, None, 1], y[:, [2, 0, 0]], y[:, [[0], [1]], [1, 3]], y[[0, -1], :, 1]
        y[xp.arange(y.shape[0]), x[:, :3].argmax(1)], y[..., [True, False, True, True]]
        x[x[:, 0].argmax()], xp.arange(16.0)[: x.shape[0]] * x.T, y[: x.shape[0] - 1]
        xp.take(y, [5, -1]), xp.take(y, [[1, 0]], 1), xp.take_along_axis(y, xp.argsort(y[:, :1]), 2)
        xp.narrow(y, 2, 1, 2), xp.narrow(x, 1, x[0, :2].argmax(), 3), xp.index_select(y, 1, [2, 2])
        xp.index_add(y, 2, [1, 1, 0], y[..., 1:] ** 2), xp.scatter_add(x, 1, x.argsort() // 2, x**2)
    """,
    "statistics": """
        xp.cov(y.reshape(-1, 2), rowvar=False), xp.cov(x[0] + 1j, x[:1] ** 2, ddof=2)
        xp.cov(y[0], aweights=x[0] ** 2, fweights=[1, 2, 0, 3]), xp.cov(x.ravel(), bias=True)
        xp.corrcoef(y[0], x[0]), xp.ptp(y, 1), xp.digitize(x, [1.0, 0.0, -0.5])
        *xp.histogram(y, 5), *xp.histogram(y, [-1, 0, 0.1, 3], weights=y * y, density=True)
        xp.percentile(y, [10, 75], 2), xp.percentile(y, 37, method="midpoint")
        xp.segment_sum(y, x.argmax(1) - 1, 2), xp.select([x > 1, x > 0], [x, y[:, 0]], 0.1)
        xp.segment_max(x, x.argsort(), 3), xp.segment_min(x.T, xp.asarray([1, 0, 1, 7]), 2)
    """,
    "sampled": """
        *xp.gradient(y, 0.1, axis=(1, 2)), xp.gradient(x.ravel(), x.ravel() ** 3, edge_order=2)
        xp.trapezoid(y, x[:, 0], axis=0), xp.trapezoid(y, dx=0.1), xp.trapezoid(y, y**2, axis=1)
        xp.convolve(x[:, 0], x[0]), xp.convolve(x[0], x[:, 0] * 1j + 1, "valid")
        xp.convolve(x[:, 0], y[0, 0], "same"), xp.correlate(x[:, 0], x[0] + 1j, "same")
        xp.map_coordinates(y[0], [x, 2 * y[:, 0]], 1, "mirror")
        xp.map_coordinates(x, [y[:, 0], y[:, 1]], 1, "grid-constant", 0.1)
        xp.fft.dct(y, axis=1), xp.fft.idctn(y + 1j * y**2, s=(2, 5), norm="ortho")
    """,
    "polynomials": """
        xp.polyval(x[0], y), xp.polyval(x, y[0]), xp.vander(x[0], 3), xp.vander(x[:, 0], None, True)
        *xp.polyfit(x.ravel(), y.reshape(-1, 3), 2, w=x.ravel() + 3, cov=True)
        xp.logspace(x[0], 1, 3, base=2, axis=1), xp.geomspace(-1 - x[0] ** 2, -0.1, 4)
        (x @ x.T)[xp.triu_indices(x.shape[0], 1)], x[xp.tril_indices(x.shape[0], -2, 4)]
    """,
    "fft": """
        xp.fft.fft(x, 3), xp.fft.ifft(x, 6, norm="ortho"), xp.fft.rfft(y, axis=1, norm="forward")
        xp.fft.irfft(x + 1j * y[:, 0]), xp.fft.hfft(x + 1j, 5), xp.fft.ihfft(x), xp.fft.fft(x, 4, 0)
        xp.fft.fftn(y, (2, 5), (2, 1)), xp.fft.irfft2(y + 1j * y**2, (3, 5), norm="ortho")
        xp.fft.rfftn(y.reshape(-1, 3, 2, 1, 2), axes=(1, 2, 3, 4)), xp.fft.fftshift(y)
        xp.fft.ifftshift(y, 1), xp.fft.fftfreq(5, x[0, 0], **F64), xp.fft.rfftfreq(6, **F64)
    """,
}


def evaluate(group, xp, x, y):
    """The results of a group, by line and position."""
    scope = {"xp": xp, "x": x, "y": y, "affine": affine}
    scope["F64"] = {"dtype": hl.float64} if xp is hl else {}
    return {
        f"result {number} of {line.strip()}": result
        for line in GROUPS[group].strip().splitlines()
        for number, result in enumerate(eval(f"({line},)", scope))
    }


def inputs(rng, n=5):
    return rng.uniform(-2, 2, (n, 4)), rng.uniform(-2, 2, (n, 3, 4))


def assert_agree(actual, expected, tolerance=1e-12):
    assert actual.keys() == expected.keys()
    for name, wanted in expected.items():
        given = np.asarray(actual[name])
        assert (given.shape, given.dtype.kind) == (
            np.shape(wanted),
            np.asarray(wanted).dtype.kind,
        ), name
        np.testing.assert_allclose(given, wanted, tolerance, tolerance, err_msg=name)


def inexact(results):
    return {name: x for name, x in results.items() if hl.result_type(x).kind in "fc"}


@pytest.mark.parametrize("group", GROUPS)
def test_eager_results_are_numpys(group, rng):
    x, y = inputs(rng)
    assert_agree(evaluate(group, hl, hl.asarray(x), hl.asarray(y)), evaluate(group, NUMPY, x, y))


@pytest.mark.slow
@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.sampled
def test_batched_results_are_numpys_lane_by_lane(group, rng):
    lanes = [inputs(rng), inputs(rng)]
    batched = hl.jit(hl.vmap(functools.partial(evaluate, group, hl)))
    results = batched(*map(np.stack, zip(*lanes, strict=True)))
    for lane, (x, y) in enumerate(lanes):
        own = {name: np.asarray(result)[lane] for name, result in results.items()}
        assert_agree(own, evaluate(group, NUMPY, x, y))


@pytest.mark.slow
@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.sampled
def test_one_artifact_gives_numpys_results_at_each_size(group, rng):
    artifact = hl.export(functools.partial(evaluate, group, hl), "f64[n,4]", "f64[n,3,4]")
    model = hl.load(artifact)
    for n in (1, 6):
        x, y = inputs(rng, n)
        assert_agree(model(x, y), evaluate(group, NUMPY, x, y))


@pytest.mark.slow
@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.sampled
def test_both_derivative_modes_match_finite_differences(group, rng):
    point, direction, step = inputs(rng), inputs(rng), 1e-6
    ahead, behind = (
        inexact(evaluate(group, NUMPY, *(p + s * d for p, d in zip(point, direction, strict=True))))
        for s in (step, -step)
    )
    slopes = {name: (ahead[name] - behind[name]) / (2 * step) for name in ahead}
    weights = {name: rng.normal(size=np.shape(slope)) for name, slope in slopes.items()}

    def function(x, y):
        return inexact(evaluate(group, hl, x, y))

    def weighted(x, y):
        return sum((result * weights[name]).sum().real for name, result in function(x, y).items())

    tangents, gradient = hl.jit(
        lambda p, d: (hl.jvp(function, p, d)[1], hl.grad(weighted, (0, 1))(*p))
    )(point, direction)
    assert_agree(tangents, slopes, 1e-6)
    forward = sum((np.asarray(t) * weights[name]).sum().real for name, t in tangents.items())
    reverse = sum((np.asarray(g) * d).sum() for g, d in zip(gradient, direction, strict=True))
    assert reverse == pytest.approx(forward, rel=1e-11)
