"""Random index expressions: values against NumPy, and gradients against PyTorch."""

import numpy as np
import pytest

import hostler as hl

pytestmark = pytest.mark.slow

UFUNCS = {"add": np.add, "multiply": np.multiply, "min": np.minimum, "max": np.maximum}


def random_slice(rng, size):
    def bound():
        return None if rng.random() < 0.35 else int(rng.integers(-size - 2, size + 3))

    return slice(bound(), bound(), [None, 1, 2, 3, -1, -2, -7][rng.integers(7)])


def random_key(rng, shape, kinds):
    items, axis, dots = [], 0, False
    common = tuple(rng.integers(1, 4, rng.integers(3)))
    while axis < len(shape) and rng.random() < 0.9:
        size, kind = shape[axis], kinds[rng.integers(len(kinds))]
        used = 1
        if kind == "slice":
            item = random_slice(rng, size) if rng.random() < 0.7 else slice(None)
        elif kind == "int" and size:
            item = int(rng.integers(-size, size))
        elif kind in ("array", "list") and size:
            own = [n if rng.random() < 0.7 else 1 for n in common[rng.integers(len(common) + 1) :]]
            item = rng.integers(-size, size, own).astype(rng.choice(["i1", "i4", "i8"]))
            item = item.tolist() if kind == "list" else item
        elif kind == "mask":
            used = int(rng.integers(0, min(len(shape) - axis, 2) + 1))
            item = np.asarray(rng.random(shape[axis : axis + used]) < 0.6)
        elif kind == "dots" and not dots:
            item, dots, used = ..., True, int(rng.integers(len(shape) - axis + 1))
        else:
            item, used = None, 0
        items.append(item)
        axis += used
    return (*items, *[slice(None)] * (len(shape) - axis if dots else 0))


ALL_KINDS = ["slice"] * 4 + ["int", "int", "array", "array", "list", "mask", "dots", "none"]


def random_cases(rng, count, kinds=ALL_KINDS):
    """(x, key, values that broadcast to x[key]), for keys that NumPy takes."""
    cases = []
    while len(cases) < count:
        x = rng.normal(size=rng.choice(6, rng.integers(1, 5), p=[0.02, 0.1, 0.2, 0.28, 0.2, 0.2]))
        key = random_key(rng, x.shape, kinds)
        try:
            shape = x[key].shape
        except IndexError:
            continue
        if 0 in shape and rng.random() < 0.8:
            continue
        cut = rng.integers(len(shape) + 1) if rng.random() < 0.3 else 0
        cases.append((x, key, rng.normal(size=shape[cut:])))
    return cases


def updated(method, x, key, values):
    result = x.copy()
    places = np.arange(x.size).reshape(x.shape)[key]
    for place, value in zip(places.flat, np.broadcast_to(values, places.shape).flat, strict=True):
        result.flat[place] = value if method == "set" else UFUNCS[method](result.flat[place], value)
    return result


def traced_parts(key):
    """The ints and integer arrays of a key, by position, to pass as arguments."""
    return {
        place: item
        for place, item in enumerate(key)
        if type(item) is int or (isinstance(item, np.ndarray) and item.dtype != bool)
    }


def with_parts(key, parts):
    return tuple(parts.get(place, item) for place, item in enumerate(key))


def method_of(number):
    return ["set", "add", "set", "add", "multiply", "min", "max"][number % 7]


def read_and_write(number, x, key, values):
    return x[key], getattr(x.at[key], method_of(number))(values)


def assert_numpys(results, cases):
    for number, ((read, written), (x, key, values)) in enumerate(zip(results, cases, strict=True)):
        label = f"{method_of(number)} {x.shape}{list(key)}"
        np.testing.assert_array_equal(np.asarray(read), x[key], label, strict=True)
        expected = updated(method_of(number), x, key, values)
        np.testing.assert_allclose(np.asarray(written), expected, 1e-13, err_msg=label, strict=True)


@pytest.mark.parametrize("traced", [False, True], ids=["known", "traced"])
def test_compiled_reads_and_writes_are_numpys(traced):
    cases = random_cases(np.random.default_rng(traced), 150)

    @hl.jit
    def run(arguments):
        return [
            read_and_write(number, x, with_parts(cases[number][1], parts), values)
            for number, (x, parts, values) in enumerate(arguments)
        ]

    arguments = [(x, traced_parts(key) if traced else {}, values) for x, key, values in cases]
    assert_numpys(run(arguments), cases)


def test_eager_reads_and_writes_are_numpys():
    cases = random_cases(np.random.default_rng(2), 50)
    results = [read_and_write(n, hl.asarray(x), *rest) for n, (x, *rest) in enumerate(cases)]
    assert_numpys(results, cases)


def test_slices_of_a_symbolic_axis_are_pythons_at_every_size(rng):
    keys = [random_slice(rng, 2) for _ in range(45)]
    # A slice of at most one element is taken to have it, as an int index is.
    keys = [key for key in keys if len(range(50)[key]) != 1]
    function = lambda x: [(x[key], x.at[key].add(x[key])) for key in keys]  # noqa: E731
    model = hl.load(hl.export(function, "f64[n]"))
    for n in (0, 1, 3, 9):
        x = rng.normal(size=n)
        for key, (read, written) in zip(keys, model(x), strict=True):
            np.testing.assert_array_equal(np.asarray(read), x[key], f"{n} {key}", strict=True)
            np.testing.assert_array_equal(np.asarray(written), updated("add", x, key, x[key]))


def torch_results(torch, method, x, key, values):
    """PyTorch has no negative steps and orders mixed indices otherwise: NumPy names the places."""
    places = torch.tensor(np.arange(x.numel()).reshape(x.shape)[key].copy())
    flat, spread = places.flatten(), values.broadcast_to(places.shape).flatten()
    if method == "set":
        last = torch.tensor(
            list({int(p): n for n, p in enumerate(flat)}.values()), dtype=torch.long
        )
        written = x.flatten().index_put((flat[last],), spread[last])
    else:
        how = {"add": "sum", "multiply": "prod", "min": "amin", "max": "amax"}[method]
        written = x.flatten().scatter_reduce(0, flat, spread, how)
    return x.flatten()[places], written.reshape(x.shape)


def test_gradients_of_reads_and_writes_are_pytorchs():
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(3)
    cases = random_cases(rng, 100)
    weights = [(rng.normal(size=x[key].shape), rng.normal(size=x.shape)) for x, key, _ in cases]

    def loss(arguments, parts):
        total = 0
        for number, (x, values) in enumerate(arguments):
            key = with_parts(cases[number][1], parts[number] if number % 2 else {})
            results = read_and_write(number, x, key, values)
            total += sum((y * w).sum() for y, w in zip(results, weights[number], strict=True))
        return total

    parts = [traced_parts(key) for _, key, _ in cases]
    gradients = hl.jit(hl.grad(loss))([(x, values) for x, _, values in cases], parts)
    for number, (x, key, values) in enumerate(cases):
        leaves = [torch.tensor(array, requires_grad=True) for array in (x, values)]
        results = torch_results(torch, method_of(number), leaves[0], key, leaves[1])
        expected = torch.autograd.grad(results, leaves, list(map(torch.tensor, weights[number])))
        for actual, wanted in zip(gradients[number], expected, strict=True):
            label = f"{method_of(number)} {x.shape}{list(key)}"
            np.testing.assert_allclose(np.asarray(actual), wanted, 1e-11, 1e-13, err_msg=label)
