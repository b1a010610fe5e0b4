"""Products, factorizations, solves and random bits."""

import itertools

import numpy as np

from hostler import ops
from hostler.ir import dtypes
from hostler.ir.dtypes import INEXACT, NUMBER
from tests.table.case import WIDE_INEXACT, Arg, Case


def adjoint(x):
    return np.conj(np.swapaxes(x, -1, -2))


def positive_definite(x):
    return x @ adjoint(x) / 4 + 2 * np.eye(x.shape[-1])


def strong_diagonal(x):
    return x / 2 + 2 * np.eye(x.shape[-1])


def cholesky(a, lower):
    """Reads one triangle, as the op does."""
    factor = np.linalg.cholesky(a if lower else adjoint(a))
    return factor if lower else adjoint(factor)


def triangular_solve(a, b, lower, left, transpose, unit_diagonal):
    a = np.tril(a) if lower else np.triu(a)
    if unit_diagonal:
        a = np.where(np.eye(a.shape[-1], dtype=bool), 1, a)
    inverse = np.linalg.inv(np.swapaxes(a, -1, -2) if transpose else a)
    return inverse @ b if left else b @ inverse


def threefry(key, counter):
    """The two 32-bit words of Threefry-2x32-20 (Salmon et al., 2011), for 64-bit Python ints."""
    mask = 2**32 - 1
    keys = [key & mask, key >> 32]
    keys.append(keys[0] ^ keys[1] ^ 0x1BD11BDA)
    a, b = (counter + keys[0]) & mask, ((counter >> 32) + keys[1]) & mask
    for number, turn in zip(range(1, 21), itertools.cycle([13, 15, 26, 6, 17, 29, 16, 24])):
        a = (a + b) & mask
        b = ((b << turn | b >> (32 - turn)) & mask) ^ a
        if number % 4 == 0:
            block = number // 4
            a, b = (a + keys[block % 3]) & mask, (b + keys[(block + 1) % 3] + block) & mask
    return a, b


def rng_words(state, pairs):
    """The next state, and one pair of words for each step of the counter."""
    key, counter = map(int, state)
    words = [threefry(key, (counter + step) % 2**64) for step in range(pairs)]
    return np.array([key, (counter + pairs) % 2**64], np.uint64), np.array(words, np.uint32)


def _rng_oracle(state):
    state, words = rng_words(state, 4)
    return state, words.reshape(8)


def _dot(name, numbers, subscripts, left, right, takes=NUMBER, **options):
    return Case(
        name,
        lambda x, y: ops.dot_general(x, y, numbers, **options),
        lambda x, y: np.einsum(subscripts, x, y, dtype=options.get("dtype")),
        [Arg(left, -1.2, 1.2), Arg(right, -1.2, 1.2)],
        takes,
    )


def _solve(lower, left, transpose, unit_diagonal):
    flags = {"lower": lower, "left": left, "transpose": transpose, "unit_diagonal": unit_diagonal}
    plain = lower and left and not transpose and not unit_diagonal
    return Case(
        "_".join(["triangular_solve", *(name for name, on in flags.items() if on)]),
        lambda a, b: ops.triangular_solve(a, b, **flags),
        lambda a, b: triangular_solve(a, b, **flags),
        [Arg("2,3,3", -1, 1, make=strong_diagonal), Arg("2,3,n" if left else "2,n,3")],
        INEXACT if plain else WIDE_INEXACT,
        tolerance=16,
    )


NONE = ((), ())
CASES = [
    _dot("dot_matrices", (((1,), (0,)), NONE), "ij,jk->ik", "n,3", "3,2"),
    _dot("dot_vectors", (((0,), (0,)), NONE), "i,i->", "n", "n"),
    _dot("dot_outer", (NONE, NONE), "i,j->ij", "n", "3"),
    _dot("dot_batched", (((0,), (2,)), ((1,), (1,))), "jbi,kbj->bik", "3,n,2", "5,n,3"),
    _dot(
        "dot_two_pairs",
        (((3, 0), (0, 2)), ((4, 1), (3, 1))),
        "jaxkb,kajb->bax",
        "2,n,2,3,2",
        "3,n,2,2",
        WIDE_INEXACT,
    ),
    _dot(
        "dot_to_f64",
        (((1,), (1,)), NONE),
        "ij,kj->ik",
        "n,3",
        "2,3",
        [dtypes.float32, dtypes.float64],
        dtype=np.float64,
    ),
    Case(
        "cholesky",
        ops.cholesky,
        lambda a: cholesky(a, True),
        [Arg("n,3,3", -1, 1, make=positive_definite)],
        INEXACT,
    ),
    Case(
        "cholesky_upper",
        lambda a: ops.cholesky(a, lower=False),
        lambda a: cholesky(a, False),
        [Arg("n,n", -1, 1, make=positive_definite)],
        WIDE_INEXACT,
    ),
    *(
        _solve(lower, left, transpose, unit_diagonal=lower != left and transpose)
        for lower, left, transpose in itertools.product([True, False], repeat=3)
    ),
    Case(
        "triangular_solve_vector",
        ops.triangular_solve,
        lambda a, b: np.linalg.solve(np.tril(a), b),
        [Arg("n,n", -1, 1, make=strong_diagonal), Arg("n")],
        tolerance=16,
    ),
    Case(
        "rng",
        lambda state: ops.rng(state, (8,)),
        _rng_oracle,
        [Arg("2", 0, 2**62)],
        [dtypes.uint64],
        differentiable=False,
    ),
]
