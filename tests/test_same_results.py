"""Random programs give the same values and errors eagerly, under `jit`, and from a saved file.

HOSTLER_TEST_PROGRAMS says how many to try in the slow tier.
"""

import os
import random
import re
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import pytest

import hostler as hl

DTYPES = ["float32", "float32", "float64", "bfloat16", "int32", "int32", "int64", "uint8", "int8"]
SHAPES = [(2, 3), (2, 3), (2, 3), (3,), (3,), (3, 2), (2, 1), ()]
INTS = [0, 1, 2, 3, 7, -1, -5, 100, 200, 300, 50_000, 100_000, 2**31 - 1, 2**31, -(2**31), 2**40]
FLOATS = [0.0, 0.1, -2.5, 3.0, 1e-3, 300.0]

# X is any array, E an array that no rounding has touched, I a Python int, F a Python float, and
# S either. Only E and I decide a branch, an order or an integer.
LINES = [
    *["X + X", "X - X", "X * X", "X @ X", "hl.maximum(X, X)", "hl.concat([X, X])", "E // E"],
    *["X + S", "S - X", "X * S", "X / (abs(S) + 1)", "E % (abs(I) + 1)", "E & I", "E << (I % 5)"]
    * 2,
    *["hl.where(E > S, X, S)", "hl.clip(X, S, None)", "E == S", "hl.full_like(X, S)"],
    *["hl.asarray(S)", "hl.asarray(I, dtype=hl.DTYPE)", "hl.full((3,), S)", "hl.add(S, S)"],
    *["hl.stack([X, X]).sum(0)", "X.sum(0)", "X.mean()", "X.max(-1)", "hl.cumsum(X, 0)", "X.T"],
    *["X.reshape(3, -1)", "X[1]", "X[I % 2]", "X[::-1]", "X.at[I % 2].set(S)", "X.at[0].add(X)"],
    *["hl.tanh(X)", "-X", "X ** 2", "E.astype(hl.DTYPE)", "hl.sort(E)", "hl.argmax(E)"],
    *["I + I", "I * I", "I - I", "-I", "I ** 2", "I * 3 + 1", "I // 3", "I % 1000", "I << 4"] * 2,
    *["abs(I)", "I >> 1", "I & 1023", "I | 1", "~I", "F * I", "F + F", "I / 4"],
    "hl.cond(I > 2, lambda x: x + S, lambda x: x * 2, X)",
    "hl.cond(E.sum() > 0, lambda: X, lambda: X)",
    "hl.switch(I % 3, [lambda x: x, lambda x: -x, lambda x: x + I], X)",
    "hl.fori_loop(0, I % 4, lambda i, x: x + S, X)",
    "hl.fori_loop(0, 3, lambda i, x: x * 2 - i, X)",
    "hl.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] + X), (I % 3, X))[1]",
    "hl.scan(lambda c, x: (c + x, c * S), hl.zeros_like(X[0]), X)[1]",
    "hl.jit(lambda x, k: x + k * 2)(X, S)",
    "hl.vmap(lambda x: x * S)(X)",
    "hl.cond(I > 2, lambda x, k: x + k * k, lambda x, k: x - k // 2, X, I)",
    "hl.grad(lambda x: (x * x * S).sum())(X)",
    "hl.composite('test.shift')(lambda x, k: x - k)(X, S)",
    *["hl.check(E < 6, 'too large')", "hl.check(E > 0, 'too small')"],
    "hl.check(I < 250, 'the int is {}', I)",
]


class Variable(NamedTuple):
    value: Any
    # The epsilon of the narrowest float that it came through, and the largest number on the way.
    eps: float = 0
    scale: float = 1


def random_arguments(chance):
    def array():
        shape, dtype = chance.choice(SHAPES), chance.choice(DTYPES)
        numbers = [chance.randint(0 if dtype == "uint8" else -6, 6) for _ in range(6)]
        return np.resize(numbers, shape).astype(dtype)

    arrays = {"a": hl.asarray(array()), "b": hl.asarray(array()), "c": array(), "d": array()}
    return arrays | {"m": chance.choice(INTS), "n": chance.choice(INTS), "s": chance.choice(FLOATS)}


def has_two_faults(code, names, error):
    """A traced int is checked at the call, so a shape that is wrong too would be found first."""
    ones = {name: 1 if type(x) is int else x for name, x in names.items()}
    is_int = isinstance(error, hl.IntegerRangeError)
    return is_int and isinstance(outcome(lambda: eval(code, ones)), tuple)


def random_program(seed):
    """The source, its arguments, and its variables. Some programs end in a line that fails."""
    chance = random.Random(seed)
    arguments = random_arguments(chance)
    known = {name: Variable(x) for name, x in arguments.items()}
    known["c"], known["d"] = (Variable(hl.asarray(arguments[name])) for name in "cd")
    lines, results, used = [], [], []
    fits = {
        "X": lambda v: isinstance(v.value, hl.Array),
        "E": lambda v: isinstance(v.value, hl.Array) and not v.eps,
        "I": lambda v: type(v.value) is int,
        "F": lambda v: type(v.value) is float,
        "S": lambda v: type(v.value) in (int, float),
    }

    def fill(found):
        if found[0] == "DTYPE":
            return chance.choice(DTYPES)
        names = [name for name, variable in known.items() if fits[found[0]](variable)]
        (name,) = chance.choices(names, [1.6**i for i in range(len(names))])
        is_first = not any(fits["X"](known[other]) for other in used)
        used.append(name)
        # NumPy itself would compute on its arrays, unless they meet one of ours.
        is_operand = re.search(r"^[XE] [-+*/@]+ $", found.string[: found.start()]) and not is_first
        return f"hl.asarray({name})" if name in "cd" and not is_operand else name

    failure_is_wanted = chance.random() < 0.5
    while len(lines) < 7:
        used.clear()
        code, name = re.sub(r"\b([XEIFS]|DTYPE)\b", fill, chance.choice(LINES)), f"v{len(lines)}"
        names = {"hl": hl} | {n: v.value for n, v in known.items()} | arguments
        try:
            value = eval(code, names)
        except hl.Error as error:
            if failure_is_wanted and len(lines) > 1 and not has_two_faults(code, names, error):
                lines.append(f"{name} = {code}")
                results += [] if "check" in code else [name]
                break
            continue
        # A traced Python int has 64 bits.
        if type(value) is int and abs(value) >= 2**63:
            continue
        lines.append(f"{name} = {code}")
        if value is None:
            continue
        eps, scale = (max(getattr(known[n], part) for n in used) for part in ("eps", "scale"))
        if isinstance(value, hl.Array):
            results.append(name)
            if hl.isdtype(value.dtype, "real floating"):
                eps = max(eps, float(ml_dtypes.finfo(value.dtype).eps))
                scale = max(scale, np.nan_to_num(np.abs(np.asarray(value, float))).max())
        known[name] = Variable(value, eps, scale)
    body = [*lines, f"return {{{', '.join(f'{name!r}: {name}' for name in results)}}}"]
    return "\n    ".join([f"def program({', '.join(arguments)}):", *body]), arguments, known


def outcome(run):
    try:
        return run()
    except hl.Error as error:
        return type(error), error.message


def outcomes(source, arguments, path):
    names = {"hl": hl}
    exec(compile(source, "program.py", "exec"), names)
    program, given = names["program"], list(arguments.values())

    def from_file():
        # The file must not depend on the numbers that it was traced with.
        examples = [type(x)(1) if type(x) in (int, float) else x for x in given]
        hl.export(program, *examples).save(path)
        return hl.load(path)(*given)

    return map(outcome, [lambda: program(*given), lambda: hl.jit(program)(*given), from_file])


def check_seed(seed, folder):
    source, arguments, known = random_program(seed)
    eager, *compiled = outcomes(source, arguments, folder / f"{seed}.hostler")
    context = f"seed {seed}\n{source}\n{arguments}"
    for found in compiled:
        if isinstance(eager, tuple) or isinstance(found, tuple):
            assert found == eager, context
            continue
        for name, expected in eager.items():
            assert (found[name].dtype, found[name].shape) == (expected.dtype, expected.shape), (
                context
            )
            if not (allowed := 16 * known[name].eps * known[name].scale):
                np.testing.assert_array_equal(found[name], expected, f"{name} of {context}")
            else:
                actual, expected = np.asarray(found[name], float), np.asarray(expected, float)
                np.testing.assert_allclose(
                    actual, expected, 0, allowed, err_msg=f"{name} of {context}"
                )
    return eager[0] if isinstance(eager, tuple) else None


@pytest.mark.parametrize("seed", range(12))
def test_a_random_program_gives_the_same_values_and_errors_on_each_path(seed, tmp_path):
    check_seed(seed, tmp_path)


@pytest.mark.slow
def test_more_programs_agree_and_meet_each_kind_of_error(tmp_path):
    seeds = range(12, 12 + int(os.environ.get("HOSTLER_TEST_PROGRAMS", "70")))
    kinds = {check_seed(seed, tmp_path) for seed in seeds}
    assert kinds >= {None, hl.ShapeError, hl.DTypeError, hl.IntegerRangeError, hl.CheckError}


FORMULAS = ["n * n // 3", "n * n % 2**40", "n * n >> 1", "n * n & -2", "n * n | 1", "~(n * n)"]
FORMULAS += ["n * n ^ 5", "+n * n", "-n << 20", "divmod(n * n, 2)[0]"]
PLACES = [
    "x + ({})",
    "hl.cond(True, lambda x: x + ({}), lambda x: x, x)",
    "hl.cond(True, lambda x, n: x + ({}), lambda x, n: x, x, n)",
    "hl.fori_loop(0, 1, lambda _, x: x + ({}), x)",
    "hl.jit(lambda x, n: x + ({}))(x, n)",
    "hl.checkpoint(lambda x, n: x + ({}))(x, n)",
    "hl.composite('test.add')(lambda x, n: x + ({}))(x, n)",
    "hl.vmap(lambda x: x + ({}))(x)",
]


@pytest.mark.parametrize(
    ("place", "formula"),
    [*((PLACES[0], f) for f in FORMULAS), *((place, FORMULAS[0]) for place in PLACES[1:])],
)
def test_arithmetic_on_a_python_int_must_fit_on_each_path(place, formula, tmp_path):
    source, x = f"def program(x, n): return {place.format(formula)}", hl.asarray([0, 1])
    for result in outcomes(source, {"x": x, "n": 100}, tmp_path / "m.hostler"):
        assert result.tolist() == [eval(formula, {"n": 100}) + i for i in (0, 1)]
    message = f"the Python int {eval(formula, {'n': 10**5})} does not fit i32"
    found = outcomes(source, {"x": x, "n": 10**5}, tmp_path / "m.hostler")
    assert list(found) == [(hl.IntegerRangeError, message)] * 3


@pytest.mark.parametrize(
    "guarded",
    [
        "hl.cond(n < 31, lambda n: x + 2**n, lambda n: x - 1, n)",
        "hl.cond(n >= 31, lambda n: x - 1, lambda n: hl.jit(lambda n: x + 2**n)(n), n)",
        "hl.jit(lambda n: hl.cond(n < 31, lambda: x + 2**n, lambda: x - 1))(n)",
    ],
)
def test_an_int_need_not_fit_in_a_branch_that_python_ints_rule_out(guarded, tmp_path):
    x, path = hl.asarray([0]), tmp_path / "m.hostler"
    source = f"def program(x, n): return {guarded}"
    for n, expected in [(30, 2**30), (40, -1)]:
        assert [y.tolist() for y in outcomes(source, {"x": x, "n": n}, path)] == [[expected]] * 3
    too_wide = outcomes(source.replace("31", "33"), {"x": x, "n": 32}, path)
    assert {error for error, _ in too_wide} == {hl.IntegerRangeError}


@pytest.mark.parametrize(
    ("formula", "good", "bad"),
    [
        ("x / n**4", 10, 10**5),
        ("x * 2**n", 62, 70),
        ("x * (1 / 2**n)", 3, 64),
        ("x * 10**-n", -2, 3),
    ],
)
def test_an_int_that_a_trace_cannot_hold_never_becomes_a_wrong_float(formula, good, bad, tmp_path):
    source, x = f"def program(x, n): return {formula}", np.float32(1)
    for y in outcomes(source, {"x": x, "n": good}, tmp_path / "m.hostler"):
        assert float(y) == pytest.approx(eval(formula, {"x": 1, "n": good}), rel=1e-6)
    _, *compiled = outcomes(source, {"x": x, "n": bad}, tmp_path / "m.hostler")
    assert [error for error, _ in compiled] == [hl.IntegerRangeError] * 2


def test_a_power_of_a_size_never_becomes_a_wrong_float():
    model = hl.load(hl.export(lambda x: x[0] / x.shape[0] ** 4, "f32[n]"))
    assert float(model(np.ones(10, np.float32))) == pytest.approx(1e-4)
    with pytest.raises(hl.IntegerRangeError):
        model(np.ones(10**5, np.float32))
