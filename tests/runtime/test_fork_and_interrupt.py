import signal
import time

import numpy as np
import pytest

import hostler as hl
from hostler.runtime import interrupts
from tests.processes import finish, run_python, start_python

_FORKS = """
import multiprocessing, warnings, numpy as np, hostler as hl
warnings.simplefilter("ignore", DeprecationWarning)
double = hl.jit(lambda x: x * 2)

def attempt(x):
    try:
        return float(np.asarray(work(x)).sum())
    except hl.DeviceError as error:
        return "spawn" in str(error)

def in_a_child(x):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        print(pool.apply_async(attempt, [x]).get(60))

work = double
in_a_child(np.ones(3))
x = hl.ones((500, 500))
double(x).block_until_ready()
for work in (double, lambda _: double(x), hl.sin, lambda y: hl.asarray(np.asarray(y).T)):
    in_a_child(x)
print(float(double(x).sum()))
"""


def test_a_forked_child_computes_only_if_its_parent_had_not_and_else_says_to_spawn():
    assert run_python(_FORKS) == ["6.0", "True", "True", "True", "250000.0", "500000.0"]


def test_a_forked_child_exits_normally():
    code = """
import os, sys, warnings, hostler as hl
warnings.simplefilter("ignore", DeprecationWarning)
x = hl.ones(2) + 1
if not (child := os.fork()):
    sys.exit(0)
print(os.waitpid(child, 0)[1])
"""
    assert run_python(code, HOSTLER_DEVICE="cpu") == ["0"]


_LOOPS = {
    "small": "hl.while_loop(lambda c: c[0] > 0, hl.sqrt, x[:2])",
    "large": "hl.while_loop(lambda c: c[0] > 0, hl.sqrt, x)",
    "counted": "hl.fori_loop(0, 10**6, lambda _, c: hl.fori_loop(0, 10**6, step, c), x[0])",
    "checked": "hl.while_loop(lambda c: c[0] > 0, lambda c: (hl.check(c > 0), c**0.5)[1], x[:2])",
    "counted check": "hl.fori_loop(0, 10**7, lambda _, c: (hl.check(c < 9), hl.cos(c))[1], x)",
}


def _interrupted(process):
    assert process.stdout.readline() == "ready\n"
    time.sleep(1)
    process.send_signal(signal.SIGINT)
    return finish(process, 60)


@pytest.mark.parametrize("loop", _LOOPS)
def test_ctrl_c_ends_the_wait_for_an_endless_loop(loop):
    code = f"""
import signal, numpy as np, hostler as hl
signal.signal(signal.SIGINT, signal.default_int_handler)
step = lambda _, c: hl.cos(c)
endless, x = hl.jit(lambda x: {_LOOPS[loop]}), np.ones(5000, np.float32)
endless.explain(x)
try:
    print("ready", flush=True)
    np.asarray(endless(x))
except KeyboardInterrupt:
    print("interrupted")
"""
    assert _interrupted(start_python("-c", code))[:2] == (0, ["interrupted"])


def test_a_process_exits_while_its_endless_loop_runs():
    code = """
import signal, hostler as hl
signal.signal(signal.SIGINT, signal.default_int_handler)
endless = hl.jit(lambda x: hl.while_loop(lambda x: x.sum() > 0, lambda x: abs(hl.sin(x)) + 1, x))
endless.explain(x := hl.ones(1000))
print("ready", flush=True)
print(endless(x))
"""
    status, _, logged = _interrupted(start_python("-c", code))
    assert status in (-signal.SIGINT, 130) and "KeyboardInterrupt" in logged


def test_ctrl_c_ends_the_command(tmp_path):
    def step(c):
        # Outside the loop, nothing would make the print come first.
        hl.cond(c == 2, lambda: hl.debug_print("ready"), lambda: None)
        return hl.sqrt(c)

    def endless():
        return hl.while_loop(lambda c: c > 0, step, hl.asarray(2.0))

    hl.export(endless).save(tmp_path / "endless.hostler")
    code = (
        "import signal; signal.signal(2, signal.default_int_handler); import hostler.cli.main as m"
    )
    process = start_python("-c", code + "; m.main()", "run", tmp_path / "endless.hostler")
    status, _, logged = _interrupted(process)
    assert status == 130 and "Traceback" not in logged


def test_a_short_counted_loop_stays_in_the_callers_thread():
    def hlo(function):
        return hl.load(hl.export(function, "f32[4]"))["main"].optimized_hlo(np.ones(4, np.float32))

    assert not interrupts.may_run_long(hlo(lambda x: hl.fori_loop(0, 101, lambda i, c: c * i, x)))
    assert interrupts.may_run_long(hlo(lambda x: hl.while_loop(lambda c: c[0] < 9, hl.exp, x)))

    def loop(step):
        return lambda x: hl.fori_loop(0, 20000, lambda i, c: step(c) * i, x)

    assert not interrupts.may_run_long(hlo(lambda x: loop(hl.sin)(loop(hl.cos)(x))))
    assert interrupts.may_run_long(hlo(loop(loop(hl.cos))))
