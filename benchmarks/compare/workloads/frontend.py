"""The time that Python takes: starting, tracing and lowering, and calling."""

import subprocess
import sys
import time

import numpy as np

from benchmarks.compare.kits import kit_for
from benchmarks.compare.workload import Program, Trial, Workload, normals
from benchmarks.compare.workloads import gpt2

_IMPORTS = {
    "hostler": "import hostler as xp; from hostler import jit",
    "jax": "import jax.numpy as xp; from jax import jit",
}
_SMALL_PROGRAM = """
import numpy as np, time
x = np.linspace(0, 1, 1024, dtype=np.float32)
print(float(jit(lambda x: xp.sum(xp.tanh(x) * x))(x)), time.time())
"""


def _numbers_printed_by(code):
    done = subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, check=True)
    return [float(word) for word in done.stdout.split()]


def new_process(kit, quick):
    code = _IMPORTS[kit.library] + _SMALL_PROGRAM

    def sample():
        start = time.time()
        return _numbers_printed_by(code)[1] - start

    return Trial([np.array(_numbers_printed_by(code)[0])], sample)


def lowering(kit, quick):
    """Each sample is a new process, since both libraries remember what they have traced."""
    code = f"import {__name__} as m; m.lower_once({kit.library!r}, {quick})"
    return Trial([np.array(_numbers_printed_by(code)[0])], lambda: _numbers_printed_by(code)[1])


def lower_once(library, quick):
    """Prints the number of values in the step's state, and the seconds to trace and lower it."""
    kit = kit_for(library, LOWERING, "cpu")
    program = gpt2.training(kit, quick, lambda *shape, scale: np.zeros(shape, np.float32))
    weights, *batch = kit.put(program.arguments)
    state, sizes = program.start(weights), []

    def step(*arguments):
        results = program.function(*arguments)
        kit.tree_map(lambda x: sizes.append(x.size), results[0])
        return results

    kit.tree_map(lambda x: x.block_until_ready(), state)
    start = time.perf_counter()
    if library == "hostler":
        kit.xp.export(step, state, *batch)
    else:
        kit.compile(step, (state, *batch), donate=False).lower(state, *batch)
    print(sum(sizes), time.perf_counter() - start)


def call_with_two(kit, quick):
    draw = normals()
    return Program(lambda x, y: [x + y], (draw(8), draw(8)))


def call_with_tree(kit, quick):
    draw = normals()
    tree = {f"layer{i}": {"w": draw(8), "b": draw(8)} for i in range(2 if quick else 100)}
    return Program(lambda tree: [sum(layer["w"] * layer["b"] for layer in tree.values())], (tree,))


_BOTH = ("hostler", "jax")
LOWERING = Workload(
    "lower", "Trace and lower the GPT-2 training step", lowering, ("cpu",), {}, _BOTH
)
WORKLOADS = [
    Workload(
        "start",
        "New process to first result",
        new_process,
        ("gpu", "cpu"),
        libraries=_BOTH,
    ),
    LOWERING,
    Workload("call", "Call with 2 arrays", call_with_two, ("cpu",), {}, _BOTH),
    Workload("call-tree", "Call with a tree of 200", call_with_tree, ("cpu",), {}, _BOTH),
]
