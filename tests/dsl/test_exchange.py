import subprocess
import sys
import types

import numpy as np
import pytest

import hostler as hl
from hostler.dsl.numpy import dlpack
from hostler.runtime import devices, pjrt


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


VIEWS = [
    lambda x: x.T,
    lambda x: x[1:, 1::2],
    lambda x: x[:, :1].expand(4, 3),
    lambda x: x.reshape(2, 3, 4).permute(2, 0, 1)[1:],
    lambda x: x.reshape(-1)[1:],
    lambda x: x[1, 1],
]


@pytest.mark.parametrize("place", ["cpu", "cuda"])
@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2fnuz", "int16", "bool"])
def test_any_view_of_a_pytorch_tensor_is_copied(name, place, request):
    torch = pytest.importorskip("torch")
    if place == "cuda":
        request.getfixturevalue("gpu")
    for view in VIEWS:
        whole = (torch.arange(24.0) % 7).to(getattr(torch, name)).reshape(4, 6).to(place)
        expected, x = view(whole).cpu().tolist(), hl.from_dlpack(view(whole))
        whole.view(torch.uint8).zero_()
        assert (x.dtype.name, x.device) == (name, hl.devices(place)[0])
        assert np.asarray(hl.stack([x])[0]).tolist() == expected


class Producer:
    """A NumPy array, which DLPack describes with some fields changed."""

    def __init__(self, array, **fields):
        self.array, self.fields = array, fields

    def __dlpack_device__(self):
        return self.fields.get("device_type", 1), 0

    def __dlpack__(self, stream=None, **_):
        assert stream is None
        capsule = self.array.__dlpack__()
        for name, value in self.fields.items():
            setattr(pjrt.read_dlpack(capsule), name, value)
        return capsule


def test_negative_strides_and_an_offset_are_followed_in_a_dtype_that_numpy_lacks():
    values = np.arange(24).astype(hl.bfloat16).reshape(4, 6)
    bits = values.view(np.uint16)[::-1, 4::-2]
    producer = Producer(bits, code=4, data=bits.ctypes.data - 6, byte_offset=6)
    assert np.asarray(hl.from_dlpack(producer)).tolist() == values[::-1, 4::-2].tolist()
    assert hl.jit(lambda: hl.from_dlpack(producer)[0, 0])() == 22


def test_a_producer_s_refusal_is_an_exchange_error():
    torch = pytest.importorskip("torch")
    with pytest.raises(hl.ExchangeError, match="detach"):
        hl.from_dlpack(torch.ones(2, requires_grad=True))


def test_pinned_memory_is_shared_with_the_cpu():
    source = aligned(32)
    shared = hl.from_dlpack(Producer(source, device_type=3), copy=False)
    assert np.from_dlpack(shared).ctypes.data == source.ctypes.data
    np.testing.assert_array_equal(hl.from_dlpack(Producer(source[::2], device_type=3)), source[::2])


def test_a_pinned_pytorch_tensor_is_shared(gpu):
    torch = pytest.importorskip("torch")
    tensor = torch.arange(12).to(torch.bfloat16).reshape(3, 4).pin_memory()
    shared = hl.from_dlpack(tensor, copy=False)
    assert torch.from_dlpack(shared).data_ptr() == tensor.data_ptr()
    assert torch.equal(torch.from_dlpack(hl.from_dlpack(tensor.T, device=gpu)).cpu(), tensor.T)


def test_a_gpu_is_named_by_its_cuda_ordinal(monkeypatch):
    second = object.__new__(hl.Device)
    second.platform, second.index = "gpu", 0
    second._handle = types.SimpleNamespace(local_hardware_id=1)
    x = types.SimpleNamespace(_placed=True, device=second)
    monkeypatch.setattr(devices, "local_devices", lambda _: [second])
    assert dlpack.dlpack_device(x) == (2, 1) and dlpack._device(2, 1) is second
    with pytest.raises(hl.ExchangeError, match=r"CUDA devices \[1\], and not 0"):
        dlpack._device(2, 0)


def test_exchange_prints_and_kernels_do_not_import_jax():
    program = """
import sys, numpy as np, hostler as hl
x = hl.from_dlpack(np.eye(300)) + hl.asarray(hl.eye(300), device="cpu")
hl.debug_print("{}", hl.linalg.cholesky(hl.asarray(np.eye(2)))[0, 0])
print(np.from_dlpack(x)[0, 0], "jax" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.stdout.split(), done.stderr) == (["1.0", "2.0", "False"], "")
