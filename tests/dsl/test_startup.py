import gc
import subprocess
import sys

import numpy as np
import pytest

import hostler as hl
from hostler.dsl.numpy.methods import MEMBERS
from tests.processes import run_python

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
        "transforms.batching",
        "transforms.decompose",
        "transforms.derivatives",
        "transforms.patterns",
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


def test_loading_and_calling_import_neither_the_tracer_nor_the_transforms(tmp_path):
    weights = np.eye(3, dtype=np.float32)

    def program(x, k):
        hl.check(x >= 0)
        return {"y": hl.top_k(hl.linalg.cholesky(weights) @ x.T, 1)[0].sum() + k * k}

    for name in ("saved.hostler", "saved.mlirbc"):
        hl.export(program, "f32[n,3]", 1).save(tmp_path / name)
    (total, total_again, modules) = run_python(f"""
import sys, numpy as np, hostler as hl
for name in ("saved.hostler", "saved.mlirbc"):
    model, x = hl.load({str(tmp_path)!r} + "/" + name), np.ones((2, 3), np.float32)
    model.explain(x, 2), hl.describe({str(tmp_path)!r} + "/" + name)
    print(np.asarray(hl.tree.leaves(model(x, 2))[0].block_until_ready()))
print(*sys.modules)
""")
    assert total == total_again == "7.0"
    above = ("hostler.tracing", "hostler.transforms", "hostler.dsl", "hostler.grammar")
    assert [name for name in modules.split() if name.startswith(above)] == []


def test_every_operator_and_method_of_the_library_is_a_member_of_array():
    lazy = "[n for n, x in vars(hl.Array).items() if type(x).__name__ == '_FromLibrary']"
    (declared,) = run_python(f"import hostler as hl; print(*{lazy})")
    assert set(declared.split()) == set(MEMBERS)


def test_threads_may_be_the_first_to_use_different_names():
    code = """
import sys, hostler as hl
from concurrent.futures import ThreadPoolExecutor
sys.setswitchinterval(1e-5)
names = ["jit", "load", "nn", "sin", "grad", "random", "Mesh", "linalg", "export", "Array"]
print(len(list(ThreadPoolExecutor(len(names)).map(lambda name: getattr(hl, name), names))))
"""
    assert run_python(code) == ["10"]


def test_a_later_load_keeps_a_name_that_the_user_replaced():
    code = "import hostler as hl; hl.sin = 7; hl.cos; print(hl.sin)"
    assert run_python(code) == ["7"]
