import gc
import subprocess
import sys

import pytest

import hostler as hl

_SMALL_PROGRAM = """
import gc, sys, hostler as hl
hl.jit(lambda x: hl.sum(hl.tanh(x)))(hl.ones(3))
assert gc.isenabled()
print(*sys.modules)
"""


def test_a_small_program_loads_only_what_it_needs():
    done = subprocess.run([sys.executable, "-c", _SMALL_PROGRAM], capture_output=True, check=True)
    later = {
        "dsl.nn",
        "dsl.linalg",
        "dsl.random",
        "specialize.kernels.swap",
        "transforms.derivatives",
    }
    assert {f"hostler.{name}" for name in later}.isdisjoint(done.stdout.decode().split())


def test_names_that_load_later_are_listed_and_found():
    assert {"nn", "grad", "load", "jit", "sin"} <= set(hl.__all__) <= set(dir(hl))
    assert all(hasattr(hl, name) for name in hl.__all__)
    with pytest.raises(AttributeError, match="no attribute 'absent'"):
        hl.absent  # noqa: B018


@pytest.mark.parametrize("was_on", [True, False])
def test_a_failed_trace_leaves_the_collector_as_it_was(was_on):
    (gc.enable if was_on else gc.disable)()
    try:
        with pytest.raises(hl.ShapeError):
            hl.trace(lambda x: x @ x, "f32[2,3]")
        assert gc.isenabled() == was_on
    finally:
        gc.enable()
