import subprocess
import sys

import numpy as np
import pytest
import scipy.integrate
import scipy.optimize
import scipy.stats

import hostler as hl
from examples import gaussian_process, ode_fit


def scipy_loss(rates, observed):
    def change(_, y):
        return y * [rates[0] - rates[1] * y[1], rates[3] * y[0] - rates[2]]

    span, tight = ode_fit.TIMES[[0, -1]], {"rtol": 1e-12, "atol": 1e-12, "method": "DOP853"}
    solved = scipy.integrate.solve_ivp(
        change, span, ode_fit.START, t_eval=ode_fit.TIMES[1:], **tight
    )
    return np.mean((np.log(solved.y.T) - np.log(observed)) ** 2)


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ode")
    return folder, ode_fit.main(["--out", str(folder)])


def test_the_ode_fit_finds_the_true_rates(fitted):
    np.testing.assert_allclose(fitted[1], ode_fit.TRUE_RATES, rtol=0.01)


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_the_exported_ode_gradient_matches_scipy_in_a_fresh_process(fitted, device, request):
    if device == "gpu":
        request.getfixturevalue("gpu")
    folder, observed = fitted[0], ode_fit.observations()
    np.savez(folder / "in.npz", rates=ode_fit.FIRST_GUESS, observed=observed)
    command = ["run", "ode_gradient.hostler", "in.npz", "-o", "out.npz", "--device", device]
    subprocess.run([sys.executable, "-m", "hostler", *command], cwd=folder, check=True)
    value, gradient = np.load(folder / "out.npz").values()
    assert value == pytest.approx(scipy_loss(ode_fit.FIRST_GUESS, observed), rel=1e-5)
    differences = scipy.optimize.approx_fprime(ode_fit.FIRST_GUESS, scipy_loss, 1e-7, observed)
    np.testing.assert_allclose(gradient, differences, rtol=1e-4)


def test_the_gaussian_process_reaches_scipys_optimum_on_every_device(tmp_path):
    x, y = gaussian_process.measurements()

    def surprise(logs):
        length, scale, noise = np.exp(logs)
        matrix = scale**2 * np.exp(-(((x[:, None] - x) / length) ** 2) / 2) + noise**2 * np.eye(
            len(x)
        )
        return -scipy.stats.multivariate_normal.logpdf(y, cov=matrix) / len(x)

    best = scipy.optimize.minimize(surprise, [0, 0, -2])
    results = gaussian_process.main(["--out", str(tmp_path)])
    assert list(results) == hl.devices("all")
    for logs, mean, deviation in results.values():
        np.testing.assert_allclose(logs, best.x, atol=5e-3)
        assert np.all(np.abs(mean - np.sin(2 * np.linspace(-3, 3, 50))) < 4 * np.asarray(deviation))
