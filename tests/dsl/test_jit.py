import collections
import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import pytest

import hostler as hl
from hostler.runtime import pjrt

X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture
def compiles(monkeypatch):
    """A list that grows by one for each program that PJRT compiles."""
    seen, compile = [], pjrt.compile
    monkeypatch.setattr(pjrt, "compile", lambda *args: seen.append(args) or compile(*args))
    return seen


def counting(function):
    def counted(*args, **kwargs):
        counted.traces += 1
        return function(*args, **kwargs)

    counted.traces = 0
    return counted


def test_it_traces_and_compiles_once_per_signature(compiles):
    plain = counting(lambda x: x * 41.5)
    f = hl.jit(plain)
    for x in (X, X + 1, hl.asarray(X), hl.asarray(X + 2)):
        np.testing.assert_array_equal(f(x), np.asarray(x) * 41.5)
    assert plain.traces == 1 and len(compiles) <= 1
    f(X[0]), f(X.astype(np.float64)), f(X[1])
    assert plain.traces == 3 and len(compiles) <= 3


class Pair(NamedTuple):
    left: Any
    right: Any


@dataclasses.dataclass(frozen=True)
class Layer:
    weight: Any
    name: str = "dense"
    scale: Any = dataclasses.field(default=1, metadata={"static": True})


def test_trees_go_in_and_come_out_in_their_own_form():
    tree = {
        "b": [Layer(X), (None, Pair(1.5, np.int8(2)))],
        "a": collections.OrderedDict(z=X, y=collections.defaultdict(list, k=True)),
    }
    result = hl.jit(lambda t, *, extra: (t, extra))(tree, extra=X)[0]
    assert hl.tree.flatten(result)[1] == hl.tree.flatten(tree)[1]
    assert (type(result["b"][1][1]), result["b"][0].name) == (Pair, "dense")
    for given, returned in zip(hl.tree.leaves(tree), hl.tree.leaves(result), strict=True):
        assert isinstance(returned, hl.Array)
        np.testing.assert_array_equal(returned, given)


def test_static_values_that_are_equal_but_not_alike_are_traced_apart():
    by_argument = hl.jit(lambda x, k: x * k, static_argnums=1)
    by_field = hl.jit(lambda layer: layer.weight * layer.scale)
    one = np.int32(1)
    assert [by_argument(one, k).dtype for k in (1, 1.0)] == [hl.int32, hl.float32]
    assert [by_field(Layer(one, scale=k)).dtype for k in (1, 1.0)] == [hl.int32, hl.float32]
    assert [np.signbit(by_argument(one, k).item()) for k in (0.0, -0.0)] == [False, True]


@pytest.mark.parametrize(
    "options", [{"static_argnums": 1}, {"static_argnums": [-1]}, {"static_argnames": "mode"}]
)
def test_a_static_argument_may_come_by_position_or_by_name(options):
    @hl.jit(**options)
    def f(x, mode):
        return -x if mode == "negate" else x

    assert [f(2, "negate").item(), f(2, mode="negate").item(), f(2, "keep").item()] == [-2, -2, 2]


def test_a_python_scalar_is_weak_and_needs_no_new_trace():
    plain = counting(lambda x, k: x * k)
    f = hl.jit(plain)
    assert [f(np.float64(1), k).item() for k in (0.1, 1e300)] == [0.1, 1e300]
    assert plain.traces == 1
    assert f(X.astype(hl.bfloat16), 0.5).dtype == hl.bfloat16
    assert f(np.int8(1), 127).dtype == hl.int8
    with pytest.raises(hl.IntegerRangeError, match="128 does not fit i8"):
        f(np.int8(1), 128)


def test_a_method_can_be_compiled():
    @dataclasses.dataclass
    class Model:
        weight: Any

        @hl.jit
        def apply(self, x):
            return self.weight * x

    assert [Model(np.float32(w)).apply(3).item() for w in (2, 5)] == [6, 15]


def test_a_call_returns_before_the_device_has_finished():
    @hl.jit
    def slow(x, steps):
        return hl.fori_loop(0, steps, lambda i, v: hl.sin(v @ v), x)

    x = hl.asarray(np.full((256, 256), 0.01, np.float32), device="cpu")
    results = [slow(x, 100) for _ in range(3)]
    assert not results[-1]._data.is_ready()
    assert results[-1].block_until_ready()._data.is_ready()


def test_a_numpy_argument_may_change_as_soon_as_the_call_returns():
    f, x = hl.jit(lambda x: (x, x + 1)), np.zeros(2**16, np.float32)
    results = []
    for value in range(20):
        x[:] = value
        results.append(f(x))
    for value, (same, more) in enumerate(results):
        assert (np.asarray(same) == value).all() and (np.asarray(more) == value + 1).all()


def test_a_captured_numpy_array_keeps_the_values_that_it_was_traced_with():
    weights = np.ones(2000, np.float32)
    f = hl.jit(lambda k: weights * k)
    f(1.0)
    weights[:] = 7
    assert (np.asarray(f(2.0)) == 2).all()


@pytest.mark.parametrize("x", [X.T[::-1], X.astype(">f4"), np.broadcast_to(X[0], (2, 3))])
def test_any_memory_layout_is_read_by_value(x):
    np.testing.assert_array_equal(hl.jit(lambda x: x)(x), x)


def test_a_donated_array_cannot_be_used_again():
    step = hl.jit(lambda state, k: {"w": state["w"] + k}, donate_argnames="state")
    state, k = {"w": hl.asarray(X)}, hl.asarray(X)
    np.testing.assert_array_equal(step(step(state, k), k)["w"], 3 * X)
    np.testing.assert_array_equal(k, X)
    for use in (np.asarray, hl.sin, hl.Array.block_until_ready, lambda w: step({"w": w}, k)):
        with pytest.raises(hl.DeviceError, match="used after it was donated"):
            use(state["w"])


def test_donation_harms_no_other_holder_of_the_values():
    add = hl.jit(lambda a, b: a + b, donate_argnums=0)
    source = X.copy()
    x = hl.asarray(source)
    view, echo = np.asarray(x), hl.jit(lambda a: a)(x)
    for result in (add(source, source), add(x, x), add(echo, x), add(x, X)):
        np.testing.assert_array_equal(result, 2 * X)
    np.testing.assert_array_equal([source, view], [X, X])


def test_threads_share_one_trace_and_get_their_own_results():
    plain = counting(lambda x, k: hl.fori_loop(0, 3, lambda i, v: v + k, x))
    f, together = hl.jit(plain), threading.Barrier(8)

    def work(k):
        together.wait()
        return [np.asarray(f(X, k) - X) for _ in range(20)]

    with ThreadPoolExecutor(8) as pool:
        for k, results in enumerate(pool.map(work, range(8))):
            assert (np.array(results) == 3 * k).all()
    assert plain.traces == 1


def test_two_threads_can_be_tracing_at_once():
    both_inside = threading.Barrier(2, timeout=60)

    def work(k):
        def f(x):
            y = x * k
            both_inside.wait()
            return y + k

        return hl.jit(f)(np.int32(10)).item()

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, [2, 3])) == [22, 33]


def test_a_named_function_is_traced_and_lowered_once():
    traces = []

    @hl.jit
    def layer(x):
        traces.append(x.shape)
        return hl.tanh(x)

    def model(x):
        return layer(hl.cond(x[0, 0] > 0, layer, layer, layer(x)))

    np.testing.assert_allclose(hl.jit(model)(X), np.tanh(np.tanh(np.tanh(X))), rtol=1e-5)
    text = hl.export(model, X).mlir()
    assert (len(traces), text.count("stablehlo.tanh"), text.count("call @layer")) == (1, 1, 4)


def test_a_named_function_may_capture_from_each_of_its_callers():
    outer = []
    scaled = hl.jit(lambda x: x * outer[-1])

    def f(x, k):
        outer.append(k + 1)
        return scaled(x)

    assert [hl.jit(f)(np.int32(2), np.int32(k)).item() for k in (3, 4)] == [8, 10]


def test_eager_control_flow_compiles_once_for_any_values(compiles):
    def power(x, count):
        return hl.while_loop(
            lambda c: c[0] > 0, lambda c: (c[0] - 1, c[1] * c[2], c[2]), (count, 1, x)
        )

    assert [power(x, count)[1].item() for x, count in [(2, 3), (3, 2), (5, 0)]] == [8, 9, 1]
    assert len(compiles) <= 1


def test_a_python_scalar_in_a_carry_or_a_branch_takes_the_dtype_beside_it():
    half = X.astype(np.float16)
    total, _ = hl.scan(lambda total, row: (total + row[0], None), 0, half)
    chosen = hl.cond(False, lambda: hl.asarray(half[0, 1]), lambda: 7)
    assert [(x.dtype, x.item()) for x in (total, chosen)] == [(hl.float16, 3), (hl.float16, 7)]


def test_branches_loops_and_calls_assign_to_their_own_copy_of_an_operand():
    def change(x):
        x[0] = 9
        x += 1
        return x

    def run(x):
        branches = [hl.cond(pick, change, lambda v: v, x) for pick in (True, False)]
        return *branches, hl.fori_loop(0, 1, lambda i, v: change(v), x), hl.jit(change)(x), x

    for f in (run, hl.jit(run)):
        results = [y.tolist() for y in f(hl.asarray([1, 2]))]
        assert results == [[10, 3], [1, 2], [10, 3], [10, 3], [1, 2]]


def test_a_scan_may_be_longer_than_32_bits_can_count():
    def count():
        return hl.scan(lambda total, _: (total + 1, None), np.int64(0), length=2**33)[0]

    assert "dense<8589934592> : tensor<i64>" in hl.export(count).mlir()


def test_a_long_chain_needs_no_recursion():
    def chain(x):
        for _ in range(5000):
            x = hl.ops.sin(x)
        return x

    assert hl.export(chain, "f32[4]").mlir().count("stablehlo.sine") == 5000
