import inspect

import numpy as np
import pytest

import hostler as hl


def next_line():
    return inspect.currentframe().f_back.f_lineno + 1


def noisy(x):
    hl.debug_print("start {} {scaled:.2f}", {"x": x[0]}, scaled=x / 4)

    def step(i, total):
        hl.cond(i == 1, lambda: hl.debug_print("{{odd}}"), lambda: None)
        hl.debug_print("step {}", i)
        return total * x

    result = hl.fori_loop(0, 3, step, x)
    hl.debug_print("end")
    return result.sum()


LINES = ["start {'x': 1.0} [0.25 0.50]", "step 0", "{odd}", "step 1", "step 2", "end"]
FORMS = {
    "eager": lambda: noisy,
    "jit": lambda: hl.jit(noisy),
    "grad": lambda: hl.grad(hl.checkpoint(noisy)),
    "artifact": lambda: hl.load(hl.export(noisy, "f32[n]")),
}


@pytest.mark.parametrize("form", FORMS)
def test_prints_come_once_and_in_program_order(form, capsys):
    FORMS[form]()(hl.asarray([1.0, 2.0]))
    assert capsys.readouterr().out.splitlines() == LINES


def test_only_the_lanes_that_get_there_print(capsys):
    def count_down(n):
        return hl.while_loop(lambda k: k > 0, lambda k: hl.debug_print("{}", k) or k - 1, n)

    hl.vmap(count_down)(np.int32([2, 0, 1]))
    assert capsys.readouterr().out.split() == ["2", "1", "1"]


def test_a_failed_check_names_its_line_and_the_next_call_is_clean(tmp_path):
    def root(x):
        hl.check(x >= 0, "{} is negative", x)
        return hl.sqrt(x)

    line = inspect.getsourcelines(root)[1] + 1
    hl.export(hl.vmap(root), "f32[n]").save(tmp_path / "root.hostler")
    for function in (hl.jit(hl.vmap(root)), hl.load(tmp_path / "root.hostler")):
        with pytest.raises(hl.CheckError, match=rf"-4.0 is negative\s+test_debugging.py:{line}"):
            function(np.float32([1, -4, -9]))
        assert function(np.float32([1, 4, 9])).tolist() == [1, 2, 3]
    guarded = hl.vmap(lambda x: hl.cond(x >= 0, root, lambda x: x, x))
    assert guarded(np.float32([4, -4])).tolist() == [2, -4]


def test_an_artifact_with_effects_holds_no_custom_call():
    assert "custom_call" not in hl.export(noisy, "f32[2]").mlir()


def test_a_message_in_a_file_cannot_reach_into_python(tmp_path, capsys):
    text = hl.export(lambda x: hl.debug_print("{}", x) or x, "f32[]").mlir()
    (tmp_path / "edited.mlir").write_text(text.replace("{0:}", "{0.__class__}"))
    hl.load(tmp_path / "edited.mlir")(np.float32(1))
    assert capsys.readouterr().out == "{0.__class__}\n"


@pytest.mark.parametrize("message", ["{} {}", "{missing}", "{:d}", "{"])
def test_a_message_that_does_not_fit_fails_while_tracing(message):
    with pytest.raises(hl.ArgumentError, match="the message"):
        hl.debug_print(message, hl.ones(()))


def test_the_first_nan_is_traced_to_its_line():
    @hl.jit
    def decay(x):
        def step(_, value):
            return hl.log(value) * 2

        return hl.fori_loop(0, 4, step, x) + 1

    line = inspect.getsourcelines(decay._function)[1] + 3
    assert np.isnan(float(decay(np.float32(1.1))))
    with hl.debug_nans():
        with pytest.raises(hl.CheckError, match=rf"NaN arose in log\s+test_debugging.py:{line}"):
            decay(np.float32(1.1))
        masked = hl.jit(lambda x: hl.where(x > 0, hl.log(x), 0))
        assert float(masked(np.float32(-1))) == 0
        assert float(hl.sqrt(np.float32(4))) == 2
        with pytest.raises(hl.CheckError) as caught:
            line = next_line()
            hl.sqrt(np.float32(-1))
        assert caught.value.location.line == line
