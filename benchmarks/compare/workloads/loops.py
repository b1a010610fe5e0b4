"""Loops of many small steps."""

import numpy as np

from benchmarks.compare.workload import COMMAND_BUFFERS, Program, Workload, normals


def elman(kit, quick):
    batch, steps, width = (2, 20, 8) if quick else (64, 512, 512)
    xp, draw = kit.xp, normals()
    cell = kit.region(lambda gate, hidden, w, b: xp.tanh(gate + hidden @ w.T + b))

    def states(gates, w, b):
        def step(hidden, gate):
            hidden = cell(gate, hidden, w, b)
            return hidden, hidden

        return kit.scan(step, xp.zeros_like(gates[0]), gates)[1]

    inputs = [draw(steps, batch, width), draw(width, width, scale=width**-0.5), draw(width)]
    return Program(kit.vjp(states), (inputs, draw(steps, batch, width)))


def until_small(kit, quick):
    """A unit vector is turned and shrunk by 1% until it is short, which takes `steps` steps."""
    steps, size = (10, 8) if quick else (1000, 256)
    rotation = np.linalg.qr(normals()(size, size))[0]
    goes_on = kit.region(lambda x: (x * x).sum() > 0.99 ** (2 * steps - 1))
    step = kit.region(lambda x, rotation: 0.99 * (rotation @ x))
    return Program(
        lambda x, rotation: [kit.while_loop(goes_on, lambda x: step(x, rotation), x)],
        (np.full(size, size**-0.5, np.float32), rotation),
    )


WORKLOADS = [
    Workload(
        "elman",
        "Elman RNN gradient, 64×512×512",
        elman,
        ("gpu", "cpu"),
        {"jax+unroll": {"unroll": 16}},
    ),
    Workload(
        "while",
        "Data-dependent while, 1,000 steps",
        until_small,
        ("gpu",),
        {"jax+command-buffers": {"xla": COMMAND_BUFFERS}},
    ),
]
