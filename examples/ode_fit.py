"""Fits a predator-prey model to noisy counts, through an adaptive ODE solver.

The solver is a `while_loop` whose number of steps depends on the parameters. Its gradient needs no
bound on that number, and is saved as an artifact that runs without this file.

    python examples/ode_fit.py --out out
"""

import argparse
from pathlib import Path

import numpy as np
import scipy.optimize

import hostler as hl

TRUE_RATES = np.array([1.1, 0.4, 0.4, 0.1])
FIRST_GUESS = np.array([0.9, 0.3, 0.5, 0.12])
START = np.array([10.0, 4.0])
TIMES = np.linspace(0, 8, 17)
TOLERANCE = 1e-8


def change(rates, counts):
    prey, predators = counts
    birth, eaten, death, fed = rates
    return hl.stack([prey * (birth - eaten * predators), predators * (fed * prey - death)])


def advance(rates, counts, start, stop):
    """The counts at `stop`, by Bogacki and Shampine's embedded pair of orders 3 and 2."""

    def attempt(state):
        time, y, wanted = state
        step = hl.minimum(wanted, stop - time)
        k1 = change(rates, y)
        k2 = change(rates, y + step / 2 * k1)
        k3 = change(rates, y + 3 * step / 4 * k2)
        after = y + step * (2 * k1 + 3 * k2 + 4 * k3) / 9
        estimate = step * (-5 * k1 / 72 + k2 / 12 + k3 / 9 - change(rates, after) / 8)
        # The choice of steps is the solver's affair, and no part of the solution's derivative.
        error = hl.stop_gradient(hl.max(hl.abs(estimate) / (1 + hl.abs(y)))) / TOLERANCE
        growth = hl.clip(0.9 * error ** (-1 / 3), 0.2, 5)
        return (
            hl.where(error <= 1, time + step, time),
            hl.where(error <= 1, after, y),
            step * growth,
        )

    return hl.while_loop(lambda state: state[0] < stop, attempt, (start, counts, 0.01))[1]


def solve(rates):
    def observe(counts, span):
        counts = advance(rates, counts, *span)
        return counts, counts

    return hl.scan(observe, START, (TIMES[:-1], TIMES[1:]))[1]


def loss(rates, observed):
    return hl.mean((hl.log(solve(rates)) - hl.log(observed)) ** 2)


def observations():
    noise = np.random.default_rng(0).normal(scale=0.01, size=(len(TIMES) - 1, 2))
    return np.asarray(hl.jit(solve)(TRUE_RATES)) * np.exp(noise)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("out"), help="where the artifact goes")
    path = parser.parse_args(arguments).out / "ode_gradient.hostler"
    path.parent.mkdir(parents=True, exist_ok=True)
    observed = observations()
    hl.export(hl.value_and_grad(loss), FIRST_GUESS, observed).save(path)
    model = hl.load(path)

    def objective(rates):
        value, gradient = model(rates, observed)
        return float(value), np.asarray(gradient)

    differences = scipy.optimize.approx_fprime(FIRST_GUESS, lambda rates: objective(rates)[0])
    print("gradient          ", objective(FIRST_GUESS)[1])
    print("finite differences", differences)
    bounds = np.outer(FIRST_GUESS, [0.6, 1.6])
    fit = scipy.optimize.minimize(objective, FIRST_GUESS, jac=True, bounds=bounds)
    print(f"fitted {fit.x.round(3)} in {fit.nit} steps; the true rates are {TRUE_RATES}")
    print(f"saved {path}")
    return fit.x


if __name__ == "__main__":
    main()
