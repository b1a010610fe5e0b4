"""Safetensors as a stream, so that weights pass into and out of a zip with no second copy.

The `safetensors` package takes only a whole file or a whole copy in memory.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from hostler.artifact.signature import MALFORMED, expect
from hostler.errors import ArtifactError
from hostler.ir import dtypes
from hostler.ir.types import TensorType

HostArray = np.ndarray[Any, Any]

MAX_HEADER_BYTES = 100_000_000
CHUNK_BYTES = 1 << 20
# XLA's CPU client uses host memory in place only at this alignment.
ALIGNMENT = 64

_PLAIN = ("bool", "i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64", "bf16", "f16", "f32", "f64")
_CODES = {dtypes.BY_NAME[name]: name.upper() for name in _PLAIN} | {
    dtypes.float8_e4m3fn: "F8_E4M3",
    dtypes.float8_e5m2: "F8_E5M2",
}
_DTYPES = {code: dtype for dtype, code in _CODES.items()} | {"C64": dtypes.complex64}


def stored_type(type: TensorType) -> TensorType:
    """A dtype that not every safetensors reader has is stored as bytes, on a new last axis."""
    if type.dtype in _CODES:
        return type
    return TensorType((*type.shape, type.dtype.itemsize), dtypes.uint8)


def from_stored(array: HostArray, type: TensorType) -> HostArray:
    return array.reshape(-1).view(type.dtype).reshape(type.shape)


def chunks(arrays: Mapping[str, HostArray]) -> Iterator[bytes | memoryview]:
    """The bytes of a safetensors file. Wide dtypes come first, which keeps each one aligned."""
    names = sorted(arrays, key=lambda name: (-arrays[name].dtype.itemsize, name))
    header, offset = {}, 0
    for name in names:
        array = arrays[name]
        stored = stored_type(TensorType(array.shape, array.dtype))
        span = [offset, offset := offset + array.nbytes]
        header[name] = {"dtype": _CODES[stored.dtype], "shape": stored.shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for name in names:
        data = np.ascontiguousarray(arrays[name]).reshape(-1).view(np.uint8).data
        for start in range(0, len(data), CHUNK_BYTES):
            yield data[start : start + CHUNK_BYTES]


def arrays(read: Callable[[int], bytes], size: int) -> Iterator[tuple[str, HostArray]]:
    """Each array of a safetensors file of `size` bytes, in memory of its own, read-only."""
    for name, type in layout(read, size):
        count = int(type.size) * type.dtype.itemsize
        room = np.empty(count + ALIGNMENT, np.uint8)
        start = -room.ctypes.data % ALIGNMENT
        data = room[start : start + count]
        for offset in range(0, count, CHUNK_BYTES):
            wanted = min(CHUNK_BYTES, count - offset)
            if len(chunk := read(wanted)) != wanted:
                raise ArtifactError(f"the data of {name!r} is cut short")
            data.data[offset : offset + wanted] = chunk
        data.flags.writeable = False
        yield name, from_stored(data, type)


def layout(read: Callable[[int], bytes], size: int) -> list[tuple[str, TensorType]]:
    """Reads the header. The arrays follow it in this order, with no gaps."""
    length = int.from_bytes(read(8), "little")
    if not 0 < length <= min(size - 8, MAX_HEADER_BYTES):
        raise ArtifactError("it is not safetensors, or is cut short: it has no whole header")
    try:
        header = json.loads(read(length))
        header.pop("__metadata__", None)
        listed, offset = [], 0
        for name, held in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            type = TensorType([expect(int, n) for n in held["shape"]], _DTYPES[held["dtype"]])
            span = [offset, offset := offset + int(type.size) * type.dtype.itemsize]
            if held["data_offsets"] != span:
                raise ValueError(f"the offsets of {name!r} do not fit its type {type}")
            listed.append((name, type))
    except MALFORMED as error:
        raise ArtifactError("its safetensors header is damaged", repr(error)) from None
    if 8 + length + offset != size:
        raise ArtifactError(
            f"its safetensors header lists {offset} bytes of data, and it has {size - 8 - length}"
        )
    return listed
