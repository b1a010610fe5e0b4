"""Creation, dtypes, data-dependent sizes, NumPy's protocols, and bad arguments."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hostler as hl


def test_arrays_name_hostler_as_their_namespace():
    assert hl.ones(1).__array_namespace__(api_version=hl.__array_api_version__) is hl
    info = hl.__array_namespace_info__()
    assert info.default_device() is hl.ones(1).device
    assert info.dtypes(kind="real floating") == {"float32": hl.float32, "float64": hl.float64}


def test_questions_about_dtypes():
    assert (hl.finfo(hl.complex64).eps, hl.finfo(hl.bfloat16).eps) == (2**-23, 2**-7)
    assert hl.iinfo(hl.uint64).max == 2**64 - 1
    assert hl.result_type(hl.int8, hl.ones(1, hl.uint8), 1) == hl.int16
    assert hl.isdtype(hl.bfloat16, ("bool", "real floating"))
    pairs = [(hl.int16, hl.float32), (hl.int32, hl.float32), (hl.uint64, hl.int64)]
    assert [hl.can_cast(*pair) for pair in pairs] == [True, False, False]


def test_a_list_of_floats_loses_nothing_when_it_meets_float64():
    def meet(x):
        return x + [0.1], hl.concat([x[:0], [0.1]]), x.at[:].add([0.1]), hl.full(1, [0.1], x.dtype)

    for call in (meet, hl.jit(meet)):
        assert_array_equal(call(hl.zeros(1, hl.float64)), [[0.1]] * 4)


def test_results_default_to_32_bits():
    integers = [hl.arange(2), hl.ones(2, hl.bool).sum(), hl.argsort([2.0]), hl.full(2, 1)]
    floats = [hl.zeros(1), hl.eye(1), hl.linspace(0, 1), hl.arange(2) / 2, hl.fft.fftfreq(2)]
    assert {x.dtype for x in integers} == {hl.int32}
    assert {x.dtype for x in floats} == {hl.float32}


@pytest.mark.parametrize(
    ("bounds", "dtype"),
    [
        ((5,), "int32"),
        ((7, -3, -4), "int8"),
        ((3, 1), "int32"),
        ((2**64 - 1, 2**64 - 4, -1), "uint64"),
        ((250, 0, -200), "uint8"),
        ((0.5, 2, 0.25), "float64"),
        ((1, 4), "float16"),
    ],
)
def test_arange_counts_as_python_does(bounds, dtype):
    listed = np.arange(*bounds) if dtype == "float64" else list(range(*bounds))
    expected = np.array(listed, dtype)
    assert_array_equal(np.asarray(hl.arange(*bounds, dtype=dtype)), expected, strict=True)


def test_creation_takes_symbolic_sizes():
    def make(x):
        n = x.shape[0]
        return hl.arange(1, 2 * n, 2), hl.eye(n, k=1), hl.linspace(0, 1, n), hl.repeat(x, n)

    expected = [1, 3, 5], np.eye(3, k=1), [0, 0.5, 1], np.repeat([0, 1, 2], 3)
    for result, wanted in zip(
        hl.load(hl.export(make, "i64[n]"))(np.arange(3)), expected, strict=True
    ):
        assert_array_equal(result, wanted)


@pytest.mark.parametrize("dtype", ["?", "uint8", "int64", "float32", "complex64"])
def test_unique_and_nonzero_are_numpys(dtype, rng):
    x = rng.integers(0, 4, (5, 7)).astype(dtype)
    if dtype in ("float32", "complex64"):
        x[1, :3] = [np.nan, -0.0, -1]
    for result, wanted in zip(hl.unique_all(x), np.unique_all(x), strict=True):
        assert_array_equal(result, wanted)
    assert_array_equal(hl.nonzero(x), np.nonzero(x))
    assert_array_equal(hl.where(x), np.where(x))
    assert_array_equal(hl.argwhere(x), np.argwhere(x))
    assert_array_equal(hl.unravel_index(hl.flatnonzero(x), x.shape), np.nonzero(x))


def test_a_size_cuts_or_pads_a_result_that_depends_on_the_data():
    @hl.jit
    def run(x):
        return (
            *hl.nonzero(x, size=5, fill_value=-1),
            *hl.unique_counts(x, size=4, fill_value=9),
            hl.unique(x, size=2),
            hl.repeat(hl.arange(4), x, size=6),
            hl.bincount(x, size=3),
        )

    results = [result.tolist() for result in run(np.array([3, 0, 1, 3]))]
    assert results == [
        [0, 2, 3, -1, -1],
        [0, 1, 3, 9],
        [1, 1, 2, 0],
        [0, 1],
        [0, 0, 0, 2, 3, 3],
        [1, 1, 0],
    ]


@pytest.mark.parametrize(
    "function", [hl.nonzero, hl.unique_values, hl.bincount, lambda x: hl.repeat(x, x)]
)
def test_a_traced_size_that_depends_on_the_data_asks_for_size(function):
    with pytest.raises(hl.TraceError, match="size="):
        hl.trace(function, "i32[3]")


def test_searching_a_long_vector(rng):
    ascending, wanted = np.sort(rng.integers(0, 60, 101)), np.arange(-1, 62)
    for side in ("left", "right"):
        assert_array_equal(
            hl.searchsorted(ascending, wanted, side), ascending.searchsorted(wanted, side)
        )


def test_a_long_running_sum_loses_no_precision_to_its_length():
    x = np.full(100_003, 0.1, np.float32)
    assert_allclose(hl.cumsum(x), np.cumsum(x, dtype=np.float64), 1e-6)


def products_of(function, *specs):
    return [node for node in hl.trace(function, *specs).walk() if node.op.name != "reshape"]


def test_matmul_copies_no_operand_to_broadcast_it():
    assert [n.op.name for n in products_of(hl.matmul, "f32[b,5,3]", "f32[3,2]")] == ["dot_general"]
    nodes = products_of(hl.matmul, "f32[4,1,5,3]", "f32[6,3,2]")
    assert [node.op.name for node in nodes] == ["dot_general", "transpose"]


def test_einsum_multiplies_in_the_cheap_order():
    nodes = products_of(lambda *xs: hl.einsum("ab,bc,cd,d", *xs), *["f32[n,n]"] * 3, "f32[n]")
    assert [node.results[0].rank for node in nodes] == [1, 1, 1]


def test_numpys_functions_take_arrays():
    x = hl.asarray([[1.0, 2], [3, 4]])
    assert [float(f(x)) for f in (np.sum, np.mean, np.var, np.max, np.argmin)] == [
        10,
        2.5,
        1.25,
        4,
        0,
    ]
    assert_array_equal(np.clip(np.reshape(x, 4), 2, 3), [2, 2, 3, 3])
    assert isinstance(np.ones(2) @ x, hl.Array)


def test_repr_shows_the_values_the_type_and_the_device():
    x = hl.asarray([[1.5, 2], [3, 40]], hl.bfloat16, device="cpu")
    assert repr(x) == "Array([[ 1.5,  2. ],\n       [ 3. , 40. ]], bf16[2,2], cpu:0)"
    assert len(repr(hl.zeros(10**4))) < 100


def add_in_place(x, y):
    x += y
    return x


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: x[0, 0, 0], hl.IndexingError, "too many"),
        (lambda x: x[1.0], hl.IndexingError, "integer or a bool"),
        (lambda x: x["a"], hl.IndexingError, "not an index"),
        (lambda x: x[..., ...], hl.IndexingError, "only one"),
        (lambda x: x[::0], hl.ArgumentError, "cannot be 0"),
        (lambda x: x[0.5:], hl.IndexingError, "takes integers"),
        (lambda x: x[[0, 1], [0, 1, 2]], hl.IndexingError, "do not broadcast"),
        (lambda x: x[[True]], hl.IndexingError, "does not fit"),
        (lambda x: hl.jit(lambda i: x[i : i + 1])(0), hl.TraceError, "narrow"),
        (lambda x: x.at[0].set([1, 2]), hl.ShapeError, "cannot write"),
        (lambda x: x.at[0].get(mode="clamp"), hl.ArgumentError, "'clip'"),
        (lambda x: hl.arange(3).at[0].add(0.5), hl.DTypeError, "astype"),
        (lambda x: add_in_place(hl.arange(3), 0.5), hl.DTypeError, "in place"),
        (lambda x: add_in_place(x[0], x), hl.ShapeError, "in place"),
        (lambda x: x.reshape(4, -1), hl.ShapeError, "not a multiple"),
        (lambda x: x.squeeze(0), hl.ShapeError, "not 1"),
        (lambda x: x.sum(2), hl.IndexingError, "no axis 2"),
        (lambda x: x[:0].argmax(), hl.ShapeError, "empty"),
        (lambda x: x @ x, hl.ShapeError, "3 is not 2"),
        (lambda x: hl.arange(3) ** -1, hl.DTypeError, "not an integer"),
        (lambda x: hl.concat([]), hl.ShapeError, "at least one"),
        (lambda x: hl.stack([x, x.T]), hl.ShapeError, "one shape"),
        (lambda x: hl.split(x, 2, 1), hl.ShapeError, "equal parts"),
        (lambda x: hl.einsum("ij,jk", x, x), hl.ShapeError, "'j'.*3 is not 2"),
        (lambda x: hl.einsum("ij->k", x), hl.ArgumentError, "in an operand"),
        (lambda x: hl.einsum("i..", x), hl.ArgumentError, "letters"),
        (lambda x: hl.pad(x, -1), hl.ArgumentError, "negative"),
        (lambda x: hl.top_k(x, 4), hl.ShapeError, "4 elements"),
        (lambda x: hl.narrow(x, 1, 2, 2), hl.IndexingError, "2 elements from 2"),
        (lambda x: hl.repeat(x, -1), hl.ArgumentError, "negative"),
        (lambda x: hl.fft.rfft(x * 1j), hl.DTypeError, "real"),
        (lambda x: hl.fft.fft(x, 0), hl.ShapeError, "at least one point"),
        (lambda x: hl.trace(hl.fft.fft, "f32[n]"), hl.ShapeError, "fixed lengths"),
        (lambda x: hl.arange(0, 300, dtype=hl.uint8), hl.IntegerRangeError, "299"),
        (lambda x: hl.zeros((2**40, 2**40)), hl.ShapeError, "too large"),
        (lambda x: hl.asarray([1], copy=False), hl.ArgumentError, "copy"),
        (lambda x: hl.associative_scan(lambda a, b: a.sum(), x), hl.ShapeError, "must return"),
    ],
)
def test_a_bad_argument_is_named_at_the_users_line(call, error, words):
    with pytest.raises(error, match=words) as raised:
        call(hl.ones((2, 3)))
    assert "test_namespace.py" in str(raised.value)
