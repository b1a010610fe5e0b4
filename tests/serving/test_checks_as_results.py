"""A check calls no Python, so its program is cached and runs in many threads at once."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hostler as hl
from hostler.runtime import pjrt, program_cache
from hostler.runtime.executable_cache import EXECUTABLES


@hl.jit
def positive(x):
    hl.check(x > 0, "not positive: {}", x)
    return x


@hl.composite("acme.guarded")
def guarded(x):
    return positive(x)


def nested(x):
    def step(i, y):
        hl.check(y.sum() < 100, "step {} reached {:.0f}", i, y.sum())
        return hl.cond(i % 2 == 0, lambda: guarded(y) * 3, lambda: positive(y) - 1)

    return hl.fori_loop(0, 4, step, x)


@pytest.mark.parametrize("symbolic", [False, True])
def test_the_first_failure_is_reported_from_loops_branches_and_calls(symbolic):
    model = hl.load(hl.export(nested, "f32[n]" if symbolic else "f32[2]"))
    assert "callback" not in model["main"].optimized_hlo(np.float32([1, 2]))
    assert model(np.float32([1, 2])).tolist() == [5, 14]
    with pytest.raises(hl.CheckError, match=r"step 3 reached 120\n.*test_checks_as_results.py:26"):
        model(np.float32([4, 10]))
    with pytest.raises(hl.CheckError, match=r"not positive: \[-0.25 +2. *\]"):
        model(np.float32([0.25, 1]))


def test_each_thread_gets_its_own_outcome():
    def outcome(number):
        try:
            return float(positive(np.float32(number)))
        except hl.CheckError as error:
            return error.message

    numbers = [n * (-1) ** n for n in range(1, 65)]
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(outcome, numbers))
    assert found == [n if n > 0 else f"not positive: {n}.0" for n in numbers]


def test_a_hit_in_the_disk_cache_neither_specializes_nor_compiles(tmp_path, monkeypatch):
    monkeypatch.setenv("HOSTLER_CACHE_DIR", str(tmp_path))
    artifact = hl.export(lambda x: hl.top_k(positive(x + 17), 2)[0], "f32[n]")
    before = hl.load(artifact).explain(x := np.float32([1, 3, 2]))
    for key in list(EXECUTABLES._slots):
        EXECUTABLES._remove(key)
    monkeypatch.delattr(pjrt, "compile")
    monkeypatch.delattr(program_cache, "specialize")
    model = hl.load(artifact)
    assert model(x).tolist() == [20, 19]
    assert model.explain(x).kernels == before.kernels
    with pytest.raises(hl.CheckError, match="not positive"):
        model(x - 30)


def test_a_check_in_the_condition_of_a_loop_still_fails():
    count = hl.jit(lambda x: hl.while_loop(lambda y: positive(y) > 2, lambda y: y - 4, x))
    assert count(np.float32(9)) == 1
    with pytest.raises(hl.CheckError, match="not positive: -1"):
        count(np.float32(7))


def test_nested_conditions_check_every_step_with_no_callback():
    def drain(x):
        def step(state):
            rest = hl.while_loop(lambda y: positive(y) > 10, lambda y: y - 11, state[0])
            return rest - 4, state[1] + 1

        return hl.while_loop(lambda state: positive(state[0]) > 2, step, (x, 0))

    model = hl.load(hl.export(drain, "f32[]"))
    assert "xla_ffi_python" not in model["main"].optimized_hlo(np.float32(1))
    assert [x.item() for x in model(np.float32(31))] == [1, 2]
    assert [x.item() for x in model(np.float32(2))] == [2, 0]
    for start, first in [(-5, -5), (22, 0), (18, -1)]:
        with pytest.raises(hl.CheckError, match=f"not positive: {first}"):
            model(np.float32(start))


def test_the_program_grows_in_proportion_to_its_checks():
    def layers(count):
        def run(x):
            for layer in range(count):
                hl.check(x[layer] < 9, f"layer {layer} got {{}}", x[layer])
            return x

        return hl.load(hl.export(run, "f32[32]"))

    x = np.arange(32, dtype=np.float32)
    few, many = (len(layers(count)["main"].optimized_hlo(x).splitlines()) for count in (8, 32))
    assert many < 5 * few
    with pytest.raises(hl.CheckError, match="layer 9 got 9"):
        layers(32)(x)


def test_an_export_may_call_a_model_that_checks():
    inner = hl.load(hl.export(lambda x: positive(x) * 2, "f32[n]"))
    model = hl.load(hl.export(lambda x: inner(inner(x) - 3), "f32[n]"))
    assert model(np.float32([2, 3])).tolist() == [2, 6]
    with pytest.raises(hl.CheckError, match=r"not positive: \[-1"):
        model(np.float32([1, 3]))
