import subprocess
import sys

import numpy as np
import pytest

import hostler as hl


def aligned(count, offset=0):
    room = np.arange(count + 32, dtype=np.float32)
    start = (-room.ctypes.data % 64) // 4 + offset
    return room[start : start + count]


def test_numpy_shares_memory_both_ways():
    source = aligned(100)
    shared = hl.from_dlpack(source, copy=False)
    assert np.from_dlpack(shared).ctypes.data == source.ctypes.data
    np.testing.assert_array_equal(shared * 2, source * 2)
    assert np.from_dlpack(hl.from_dlpack(source, copy=True)).ctypes.data != source.ctypes.data


@pytest.mark.parametrize(
    "source", [aligned(6).reshape(2, 3).T, aligned(8)[::2], aligned(4, offset=1)]
)
def test_memory_that_cannot_be_shared_is_copied_or_refused(source):
    np.testing.assert_array_equal(hl.from_dlpack(source) + 0, source)
    with pytest.raises(BufferError, match="cannot be shared"):
        hl.from_dlpack(source, copy=False)


@pytest.mark.parametrize("place", ["cpu", "cuda"])
def test_pytorch_shares_memory_both_ways(place, request):
    torch = pytest.importorskip("torch")
    if place == "cuda":
        request.getfixturevalue("gpu")
    tensor = torch.arange(12, device=place).reshape(3, 4).to(torch.bfloat16)
    shared = hl.from_dlpack(tensor)
    assert (shared.dtype, shared.device) == (hl.bfloat16, hl.devices(place)[0])
    assert torch.from_dlpack(shared).data_ptr() == tensor.data_ptr()
    assert torch.equal(torch.from_dlpack(shared * 2), tensor * 2)


def test_exchange_prints_and_kernels_do_not_import_jax():
    program = """
import sys, numpy as np, hostler as hl
x = hl.from_dlpack(np.eye(300)) + hl.asarray(hl.eye(300), device="cpu")
hl.debug_print("{}", hl.linalg.cholesky(hl.asarray(np.eye(2)))[0, 0])
print(np.from_dlpack(x)[0, 0], "jax" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.stdout.split(), done.stderr) == (["1.0", "2.0", "False"], "")
