"""Indices out of range, masks, assignment, and what eager indexing compiles."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hostler as hl
from hostler.runtime.executable import Executable


@pytest.mark.parametrize(
    ("mode", "read", "added"),
    [
        (None, [10, 30, 20, 30], [10, 21, 31]),
        ("clip", [10, 30, 20, 30], [11, 21, 32]),
        ("fill", [np.nan, 30, 20, np.nan], [10, 21, 31]),
        ("wrap", [20, 30, 20, 10], [11, 22, 31]),
    ],
)
def test_the_mode_decides_what_a_traced_index_out_of_range_does(mode, read, added):
    @hl.jit
    def run(x, indices):
        one_by_one = x
        for index in indices:
            one_by_one = one_by_one.at[index].add(1, mode=mode)
        reads = x.at[indices].get(mode=mode), hl.stack([x.at[i].get(mode=mode) for i in indices])
        return reads, (x.at[indices].add(1, mode=mode), one_by_one)

    reads, writes = run(np.array([10.0, 20, 30]), np.array([-5, -1, 1, 3]))
    assert_array_equal(reads, [read, read])
    assert_array_equal(writes, [added, added])


def test_the_mode_raise_fails_the_call():
    read = hl.jit(lambda x, i: x.at[i].get(mode="raise"))
    assert read(np.arange(3), np.array([-3, 2])).tolist() == [0, 2]
    with pytest.raises(hl.CheckError, match="out of range"):
        read(np.arange(3), np.array([-3, 3])).block_until_ready()


@pytest.mark.parametrize("key", [3, -4, [0, 3], np.array([[-4]]), 2**70, (0, 2)])
def test_a_known_index_out_of_range_is_an_error_at_the_users_line(key):
    x = hl.zeros((3, 2))
    for use in (lambda x: x[key], lambda x: x.at[key].set(1)):
        for call in (use, hl.jit(use)):
            with pytest.raises(IndexError, match=r"out of range(.|\n)*test_indexing.py"):
                call(x)


def test_a_concrete_array_of_indices_is_checked():
    x, indices = hl.zeros((2, 2)), hl.asarray([[2], [0]])
    for use in (
        lambda: x[indices],
        lambda: hl.take_along_axis(x, indices),
        lambda: hl.scatter_add(x, 1, indices, 1.0),
    ):
        with pytest.raises(hl.IndexingError, match="the index 2 is out of range"):
            use()


def test_empty_selections():
    assert hl.zeros(0)[hl.zeros(0, hl.int32)].shape == hl.ones(3)[[]].shape == (0,)
    nothing = hl.zeros((0, 3), hl.bool)
    assert hl.ones((2, 3))[nothing].shape == (0,)
    assert hl.ones((2, 3)).at[nothing].set(0).sum() == 6
    assert hl.arange(8)[6:1:-2].tolist() == [6, 4, 2]
    assert hl.arange(8)[1:6:-1].shape == (0,)
    assert hl.zeros(0).at[0].set(1, mode="drop").shape == (0,)
    assert np.isnan(hl.zeros(0).at[0].get(mode="fill"))


def test_a_loop_over_rows_or_windows_compiles_once(monkeypatch):
    x = hl.asarray(np.arange(77.0).reshape(11, 7))

    def visit(i):
        x[i] = x[i - 1]
        return x[i : i + 2]

    visit(1)
    monkeypatch.setattr(Executable, "__init__", lambda *_: pytest.fail("it compiled again"))
    assert [visit(i).tolist()[0][0] for i in range(2, 9)] == [0] * 7


def test_a_traced_scalar_index_needs_no_gather_or_scatter():
    graph = hl.trace(lambda x, i: x.at[i, ::2].add(x[i - 1, 1::2]), "f32[5,4]", "i32[]")
    names = {node.op.name for node in graph.walk()}
    assert {"dynamic_slice", "dynamic_update"} <= names
    assert names.isdisjoint({"gather", "scatter"})


def test_a_few_rows_of_a_large_array_are_set_without_a_pass_over_it():
    def write(x, rows):
        return x.at[rows, 1:3].set(x[rows + 1, :2] + hl.arange(3)[:, None])

    graph = hl.trace(write, "f32[1000,4]", "i32[3]")
    assert [node.op.name for node in graph.walk() if node.results[0].type.size > 100] == ["scatter"]
    assert hl.jit(write)(np.zeros((1000, 4)), np.array([7, 8, 7]))[7:9].tolist() == [
        [0, 2, 2, 0],
        [0, 1, 1, 0],
    ]


def test_a_symbolic_size_is_checked_against_what_an_index_assumed():
    table = np.arange(4.0)
    model = hl.load(
        hl.export(lambda x: x - x[-1:] + x[1] + hl.asarray(table)[: x.shape[0]], "f64[n]")
    )
    assert model(np.array([1.0, 2, 4])).tolist() == [-1, 1, 4]
    for n in (1, 5):
        with pytest.raises(hl.ShapeError):
            model(np.zeros(n))


def test_take_along_axis_with_a_symbolic_batch():
    model = hl.load(hl.export(hl.take_along_axis, "i64[n,2]", "i64[n,1]"))
    assert model(np.array([[1, 2], [3, 4]]), np.array([[1], [0]])).tolist() == [[2], [3]]


def test_a_traced_mask_can_write_one_value_but_cannot_read():
    def rectify(x):
        x[x < 0] = 0
        return x.at[:, x[0] > 0].multiply(hl.asarray([[2], [3]]))

    assert hl.jit(rectify)(np.array([[-1, 2], [3, 4]])).tolist() == [[0, 4], [3, 12]]
    with pytest.raises(hl.TraceError, match=r"hl\.where"):
        hl.jit(lambda x: x[x > 0])(np.ones(2))


def test_assignment_changes_the_array_and_no_copy_or_slice_of_it():
    x = hl.zeros(3)
    same = [x, hl.asarray(x), x.astype(hl.float32, copy=False)]
    others = [x[:], x.copy(), hl.array(x), x.astype(hl.float32), +x, x.reshape(3), copy.copy(x)]
    x[1:] = [1, 2]
    x += 1
    x[0] *= 5
    assert_array_equal(same, [[5, 2, 3]] * 3)
    assert not np.any(others)
    assert pickle.loads(pickle.dumps(x)).tolist() == [5, 2, 3]


def test_an_operator_in_place_leaves_other_names_of_a_scalar_alone():
    first = total = hl.ones(2).sum()
    total += 1
    assert (float(first), float(total)) == (2, 3)


def test_a_trace_changes_no_array_from_outside_it():
    outside = hl.zeros(2)

    def accumulate(x):
        total = outside
        total += x
        x += 1
        return total

    argument = hl.ones(2)
    with pytest.warns(UserWarning, match="undone"):
        assert hl.jit(accumulate)(argument).tolist() == argument.tolist() == [1, 1]
    assert outside.tolist() == [0, 0]

    def assign(x):
        outside[0] = x

    with pytest.raises(hl.TraceError, match="from outside"):
        hl.jit(assign)(1.0)


def test_a_loop_body_can_assign_to_its_carry():
    def step(i, squares):
        squares[i] = i * i
        return squares

    start = hl.zeros(4)
    assert hl.fori_loop(0, 4, step, start).tolist() == [0, 1, 4, 9]
    assert start.tolist() == [0] * 4


def test_an_index_out_of_range_stays_within_a_window_at_a_traced_start():
    @hl.jit
    def use(x, start, i):
        window = hl.narrow(x, 0, start, 4)
        return window[i], window[i[None]], window.at[i].add(100), window.at[i[None]].add(100)

    for i, nearest in ((-9, 4), (5, 7)):
        results = [y.tolist() for y in use(np.arange(12), np.int32(4), np.int32(i))]
        assert results == [nearest, [nearest], [4, 5, 6, 7], [4, 5, 6, 7]]
