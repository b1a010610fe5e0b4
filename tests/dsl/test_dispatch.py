import copy
import dataclasses
import pickle
import threading
import traceback
import types
from typing import NamedTuple

import numpy as np
import pytest

import hostler as hl


def test_repeated_calls_tell_trees_keywords_and_types_apart():
    @hl.jit
    def function(x, y=None):
        return x[0] if y is None else x - y

    x, y = hl.asarray([5.0, 7.0]), hl.asarray([1.0, 2.0])
    for _ in range(3):
        assert function(x).tolist() == 5
        assert function([x]).tolist() == [5, 7]
        assert function(x, y=y).tolist() == [4, 5]
        assert function(y, x).tolist() == [-4, -5]
        assert function(x.astype(hl.int32)).dtype == hl.int32
        assert hl.sum(x).shape == () and hl.sum(x, keepdims=True).shape == (1,)


def test_a_loaded_model_still_checks_a_call_that_follows_good_ones():
    model = hl.load(hl.export(lambda x, y: x - y, "f32[2]", "f32[2]"))
    x, y = hl.asarray([5.0, 7.0]), hl.asarray([1.0, 2.0])
    for _ in range(3):
        np.testing.assert_array_equal(model(x, y), [4, 5])
        np.testing.assert_array_equal(model(y=x, x=y), [-4, -5])
    with pytest.raises(hl.TraceError):
        model(x, y, z=y)


def _three_ways(tmp_path, function, *specs):
    artifact = hl.export(function, *specs)
    for name in ("saved.hostler", "saved.mlir"):
        artifact.save(tmp_path / name)
    loaded = [hl.load(tmp_path / name) for name in ("saved.hostler", "saved.mlir")]
    through_graph = hl.load(hl.export(hl.trace(function, *specs)))
    return [hl.jit(function), *loaded, hl.jit(lambda *args: loaded[0](*args)), through_graph]


@pytest.mark.parametrize(
    ("formula", "good", "bad"),
    [
        (lambda n: n, 2**31 - 2, 2**31),
        (lambda n: n * n, 40_000, 100_000),
        (lambda n: -abs(n) - 5, 2**31 - 5, 2**31 - 4),
        (lambda n: 3**n, 19, 10**12 + 1),
        (lambda n: (1 << n) - 2, 31, 32),
    ],
)
def test_checks_on_ints_survive_export(tmp_path, formula, good, bad):
    x = np.zeros(2, np.int32)
    for function in _three_ways(tmp_path, lambda x, n: x + formula(n), x, 1):
        for _ in range(2):
            assert function(hl.asarray(x), good).tolist() == [formula(good)] * 2
            with pytest.raises(hl.IntegerRangeError, match="does not fit i32"):
                function(hl.asarray(x), bad)


@pytest.mark.parametrize("scalar", [np.int64, np.uint32, lambda n: hl.asarray(n, hl.int64)])
def test_a_scalar_that_stands_for_a_python_int_is_checked_as_one(scalar):
    model, x = hl.load(hl.export(lambda x, n: x + n * n, "i32[1]", 1)), np.int32([1])
    for function in (model, hl.jit(lambda x, n: model(x, n))):
        assert function(x, scalar(300)).tolist() == [90_001]
        with pytest.raises(hl.IntegerRangeError, match="10000000000"):
            function(x, scalar(100_000))


@pytest.mark.parametrize("number", [2.5, np.float32(2.5)])
def test_a_float_is_never_cut_to_a_models_int(number):
    model, x = hl.load(hl.export(lambda x, n: x + n, "i32[1]", 1)), np.int32([1])
    for function in (model, hl.jit(lambda x, n: model(x, n))):
        with pytest.raises(hl.DTypeError, match="'n'"):
            function(x, number)


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_model_can_be_copied_before_and_after_a_call(copied):
    weights = np.float32([2, 3])
    model = hl.load(hl.export(lambda x: x * weights, "f32[2]"))
    for _ in range(2):
        assert copied(model)(weights).tolist() == model(weights).tolist() == [4, 9]


def test_an_eager_error_shows_only_the_users_frames():
    with pytest.raises(hl.ShapeError) as caught:
        hl.add(hl.ones(2), hl.ones(3))
    assert {frame.filename for frame in traceback.extract_tb(caught.tb)} == {__file__}


@pytest.mark.parametrize(
    "formula", [lambda n, k: n, lambda n, k: n * n // 16 + 240, lambda n, k: n + k]
)
def test_a_symbolic_size_must_fit_as_a_fixed_one_does(tmp_path, formula):
    for function in _three_ways(tmp_path, lambda x, k: x + formula(x.shape[0], k), "u8[n]", 1):
        assert function(np.zeros(9, np.uint8), 2).tolist() == [formula(9, 2)] * 9
        with pytest.raises(hl.IntegerRangeError, match="does not fit u8"):
            function(np.zeros(256, np.uint8), 2)


@dataclasses.dataclass(frozen=True)
class Config:
    scale: object


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    scale: object


class Named(NamedTuple):
    scale: object


class Hashed(types.SimpleNamespace):
    def __hash__(self):
        return 0


@dataclasses.dataclass
class WithStaticField:
    x: object
    setting: object = dataclasses.field(metadata={"static": True})


HOLDERS = {
    "dataclass": (Config, lambda held: held.scale),
    "slots": (Slotted, lambda held: held.scale),
    "named tuple": (Named, lambda held: held.scale),
    "own equality": (lambda s: Hashed(scale=s), lambda held: held.scale),
    "frozenset": (lambda s: frozenset([s]), min),
    "nested": (lambda s: Config((Named(s),)), lambda held: held.scale[0].scale),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_static_values_that_are_equal_but_not_alike_get_their_own_traces(holder):
    (wrap, read), x = HOLDERS[holder], np.uint8([200])
    by_argument = hl.jit(lambda x, held: x * read(held), static_argnums=1)
    by_field = hl.jit(lambda tree: tree.x * read(tree.setting))
    for scale in (2, 2.0, True, 1, 0.0, -0.0):
        for found in (by_argument(x, wrap(scale)), by_field(WithStaticField(x, wrap(scale)))):
            assert repr(found.tolist()) == repr((x * scale).tolist())


def test_debug_nans_is_for_one_thread_alone():
    logarithm, x, elsewhere = hl.jit(hl.log), hl.asarray([-1.0]), []
    logarithm(x)
    with hl.debug_nans():
        thread = threading.Thread(target=lambda: elsewhere.append(logarithm(x).item()))
        thread.start()
        thread.join()
        with pytest.raises(hl.CheckError, match="arose in log"):
            logarithm(x)
    assert np.isnan([*elsewhere, logarithm(x).item()]).tolist() == [True, True]


def test_dict_keys_that_are_equal_but_not_alike_get_their_own_traces():
    weighted, x = hl.jit(lambda d: sum(v * k for k, v in d.items())), np.uint8([200])
    for function in (weighted, lambda d: hl.jit(lambda x: weighted(dict.fromkeys(d, x)))(x)):
        assert [function({k: x}).tolist() for k in (2, 2.0, 2, 2.0)] == [[144], [400]] * 2


def test_what_equality_ignores_in_a_static_value_makes_no_new_trace():
    @dataclasses.dataclass(frozen=True)
    class Noted:
        scale: object
        note: object = dataclasses.field(compare=False)

    class Counting:
        def __init__(self):
            self.calls, self.parts = 0, [{"owner": self} for _ in range(40)]

        __eq__, __hash__ = lambda self, other: True, lambda self: 0

    traces, counting = [], Counting()
    function = hl.jit(lambda x, held: traces.append(held) or x, static_argnums=1)
    for note in (1, 2.0, "three"):
        counting.calls += 1
        function(1.0, Noted(counting, note))
    assert len(traces) == 1
