"""Seeded damage to our own files, and what hostler must make of it.

`python -m tests.mutations COUNT` tries that many, under a cap on time and memory, and prints how
each ended. A crash or a hang ends the process, with the number of the mutation as its last line.
"""

import collections
import json
import random
import re
import resource
import signal
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import hostler as hl

SECONDS_PER_FILE = 20
MEMORY = 4 << 30

WEIGHTS = np.arange(12, dtype=np.float32).reshape(4, 3) / 10
X = np.linspace(-1, 1, 8, dtype=np.float32).reshape(2, 4)


def dense(x):
    y = hl.tanh(x @ WEIGHTS)
    return {"y": hl.where(y > 0, y, 0.5 * y), "top": hl.max(y[:, 1:], axis=1)}


def looping(x):
    def step(total, row):
        return hl.cond(row[0] > 0, lambda: total + row, lambda: total * 2), row[::-1]

    return hl.scan(step, hl.zeros(4), x)


def originals(folder):
    """(name, bytes, expected results) of each file that is damaged."""
    for function, spec in ((dense, "f32[batch,4]"), (looping, "f32[2,4]")):
        artifact, name = hl.export(function, spec), function.__name__
        expected = list(map(np.asarray, hl.tree.leaves(hl.jit(function, device="cpu")(X))))
        yield f"{name}.hir", str(hl.trace(function, spec)).encode(), expected
        for suffix in (".mlirbc", ".hostler"):
            artifact.save(path := folder / (name + suffix))
            yield path.name, path.read_bytes(), expected


def mutate(data, rng, is_text):
    data, kind = bytearray(data), rng.randrange(9 if is_text else 7)
    at, span = rng.randrange(len(data)), rng.choice([1, 2, 4, 8, 64])
    if kind == 0:
        data[at] ^= 1 << rng.randrange(8)
    elif kind == 1:
        for _ in range(rng.choice([1, 1, 4])):
            data[rng.randrange(len(data))] = rng.randrange(256)
    elif kind == 2:
        del data[at:]
    elif kind == 3:
        del data[at : at + span]
    elif kind == 4:
        data[at:at] = rng.randbytes(span)
    elif kind == 5:
        data[at : at + span] = bytes([rng.choice([0, 0x7F, 0xFF])]) * span
    elif kind == 6:
        source = rng.randrange(len(data))
        data[at : at + span] = data[source : source + span]
    else:
        # A name for a name or a number for a number gets past the grammar, to the type rules.
        words = list(re.finditer(rb"[a-z_]\w*" if kind == 7 else rb"(?<!\w)[0-9]+", data))
        others = [word[0] for word in words] + [b"-1", b"99999999999", b"none", b"[]"]
        data[slice(*rng.choice(words).span())] = rng.choice(others)
    return bytes(data)


def outcome(path, expected, original):
    """How a file ends. Anything but a `hl.Error` is a fault, and is left to end the process."""
    try:
        if path.suffix == ".hostler":
            results = hl.tree.leaves(hl.load(path, device="cpu")(X))
            for actual, wanted in zip(results, expected, strict=True):
                np.testing.assert_allclose(actual, wanted, rtol=1e-5, atol=1e-6)
            return "right result"
        source = hl.export(hl.parse(path)) if path.suffix == ".hir" else path
        model = hl.load(source, device="cpu")
        function = model[model.entry_points[0]]
        # With no checksum, the damage may leave another valid program, whose loop need not end.
        if original.startswith("looping"):
            function.optimized_hlo(X)
            return "valid, and compiled"
        [np.asarray(y) for y in hl.tree.leaves(function(X))]
        return "valid, and ran"
    except hl.Error as error:
        return type(error).__name__


def main(count, first=0):
    outcomes, slowest = collections.defaultdict(collections.Counter), 0
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        files = list(originals(folder))
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
        for number in range(first, first + count):
            original, data, expected = files[number % len(files)]
            path = folder / f"damaged{Path(original).suffix}"
            path.write_bytes(mutate(data, random.Random(number), path.suffix == ".hir"))
            print(number, file=sys.stderr)
            signal.alarm(SECONDS_PER_FILE)
            start = time.perf_counter()
            outcomes[path.suffix][outcome(path, expected, original)] += 1
            slowest = max(slowest, time.perf_counter() - start)
    print(json.dumps({"outcomes": outcomes, "slowest_seconds": round(slowest, 2)}, indent=1))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
