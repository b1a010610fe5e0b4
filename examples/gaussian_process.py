"""Fits a Gaussian process by gradient descent, and predicts with it.

One artifact holds the whole fit and the prediction, for any number of points. It runs here on
every device of the machine, each with its own Cholesky kernel.

    python examples/gaussian_process.py --out out
"""

import argparse
import math
from pathlib import Path

import numpy as np

import hostler as hl

STEPS = 300
STEP_SIZE = 0.1


def covariance(logs, a, b):
    """The squared exponential. `logs` has the logarithms of the length, the scale and the noise."""
    distances = (a[:, None] - b[None, :]) / hl.exp(logs[0])
    return hl.exp(2 * logs[1] - distances**2 / 2)


def factor(logs, x):
    noise = hl.exp(2 * logs[2]) * hl.eye(x.shape[0], dtype=x.dtype)
    return hl.linalg.cholesky(covariance(logs, x, x) + noise)


def surprise(logs, x, y):
    """Minus the log marginal likelihood, per point."""
    lower = factor(logs, x)
    white = hl.linalg.solve_triangular(lower, y, lower=True)
    return hl.mean(white**2 / 2 + hl.log(hl.linalg.diagonal(lower))) + math.log(2 * math.pi) / 2


def fit(x, y):
    def descend(_, state):
        logs, velocity = state
        velocity = 0.9 * velocity - STEP_SIZE * hl.grad(surprise)(logs, x, y)
        return logs + velocity, velocity

    return hl.fori_loop(0, STEPS, descend, (hl.zeros(3, dtype=x.dtype),) * 2)[0]


def predict(logs, x, y, queries):
    """The mean and the standard deviation of the function at the queries."""
    lower = factor(logs, x)
    weights = hl.linalg.solve_triangular(lower, covariance(logs, x, queries), lower=True)
    mean = hl.linalg.solve_triangular(lower, y, lower=True) @ weights
    return mean, hl.sqrt(hl.exp(2 * logs[1]) - hl.sum(weights**2, axis=0))


def measurements(count=120):
    rng = np.random.default_rng(0)
    x = rng.uniform(-4, 4, count)
    return x, np.sin(2 * x) + 0.1 * rng.normal(size=count)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("out"), help="where the artifact goes")
    path = parser.parse_args(arguments).out / "gaussian_process.hostler"
    path.parent.mkdir(parents=True, exist_ok=True)

    def fit_and_predict(x, y, queries):
        logs = fit(x, y)
        return logs, *predict(logs, x, y, queries)

    hl.export(fit_and_predict, "f64[n]", "f64[n]", "f64[m]").save(path)
    queries, results = np.linspace(-3, 3, 50), {}
    for device in hl.devices("all"):
        results[device] = hl.load(path, device=device)(*measurements(), queries)
        logs, mean, _ = map(np.asarray, results[device])
        error = np.abs(mean - np.sin(2 * queries)).max()
        print("{}: length {:.3f}, scale {:.3f}, noise {:.3f}".format(device, *np.exp(logs)), end="")
        print(f"; the mean is within {error:.3f} of the true function")
    print(f"saved {path}")
    return results


if __name__ == "__main__":
    main()
