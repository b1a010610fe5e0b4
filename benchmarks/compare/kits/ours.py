"""hostler. Every program runs from an artifact that was saved to a file and loaded again."""

import tempfile
from pathlib import Path

import numpy as np

import hostler as hl


class Kit:
    xp = hl
    channels_last = False
    scan = staticmethod(hl.scan)
    while_loop = staticmethod(hl.while_loop)
    tree_map = staticmethod(hl.tree.map)

    def __init__(self, library, device, precision):
        self.library, self.device = library, device
        self._device = hl.devices(device)[0]

    def put(self, tree):
        return hl.tree.map(lambda x: hl.asarray(x, device=self._device), tree)

    def compile(self, function, arguments, donate):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "program.hostler")
            hl.export(function, *arguments).save(path)
            return hl.load(path, device=self._device, donate_argnums=(0,) if donate else ())

    def wait(self, results):
        results[-1].block_until_ready()

    def fetch(self, x):
        return np.asarray(x)

    def peak_gpu_bytes(self):
        return self._device._handle.memory_stats()["peak_bytes_in_use"]

    def versions(self):
        return {"hostler": hl.__version__, "device": self._device.kind}

    def region(self, function):
        return function

    def astype(self, x, name):
        return x.astype(getattr(hl, name))

    def arange(self, count):
        return hl.arange(count)

    def value_and_grad(self, function):
        return hl.value_and_grad(function)

    def vjp(self, function):
        return lambda inputs, cotangent: hl.vjp(function, *inputs)[1](cotangent)

    def adamw(self, loss, rate):
        optimizer = hl.optim.adamw(rate, weight_decay=0.01)

        def step(state, *batch):
            value, gradients = hl.value_and_grad(loss)(state[0], *batch)
            state = optimizer.update(state[0], gradients, state[1])
            return state, value, state[1]["mean"]

        return lambda weights: (weights, optimizer.init(weights)), step

    def keys(self, seed, count):
        return hl.random.split(hl.random.key(seed), count)

    def normal_and_uniform(self, key, shape):
        first, second = hl.random.split(key)
        return hl.random.normal(first, shape), hl.random.uniform(second, shape[:1])

    def sort(self, x):
        return hl.sort(x)

    def cholesky(self, a):
        return hl.linalg.cholesky(a)

    def relu(self, x):
        return hl.nn.relu(x)

    def linear(self, x, w, b):
        return x @ w + b

    def linear_gelu(self, x, w, b):
        return hl.nn.gelu(x @ w + b, approximate=True)

    def layer_norm(self, x, weight, bias):
        return hl.nn.layer_norm(x, weight, bias)

    def attention(self, q, k, v, mask=None):
        return hl.nn.attention(q, k, v, mask=mask, causal=mask is None)

    def cross_entropy(self, logits, labels):
        return hl.nn.cross_entropy(logits, labels)

    def conv(self, x, w, stride, padding):
        return hl.nn.conv(x, w, stride=stride, padding=padding)

    def max_pool(self, x, window, stride, padding):
        return hl.nn.max_pool(x, window, stride, padding)
