"""The layers of `hl.nn` against JAX, compiled, in float32, on the default device.

    python benchmarks/nn.py [WORD]       only the cases whose name holds WORD

Prints the best milliseconds of a call. The two take turns, so that noise falls on both.
"""

import sys
import time

import jax
import jax.numpy as jnp
import numpy as np

import hostler as hl

jax.config.update("jax_default_matmul_precision", "highest")


def max_pool(window, stride, padding):
    ends = [(0, 0)] * 2 + [(padding, padding)] * 2
    sizes = (1, 1, window, window), (1, 1, stride, stride)
    return (
        lambda x: hl.nn.max_pool(x, window, stride, padding),
        lambda x: jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, *sizes, ends),
    )


def conv(stride):
    return (
        lambda x, w: hl.nn.conv(x, w / 24, stride, 1),
        lambda x, w: jax.lax.conv(x, w / 24, (stride, stride), [(1, 1)] * 2),
    )


def attention(causal):
    return (
        lambda *xs: hl.nn.attention(*xs, causal=causal),
        lambda *xs: jax.nn.dot_product_attention(*xs, is_causal=causal),
    )


def jax_elman(gates, weight):
    def step(hidden, row):
        return (jnp.tanh(row + hidden @ weight.T),) * 2

    return jax.lax.scan(step, jnp.zeros_like(gates[:, 0]), gates.swapaxes(0, 1))[1].swapaxes(0, 1)


LINEAR = (
    lambda x, w, b: hl.nn.linear(x, w, b, "gelu_tanh"),
    lambda x, w, b: jax.nn.gelu(x @ w + b),
)
ELMAN = (lambda x, w: hl.nn.rnn_scan(x, w / 32), lambda x, w: jax_elman(x, w / 32))
IMAGES = (16, 64, 56, 56)
CASES = {
    "max_pool 2x2": (*max_pool(2, 2, 0), [IMAGES]),
    "max_pool 4x4": (*max_pool(4, 4, 0), [IMAGES]),
    "max_pool 3x3, stride 2": (*max_pool(3, 2, 1), [IMAGES]),
    "conv 3x3": (*conv(1), [(8, 64, 28, 28), (64, 64, 3, 3)]),
    "conv 3x3, stride 2": (*conv(2), [(8, 64, 28, 28), (128, 64, 3, 3)]),
    "linear with gelu": (*LINEAR, [(2048, 256), (256, 1024), (1024,)]),
    "softmax": (hl.nn.softmax, jax.nn.softmax, [(2048, 1024)]),
    "attention, 1 query": (*attention(False), [(1, 1, 12, 64), *[(1, 512, 12, 64)] * 2]),
    "attention, causal, 256": (*attention(True), [(2, 256, 12, 64)] * 3),
    "attention, causal, 2048": (*attention(True), [(1, 2048, 2, 64)] * 3),
    "rnn_scan": (*ELMAN, [(32, 128, 256), (256, 256)]),
}


def race(ours, theirs, inputs):
    """The best milliseconds of each, once their results are seen to agree."""
    runs = [
        (hl.jit(ours), [*map(hl.asarray, inputs)]),
        (jax.jit(theirs), [*map(jnp.array, inputs)]),
    ]
    results = [[np.asarray(y) for y in run(*xs)] for run, xs in runs]
    for actual, expected in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())
    times = [[], []]
    while len(times[0]) < 5 or sum(map(sum, times)) < 600:
        for (run, xs), own in zip(runs, times, strict=True):
            start = time.perf_counter()
            for result in run(*xs):
                result.block_until_ready()
            own.append((time.perf_counter() - start) * 1000)
    return [min(own) for own in times]


def compare(ours, theirs, shapes):
    rng = np.random.default_rng(0)
    inputs = [rng.standard_normal(shape, np.float32) for shape in shapes]
    cotangent = rng.standard_normal(jax.eval_shape(theirs, *inputs).shape, np.float32)
    yield race(lambda *xs: [ours(*xs)], lambda *xs: [theirs(*xs)], inputs)
    yield race(
        lambda ct, *xs: hl.vjp(ours, *xs)[1](ct),
        lambda ct, *xs: jax.vjp(theirs, *xs)[1](ct),
        [cotangent, *inputs],
    )


def main():
    print(f"on {hl.devices()[0].kind}, JAX {jax.__version__}")
    print(f"{'ms':26}{'value':>9}{'JAX':>9}{'ratio':>7}{'gradient':>9}{'JAX':>9}{'ratio':>7}")
    for name, case in CASES.items():
        if "".join(sys.argv[1:]) in name:
            cells = (f"{a:9.2f}{b:9.2f}{b / a:7.2f}" for a, b in compare(*case))
            print(f"{name:26}{''.join(cells)}")


if __name__ == "__main__":
    main()
