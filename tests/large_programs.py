"""Random programs on large and high-rank arrays, which get other code from XLA than small ones.

A program is lines of array code. NumPy runs each line in float64, and a bound on the error goes
with each element. Inputs are small integers, so the bound is 0, and results must be equal, for as
long as the dtype holds every partial result exactly. Past that, each line adds its worst rounding.

`run` tries programs in child processes, so that a crash or a hang costs one seed.
"""

import concurrent.futures
import contextlib
import dataclasses
import functools
import json
import math
import os
import queue
import random
import select
import signal
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np

MOST_PRODUCTS = 30_000_000
DTYPES = ["float32"] * 9 + ["float64", "float64", "bfloat16", "float16", "int32", "int32", "int8"]
KINDS = ["high rank", "tall", "medium"]
SMALL = [1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 8, 16]
MEDIUM = [17, 31, 33, 64, 65, 100, 127, 129, 256, 257, 300, 513]


@dataclasses.dataclass
class Known:
    """An array of the program: its true values, and how far each may be off."""

    name: str
    dtype: str
    value: np.ndarray
    error: np.ndarray

    @property
    def shape(self):
        return self.value.shape

    @property
    def rank(self):
        return self.value.ndim

    @property
    def is_float(self):
        return "float" in self.dtype

    @functools.cached_property
    def is_exact(self):
        """Whether it holds integers, and no device can have rounded them."""
        return not self.error.any() and np.array_equal(self.value, np.rint(self.value))


class Program(NamedTuple):
    source: str
    inputs: list
    outputs: list


class Unfit(Exception):
    """The step does not suit its operand, so another is drawn."""


def need(holds):
    if not holds:
        raise Unfit


def finfo(dtype):
    return ml_dtypes.finfo(np.dtype(dtype))


def rounding(dtype, size, exact, times=1):
    """The most that `times` roundings add to a result whose partial results are within `size`."""
    if "float" not in dtype:
        return 0
    eps = float(finfo(dtype).eps)
    if exact and np.max(size) <= 2 / eps:
        return 0
    # A device may flush a subnormal number to zero.
    worst = math.expm1(times * eps) * size + float(finfo(dtype).tiny)
    return np.where(size <= 2 / eps, 0, worst) if exact else worst


def summing(x, size, exact, terms):
    """The rounding of a sum of `terms`, in any order. Narrow floats add up in float32."""
    wide = "float32" if x.dtype in ("bfloat16", "float16") else x.dtype
    error = rounding(wide, size, exact, terms)
    return error if wide == x.dtype else error + rounding(x.dtype, size + error, exact)


class _Writer:
    """Each public method is a step, which adds lines that start from the array x."""

    def __init__(self, seed):
        self.chance, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.lines, self.inputs, self.made = [], [], []
        # Such programs take longer, so they are one in eight.
        self.is_huge = seed % 8 == 7
        self.most = 1_000_000 if self.is_huge else 250_000

    def _long(self):
        return self.chance.choice(
            [65537, *(self.chance.randrange(32769, top) for top in (45000, 45000, 99000))]
        )

    def _shape(self, kind):
        pick, one_of = self.chance.choices, self.chance.choice
        if self.is_huge:
            sizes = [*SMALL, *MEDIUM, 1025, 4097, self.chance.randrange(9000, 32768), self._long()]
            shape = tuple(pick(sizes, k=self.chance.randint(2, 5)))
            return shape if 250_000 < math.prod(shape) <= self.most else self._shape(kind)
        if kind == "high rank":
            shape = pick(SMALL, k=one_of([4, 5, 6, 7, 7, 7]))
        elif kind == "tall":
            shape = [self._long(), *pick(SMALL[1:8], k=one_of([0, 1, 1, 1, 1, 1, 2, 3]))]
        else:
            shape = [*pick(MEDIUM, k=2), *pick(SMALL, k=self.chance.randrange(3))]
        if self.chance.random() < 0.5:
            self.chance.shuffle(shape)
        most = 200_000 if kind == "tall" else 40_000
        return tuple(shape) if 3000 <= math.prod(shape) <= most else self._shape(kind)

    def _input(self, shape, dtype):
        need(math.prod(shape) <= self.most)
        value = self.rng.integers(-3, 4, shape, np.int8).astype(np.float64)
        self.inputs.append(Known(f"x{len(self.inputs)}", dtype, value, np.zeros(shape)))
        return self.inputs[-1]

    def _line(self, code, dtype, value, error):
        value = np.asarray(value, np.float64)
        need(0 < value.size <= self.most and value.ndim <= 7)
        limit = {"float16": 6e4, "int8": 127}.get(dtype, 2**30)
        need((np.abs(value) + error).max() <= limit)
        # A bound as large as the values would check nothing.
        need(np.max(error) <= 0.05 * np.abs(value).max())
        made = Known(f"v{len(self.made)}", dtype, value, np.broadcast_to(error, value.shape))
        self.lines.append(f"{made.name} = {code}")
        self.made.append(made)
        return made

    def _moved(self, form, *xs):
        """A line that only moves elements. The same code moves their bounds."""
        code = form.format(*(x.name for x in xs))
        value, error = (
            eval(code, {"hl": np} | {x.name: getattr(x, part) for x in xs})
            for part in ("value", "error")
        )
        return self._line(code, xs[0].dtype, value, error)

    def _axis(self, x):
        need(x.rank)
        return self.chance.randrange(x.rank)

    def _partner(self, x):
        """An array that broadcasts with x: an earlier one, or a new input."""
        earlier = [y for y in self.inputs + self.made if (y.shape, y.dtype) == (x.shape, x.dtype)]
        kind = self.chance.random()
        if kind < 0.3:
            return self.chance.choice(earlier)
        if kind < 0.65:
            return self._input(x.shape, x.dtype)
        shape = [size if self.chance.random() < 0.6 else 1 for size in x.shape]
        return self._input(tuple(shape[self.chance.randint(0, x.rank) // 2 :]), x.dtype)

    def _arithmetic(self, sign, x, y):
        value = eval(f"x {sign} y", {"x": x.value, "y": y.value})
        error = x.error + y.error
        if sign == "*":
            error = np.abs(x.value) * y.error + np.abs(y.value) * x.error + x.error * y.error
        error = error + rounding(x.dtype, np.abs(value) + error, x.is_exact and y.is_exact)
        return self._line(f"{x.name} {sign} {y.name}", x.dtype, value, error)

    def plus(self, x):
        return self._arithmetic(self.chance.choice("+-"), x, self._partner(x))

    def times(self, x):
        return self._arithmetic("*", x, self._partner(x))

    def square(self, x):
        return self._arithmetic("*", x, x)

    def choose(self, x):
        y, name = self._partner(x), self.chance.choice(["maximum", "minimum", "where", "abs"])
        if name == "abs":
            return self._line(f"hl.abs({x.name})", x.dtype, np.abs(x.value), x.error)
        need(name != "where" or (x.is_exact and y.is_exact))
        code = "hl.where({0} > {1}, {0}, -{1})" if name == "where" else f"hl.{name}({{0}}, {{1}})"
        value = eval(code.format("x", "y"), {"hl": np, "x": x.value, "y": y.value})
        return self._line(code.format(x.name, y.name), x.dtype, value, np.maximum(x.error, y.error))

    def smooth(self, x):
        """No slope here is above 1. XLA's approximations get 8 roundings, of at least 1."""
        need(x.is_float and np.abs(x.value).max() < 100)
        form = self.chance.choice(
            [
                "hl.tanh({})",
                "hl.sin({})",
                "hl.exp(-hl.abs({}))",
                "hl.sqrt(hl.abs({}) + 1)",
                "{} / 3",
            ]
        )
        value = eval(form.format("x"), {"hl": np, "x": x.value})
        error = x.error + summing(x, np.maximum(np.abs(value), 1), False, 8)
        return self._line(form.format(x.name), x.dtype, value, error)

    def convert(self, x):
        dtype = self.chance.choice(DTYPES)
        need(dtype != x.dtype and ("float" in dtype or x.is_exact))
        error = x.error + rounding(dtype, np.abs(x.value) + x.error, x.is_exact)
        return self._line(f"{x.name}.astype(hl.{dtype})", dtype, x.value, error)

    def transpose(self, x):
        need(x.rank > 1)
        return self._moved(f"hl.transpose({{}}, {self.chance.sample(range(x.rank), x.rank)})", x)

    def reshape(self, x):
        axis, shape, kind = self._axis(x), list(x.shape), self.chance.randrange(3)
        if kind == 0:
            shape[axis : axis + 2] = [math.prod(shape[axis : axis + 2])]
        else:
            part = self.chance.choice([d for d in range(1, 33) if shape[axis] % d == 0])
            shape[axis : axis + 1] = [part, shape[axis] // part][:: 1 if kind == 1 else -1]
        return self._moved(f"{{}}.reshape({shape})", x)

    def broadcast(self, x):
        axis = self.chance.randint(0, x.rank)
        size = self._long() if x.value.size < 8 else self.chance.choice(SMALL)
        shape = (*x.shape[:axis], size, *x.shape[axis:])
        return self._moved(f"hl.broadcast_to(hl.expand_dims({{}}, {axis}), {shape})", x)

    def slice(self, x):
        axis = self._axis(x)
        cut = self.chance.choice(["1:", ":-1", "::2", "1::3", "::-1", "-2:0:-2", "-1"])
        return self._moved(f"{{}}[{':, ' * axis}{cut}]", x)

    def join(self, x):
        axis, kind = self._axis(x), self.chance.randrange(3)
        if kind == 0:
            return self._moved(f"hl.roll({{}}, {self.chance.randint(-9, 9)}, {axis})", x)
        if kind == 1:
            widths = [(1, self.chance.randrange(4)) if a == axis else (0, 0) for a in range(x.rank)]
            return self._moved(f"hl.pad({{}}, {widths})", x)
        shape = (*x.shape[:axis], self.chance.choice(SMALL), *x.shape[axis + 1 :])
        parts = self.chance.sample([x, self._input(shape, x.dtype), x], self.chance.randint(2, 3))
        return self._moved(f"hl.concat([{'{}, ' * len(parts)}], axis={axis})", *parts)

    def take(self, x):
        axis = self._axis(x)
        size, step = x.shape[axis], self.chance.choice([3, 7, 11])
        return self._moved(f"hl.take({{}}, hl.arange({size}) * {step} % {size}, axis={axis})", x)

    def reduce(self, x):
        name = self.chance.choice(["sum"] * 6 + ["max", "min", "mean", "argmax", "count_nonzero"])
        axes = tuple(sorted({self._axis(x) for _ in range(self.chance.choice([1, 1, 1, 2, 4]))}))
        how = {
            "axis": axes[0] if name == "argmax" else axes,
            "keepdims": self.chance.random() < 0.3,
        }
        code = f"hl.{name}({x.name}, axis={how['axis']}, keepdims={how['keepdims']})"
        value = getattr(np, name)(x.value, **how)
        if name in ("max", "min"):
            return self._line(code, x.dtype, value, x.error.max(**how))
        if name in ("argmax", "count_nonzero"):
            need(x.is_exact)
            return self._line(code, "int32", value, 0)
        need(name == "sum" or x.is_float)
        terms, fold = math.prod(x.shape[axis] for axis in axes), getattr(np, name)
        size = fold(np.abs(x.value) + x.error, **how)
        error = fold(x.error, **how) + summing(x, size, x.is_exact and name == "sum", terms + 2)
        return self._line(code, x.dtype if x.is_float else "int32", value, error)

    def scan(self, x):
        axis = self._axis(x)
        need(x.is_exact and x.dtype in ("float32", "float64", "int32"))
        error = summing(x, np.abs(x.value).cumsum(axis), True, x.shape[axis])
        return self._line(f"hl.cumsum({x.name}, {axis})", x.dtype, x.value.cumsum(axis), error)

    def top(self, x):
        need(x.rank and x.value.size < 100_000)
        k = self.chance.randint(1, min(x.shape[-1], 9))
        value, error = -np.sort(-x.value)[..., :k], x.error.max(-1, keepdims=True)
        return self._line(f"hl.top_k({x.name}, {k})[0]", x.dtype, value, error)

    def _bilinear(self, code, apply, x, y, terms):
        need(x.dtype != "int8")
        value, size = apply(x.value, y.value), apply(np.abs(x.value), np.abs(y.value))
        exact, error = x.is_exact and y.is_exact, 0
        if not exact:
            error = np.maximum(
                apply(np.abs(x.value) + x.error, np.abs(y.value) + y.error) - size, 0
            )
        return self._line(code, x.dtype, value, error + summing(x, size + error, exact, terms + 1))

    def matmul(self, x):
        """With x on either side, and either operand transposed."""
        need(x.rank > 1)
        flip_x, flip_w, left = (self.chance.random() < odds for odds in (0.65, 0.5, 0.35))
        terms = x.shape[-1 if left != flip_x else -2]
        width = self.chance.choice(SMALL if self.chance.random() < 0.7 else MEDIUM)
        need(x.value.size * width <= min(MOST_PRODUCTS, self.most * terms))
        batch = x.shape[:-2] if self.chance.random() < 0.4 else ()
        w = self._input((*batch, *((terms, width) if left != flip_w else (width, terms))), x.dtype)
        form = " @ ".join(["{0}" + ".mT" * flip_x, "{1}" + ".mT" * flip_w][:: 1 if left else -1])

        def apply(x, w):
            return eval(form.format("x", "w"), {"x": x, "w": w})

        return self._bilinear(form.format(x.name, w.name), apply, x, w, terms)

    def einsum(self, x):
        own = "abcdefg"[: x.rank]
        shared = self.chance.sample(own, self.chance.randint(0, min(x.rank, 3)))
        summed = shared[: self.chance.randint(min(len(shared), 1), len(shared))]
        other = self.chance.sample([*shared, "z"], len(shared) + 1)
        kept = [label for label in own + "z" if label not in summed]
        sizes = dict(zip(own, x.shape, strict=True), z=self.chance.choice(SMALL))
        need(math.prod(sizes[label] for label in kept) <= self.most)
        y = self._input(tuple(sizes[label] for label in other), x.dtype)
        form = f"{own},{''.join(other)}->{''.join(self.chance.sample(kept, len(kept)))}"
        code, terms = f'hl.einsum("{form}", {x.name}, {y.name})', math.prod(map(sizes.get, summed))
        return self._bilinear(code, lambda *xs: np.einsum(form, *xs, optimize=True), x, y, terms)

    def convolve(self, x):
        need(x.rank in (3, 4) and x.is_float and x.shape[1] <= 16)
        window = [self.chance.randint(1, min(size, 3)) for size in x.shape[2:]]
        w = self._input((self.chance.choice(SMALL), x.shape[1], *window), x.dtype)
        need(x.value.size // x.shape[1] * w.shape[0] <= self.most)

        def apply(x, w):
            patches = np.lib.stride_tricks.sliding_window_view(x, window, range(2, x.ndim))
            summed = [1, *range(x.ndim, patches.ndim)], list(range(1, w.ndim))
            return np.moveaxis(np.tensordot(patches, w, summed), -1, 1)

        # Some algorithms transform the operands first, and so round even small integers.
        rounded = dataclasses.replace(
            x, error=x.error + summing(x, np.abs(x.value).max(), False, 1)
        )
        return self._bilinear(f"hl.nn.conv({x.name}, {w.name})", apply, rounded, w, w.value[0].size)

    def reduced_product(self, x):
        x = self.chance.choice(
            [self.matmul] * (4 if x.rank == 2 else 1) + [self.einsum, self.times, self.times]
        )(x)
        if self.chance.random() < 0.5:
            x = self.chance.choice([self.square, self.square, self.plus, self.transpose])(x)
        return self.reduce(x)

    def _chain(self, x, steps, count):
        """Takes `count` steps from x. Gives the arrays to return."""
        outputs = []
        while count:
            before = len(self.lines), len(self.inputs)
            try:
                y = self.chance.choice(steps)(self, x)
            except Unfit:
                del self.lines[before[0] :], self.made[before[0] :], self.inputs[before[1] :]
                continue
            count -= 1
            # A result keeps XLA from fusing across it, so few are returned. After a small one,
            # the chain goes on from a large array.
            is_small = y.value.size < 1000
            if is_small or not count or self.chance.random() < 0.1:
                outputs.append(y)
            x = x if is_small else y
        return outputs

    def _program(self):
        """A chain of any steps, then a tall and a high-rank product that feed reductions."""
        steps = [step for name, step in vars(_Writer).items() if not name.startswith("_")]
        steps += [_Writer.reduced_product, _Writer.reduce, _Writer.plus, _Writer.transpose] * 2
        x = self._input(self._shape(self.chance.choice(KINDS)), self.chance.choice(DTYPES))
        outputs = self._chain(x, steps, self.chance.randint(1, 6))
        for kind in ("tall", "high rank"):
            x = self._input(self._shape(kind), self.chance.choice(DTYPES + ["float32"] * 8))
            outputs += self._chain(x, [_Writer.reduced_product], 1)
        notes = [f"# {x.name}: {x.dtype}{list(x.shape)}" for x in self.inputs]
        body = [*notes, *self.lines, f"return [{', '.join(y.name for y in outputs)}]"]
        head = f"def program({', '.join(x.name for x in self.inputs)}):"
        return Program("\n    ".join([head, *body]), self.inputs, outputs)


def draw(seed):
    return _Writer(seed)._program()


def fault_in(program, device=None, kernels="auto"):
    """Runs a program in this process. Says how its results are wrong, or gives None."""
    import hostler as hl

    names = {"hl": hl}
    exec(program.source, names)
    compiled = hl.jit(names["program"], device=device, kernels=kernels)
    results = compiled(*[x.value.astype(x.dtype) for x in program.inputs])
    for result, known in zip(results, program.outputs, strict=True):
        if (result.shape, result.dtype) != (known.shape, np.dtype(known.dtype)):
            return f"{known.name} is {result.dtype}{result.shape}, not {known.dtype}{known.shape}"
        found = np.asarray(result).astype(np.float64)
        # NumPy's own float64 rounding is within the same bound.
        wrong = ~(
            np.abs(found - known.value) <= known.error * (2 if known.dtype == "float64" else 1)
        )
        if wrong.any():
            at = tuple(map(int, np.argwhere(wrong)[0]))
            return (
                f"{wrong.sum()} of {wrong.size} elements of {known.name} are wrong: at {at} it is "
                f"{found[at]}, not {known.value[at]} within {known.error[at]:.3g}"
            )
    return None


def serve(device, kernels, workarounds):
    """The child: reads seeds, and answers each with a line of JSON."""
    if not workarounds:
        from hostler.specialize.workarounds import WORKAROUNDS

        WORKAROUNDS.clear()
    for line in sys.stdin:
        try:
            fault = fault_in(draw(int(line)), device, kernels)
        except Exception as error:
            fault = f"{type(error).__name__}: {error}"
        print(json.dumps(fault), flush=True)


SERVER = "from tests.large_programs import serve; serve(*{!r})"


def run(seeds, device=None, kernels="auto", jobs=1, workarounds=True, limit=120, server=SERVER):
    """Yields (seed, its fault or None). A child that dies or takes `limit` s is replaced."""
    paths = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    variables = os.environ | {"PYTHONPATH": paths, "HOSTLER_CACHE_MB": "0"}
    command = [sys.executable, "-c", server.format((device, kernels, workarounds))]
    idle = queue.SimpleQueue()
    for _ in range(jobs):
        idle.put(None)

    def end(child):
        child.kill()
        with contextlib.suppress(BrokenPipeError):
            child.communicate()

    def attempt(seed):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        child = idle.get() or subprocess.Popen(command, env=variables, bufsize=0, **pipes)
        with contextlib.suppress(BrokenPipeError):
            child.stdin.write(b"%d\n" % seed)
        answered = select.select([child.stdout], [], [], limit)[0]
        if answered and (line := child.stdout.readline()):
            idle.put(child)
            return seed, json.loads(line)
        status = child.wait() if answered else None
        end(child)
        idle.put(None)
        if status is None:
            return seed, f"no result in {limit} s"
        return (
            seed,
            f"the process ended with {signal.Signals(-status).name if status < 0 else status}",
        )

    try:
        with concurrent.futures.ThreadPoolExecutor(jobs) as pool:
            yield from pool.map(attempt, seeds)
    finally:
        for child in filter(None, [idle.get() for _ in range(idle.qsize())]):
            end(child)
