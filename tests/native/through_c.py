"""A pytest plugin that has the C runner compute every result, so that any test judges it.

    pytest -p tests.native.through_c tests/ir

The CPU's PJRT plugin is another XLA than jaxlib's, with faults of its own. A program on a mesh, or
with a callback or a check, still runs in jaxlib.
"""

import ctypes
import dataclasses
import shutil
import tempfile
import weakref
from pathlib import Path

import numpy as np
import pytest

import hostler as hl
from hostler.artifact.bundle import Contents
from hostler.ir import dtypes
from hostler.preparation import manifest, targets
from hostler.preparation.prepare import prepare
from hostler.runtime import buffers, interrupts
from hostler.runtime.executable import Executable
from tests.native import runner


class CArray(ctypes.Structure):
    _fields_ = (
        ("dtype", ctypes.c_int),
        ("rank", ctypes.c_size_t),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("data", ctypes.c_void_p),
        ("buffer", ctypes.c_void_p),
    )


def as_c_array(x):
    code = manifest.DTYPES.index(dtypes.NAMES[x.dtype]) + 1
    return CArray(code, x.ndim, (ctypes.c_int64 * x.ndim)(*x.shape), x.ctypes.data)


def opened(library, executable):
    signature, types = executable.entry.signature, executable.input_types
    sizes = signature.bind(types[: len(signature.inputs)])
    signature = signature.with_weights_as_inputs(types[len(signature.inputs) :])
    entry = dataclasses.replace(
        executable.entry, signature=dataclasses.replace(signature, checks=())
    )
    folder, model = Path(tempfile.mkdtemp()), ctypes.c_void_p()
    prepare(
        hl.Artifact(Contents({"main": entry}, {}, None)),
        folder,
        targets.target_for(executable.device.platform, None),
        ranges={name: (size, size) for name, size in sizes.items()},
        kernels=executable.options.kernels,
    )
    status = library.hostler_open(bytes(folder), None, b"", ctypes.byref(model))
    shutil.rmtree(folder)
    assert status == 0, library.hostler_error()
    weakref.finalize(executable, library.hostler_close, model).atexit = False
    return model


def call(library, model, arrays, types):
    size = ctypes.c_size_t
    inputs, outputs = (CArray * len(arrays))(*map(as_c_array, arrays)), (CArray * len(types))()
    status = library.hostler_call(model, None, inputs, size(len(inputs)), outputs, size(len(types)))
    assert status == 0, library.hostler_error()
    results = [np.empty(type.shape, type.dtype) for type in types]
    for output, y in zip(outputs, results, strict=True):
        room = ctypes.c_void_p(y.ctypes.data), size(y.nbytes)
        assert library.hostler_read(ctypes.byref(output), *room) == 0, library.hostler_error()
    library.hostler_release(outputs, size(len(types)))
    return results


@pytest.fixture(scope="session", autouse=True)
def _run_in_c(tmp_path_factory):
    library = ctypes.CDLL(runner.build(tmp_path_factory, sanitize=False) / "libhostler.so")
    library.hostler_error.restype = ctypes.c_char_p
    models, run_in_jaxlib = weakref.WeakKeyDictionary(), Executable.run

    def run(executable, held):
        if executable.effects or executable.checks or isinstance(executable.device, hl.Mesh):
            return run_in_jaxlib(executable, held)
        if executable not in models:
            models[executable] = opened(library, executable)
        arrays = [np.array(buffers.to_host(x), order="C") for x in held]
        results = call(library, models[executable], arrays, executable.output_types)
        return list(map(buffers.to_device, results, executable.results)), []

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Executable, "run", run)
        # Else a call starts its executable directly.
        patch.setattr(interrupts, "may_run_long", lambda hlo: True)
        yield
