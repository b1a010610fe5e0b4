"""A bad program fails while it is traced, with a typed error at its own line, and in silence."""

import dataclasses
import traceback
from pathlib import Path

import numpy as np
import pytest

import hostler as hl
from hostler import ArgumentError, DTypeError, ShapeError, TraceError, ops

INDEX = np.zeros(2, np.int32)
STATE = np.zeros(2, np.uint64)
NO_BATCH = ((), ())


def same(x):
    return x


def escaped():
    kept = []
    hl.trace(kept.append, "f32[2,3]")
    return kept[0]


def from_a_branch(x):
    kept = []
    hl.cond(x[0, 0] > 0, lambda: kept.append(x + 1), lambda: None)
    return kept[0]


def endless_list():
    items = []
    items.append(items)
    return items


@dataclasses.dataclass
class Config:
    sizes: object = dataclasses.field(metadata={"static": True})


# Each takes an f32[2,3], and has its fault on its own line.
PROGRAMS = [
    (lambda x: x + x.T, ShapeError, r"f32\[2,3\] with f32\[3,2\]"),
    (lambda x: x @ x, ShapeError, "3 is not 2"),
    (lambda x: ops.add(x, INDEX[0]), DTypeError, "one dtype"),
    (lambda x: ops.sin(INDEX), DTypeError, "floating or complex"),
    (lambda x: ops.and_(x, x), DTypeError, "bool or integer"),
    (lambda x: ops.select(x, x, x), DTypeError, "bool conditions"),
    (lambda x: ops.add(INDEX, 2**31), hl.IntegerRangeError, "does not fit i32"),
    (lambda x: ops.convert(x, "f128"), DTypeError, "not a dtype"),
    (lambda x: ops.bitcast(x, bool), DTypeError, "astype"),
    (lambda x: ops.bitcast(x, hl.float64), ShapeError, "last axis must be 2"),
    (lambda x: ops.lowest(hl.complex64), DTypeError, "no order"),
    (lambda x: ops.iota((2**40, 2**40)), ShapeError, "too large"),
    (lambda x: ops.iota((-1,)), ShapeError, "negative size"),
    (lambda x: ops.iota(np.ones(2)), DTypeError, "a size is an int"),
    (lambda x: ops.broadcast(x, (4, 3)), ShapeError, "2 is neither 1 nor 4"),
    (lambda x: ops.reshape(x, (5,)), ShapeError, "6 elements are not 5"),
    (lambda x: ops.transpose(x, (0, 0)), ShapeError, "not a permutation"),
    (lambda x: ops.transpose(x, None), DTypeError, "must be a sequence"),
    (lambda x: ops.reverse(x, 2), hl.IndexingError, "no axis 2"),
    (lambda x: ops.slice(x, (0, 0), (3, 3)), ShapeError, "does not fit axis 0"),
    (lambda x: ops.slice(x, (0, 0), (2, 3), (1, 2**63)), ShapeError, "step of a slice"),
    (lambda x: ops.concat([x, x.T]), ShapeError, "other axes differ"),
    (lambda x: ops.concat([]), ShapeError, "at least one"),
    (lambda x: ops.pad(x, 0, [(-3, 0, 0)] * 2), ShapeError, "does not fit size 2"),
    (lambda x: ops.pad(x, 0, [(2**62, -(2**62), 0)] * 2), ShapeError, "too large"),
    (lambda x: ops.pad(x, x, [(0, 0, 0)] * 2), ShapeError, "fills with a scalar"),
    (lambda x: ops.dynamic_slice(x, [0, 0], (3, 1)), ShapeError, "window of 3"),
    (lambda x: ops.dynamic_slice(x, [0], (1, 1)), ShapeError, "needs 2 starts"),
    (lambda x: ops.dynamic_slice(x, [0.5, 0.5], (1, 1)), DTypeError, "starts"),
    (lambda x: ops.dynamic_update_slice(x, x.T, [0, 0]), ShapeError, "window of 3"),
    (lambda x: ops.gather(x, [INDEX], [0, 1]), ShapeError, "one index array"),
    (lambda x: ops.gather(x, [x], [0]), DTypeError, "indices"),
    (lambda x: ops.scatter(x, [INDEX], x, [0], "mean"), ArgumentError, "'set', 'add'"),
    (lambda x: ops.scatter(x, [INDEX], x.T, [0]), ShapeError, "cannot broadcast"),
    (lambda x: ops.dot_general(x, x, (((0,), (1,)), NO_BATCH)), ShapeError, "2 is not 3"),
    (lambda x: ops.dot_general(x, x, ((0,), (0,))), ShapeError, "two pairs"),
    (lambda x: ops.dot_general(x, x, (NO_BATCH,) * 2, dtype="f16"), DTypeError, "cannot widen"),
    (lambda x: ops.cholesky(x), ShapeError, "square"),
    (lambda x: ops.triangular_solve(x @ x.T, x.T), ShapeError, "2 is not 3"),
    (lambda x: ops.rng(INDEX), DTypeError, r"u64\[2\]"),
    (lambda x: ops.rng(STATE, (2,), hl.float32), DTypeError, "integer results"),
    (lambda x: ops.reduce(x, 0, ops.lt), DTypeError, r"must return \(f32\[\]\)"),
    (lambda x: ops.reduce((x, x), 0, same), ShapeError, "1 initial values"),
    (lambda x: ops.sort(x, ops.sub), DTypeError, r"must return \(bool\[\]\)"),
    (lambda x: ops.sort((x, x.T), lambda a, b: a[0] < b[0]), ShapeError, "one shape"),
    (lambda x: ops.map(lambda v: x, x), ShapeError, "the body of map returns"),
    (lambda x: ops.map(x, x), TraceError, "must be a function"),
    (lambda x: hl.cond(True, same, lambda v: v.T, x), ShapeError, "branches disagree"),
    (lambda x: hl.cond(True, same, lambda v: v > 0, x), DTypeError, "branches disagree"),
    (lambda x: hl.cond(True, same, lambda v: [v], x), ShapeError, "branches disagree"),
    (lambda x: hl.cond(x > 0, same, same, x), ShapeError, "hl.where"),
    (lambda x: hl.cond(True, x, x), TraceError, "true branch must be a function"),
    (lambda x: hl.cond(True, str, str), TraceError, "holds a str"),
    (lambda x: hl.switch(0.5, [same], x), DTypeError, "index of switch"),
    (lambda x: hl.switch(0, [], x), ArgumentError, "at least one"),
    (lambda x: hl.switch(0, same, x), DTypeError, "must be a sequence"),
    (lambda x: hl.while_loop(lambda v: True, lambda v: v.T, x), ShapeError, "carry .* changes"),
    (lambda x: hl.while_loop(lambda v: True, lambda v: None, x), ShapeError, "returns None"),
    (lambda x: hl.while_loop(lambda v: 1.0, same, x), DTypeError, "must be bool"),
    (lambda x: hl.fori_loop(0, 2, lambda i, v: v > 0, x), DTypeError, "carry .* changes"),
    (lambda x: hl.fori_loop(0, 2.5, lambda i, v: v, x), DTypeError, "must be integers"),
    (lambda x: hl.scan(lambda c, r: c, x, x), ShapeError, "must return a pair"),
    (lambda x: hl.scan(lambda c, r: (c, r), 0, (x, x.T)), ShapeError, "cannot tell its length"),
    (lambda x: hl.scan(lambda c, r: (c, r), 0), ArgumentError, "xs or a length"),
    (lambda x: hl.scan(lambda c, r: (c, r), 0, x, unroll=0), ArgumentError, "at least 1"),
    (lambda x: x if x[0, 0] > 0 else -x, TraceError, "hl.cond or hl.where"),
    (lambda x: float(x[0, 0]), TraceError, "static_argnames"),
    (lambda x: np.asarray(x), TraceError, "in place of NumPy's"),
    (lambda x: x + escaped(), TraceError, "outside the function"),
    (lambda x: from_a_branch(x) * 2, TraceError, "outside the function"),
    (lambda x: hl.jit(same)("text"), TraceError, "static_argnames"),
    (lambda x: hl.jit(same)({1: x, "a": x}), TraceError, "type that sorts"),
    (lambda x: hl.jit(same)(endless_list()), TraceError, "holds itself"),
    (lambda x: hl.jit(same)(Config([1])), TraceError, "Config.sizes must be hashable"),
    (lambda x: hl.jit(same, static_argnums=0)({1}), TraceError, "must be hashable"),
    (lambda x: hl.jit(same, static_argnums=1), ArgumentError, "no parameter number 1"),
    (lambda x: hl.jit(same, donate_argnames="y"), ArgumentError, "no parameter 'y'"),
]


@pytest.mark.parametrize(("program", "kind", "message"), PROGRAMS, ids=[p[2] for p in PROGRAMS])
def test_the_error_names_the_cause_and_the_line(program, kind, message, capfd):
    with pytest.raises(kind, match=message) as caught:
        hl.jit(program)(np.ones((2, 3), np.float32))
    assert f"test_bad_programs.py:{program.__code__.co_firstlineno} " in str(caught.value)
    assert capfd.readouterr() == ("", "")


def test_the_error_shows_the_source_and_the_operands_and_hides_our_frames():
    def model(x, w2):
        return x @ w2

    with pytest.raises(ValueError) as caught:
        hl.trace(model, "f32[batch,784]", "f32[128,10]")
    for part in ("784 is not 128", "return x @ w2", "the argument 'x'", "the argument 'w2'"):
        assert part in str(caught.value)
    files = [Path(frame.filename) for frame in traceback.extract_tb(caught.value.__traceback__)]
    assert [file for file in files if file != Path(__file__)] == []


def test_an_escaped_value_fails_outside_any_trace_too():
    for use in (hl.sin, np.asarray, hl.jit(same), lambda v: hl.jit(lambda: v)()):
        with pytest.raises(TraceError, match="outside the function"):
            use(escaped())


def test_recursion_without_end_is_refused():
    @hl.jit
    def forever(x):
        return forever(x)

    with pytest.raises(TraceError, match="nest more than"):
        forever(1)


def test_a_failed_trace_leaves_nothing_behind():
    with pytest.raises(ZeroDivisionError):
        hl.jit(lambda x: hl.cond(x > 0, lambda: 1 / 0, same))(1)
    assert ops.add(1, 2).item() == 3
