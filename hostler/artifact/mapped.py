"""Reads parts of the arrays in a safetensors file, and checks only the blocks that hold them."""

from __future__ import annotations

import mmap
import os
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np

from hostler.artifact import safetensors
from hostler.artifact.safetensors import HostArray
from hostler.errors import ArtifactError
from hostler.ir.types import TensorType

CRC_BLOCK_BYTES = 1 << 16


def summed(chunks: Iterable[Any], sums: bytearray) -> Iterator[Any]:
    """Passes the chunks on, and adds the CRC-32 of each block to `sums`, little-endian."""
    running, filled = 0, 0
    for chunk in chunks:
        yield chunk
        rest = memoryview(chunk)
        while len(rest):
            part, rest = rest[: CRC_BLOCK_BYTES - filled], rest[CRC_BLOCK_BYTES - filled :]
            running, filled = zlib.crc32(part, running), filled + len(part)
            if filled == CRC_BLOCK_BYTES:
                sums += running.to_bytes(4, "little")
                running, filled = 0, 0
    if filled:
        sums += running.to_bytes(4, "little")


class CheckedFile:
    """The `size` bytes from `start`, mapped into memory. It outlives the open file."""

    def __init__(self, file: BinaryIO, start: int, size: int, sums: bytes, name: str) -> None:
        count = -(-size // CRC_BLOCK_BYTES)
        if not 0 < size <= os.fstat(file.fileno()).st_size - start or len(sums) != 4 * count:
            raise ArtifactError(f"{name} is cut short, or its checksums are not its own")
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self.data = np.frombuffer(mapped, np.uint8, size, start)
        self._sums, self._name = np.frombuffer(sums, "<u4"), name
        self._checked = np.zeros(count, bool)

    def check(self, starts: Any, length: int) -> None:
        """Raises unless the `length` bytes from each of `starts` are whole."""
        first, last = np.divmod([starts, np.add(starts, length - 1)], CRC_BLOCK_BYTES)[0]
        for low, high in set(zip(first.tolist(), last.tolist(), strict=True)):
            for number in range(low, high + 1):
                if self._checked[number]:
                    continue
                block = self.data[number * CRC_BLOCK_BYTES :][:CRC_BLOCK_BYTES]
                if zlib.crc32(block.data) != self._sums[number]:
                    raise ArtifactError(f"{self._name} is damaged: a checksum does not match")
                self._checked[number] = True

    def arrays(self) -> dict[str, tuple[TensorType, int]]:
        """The stored type of each array, and where it starts."""
        position = 0

        def read(count: int) -> bytes:
            nonlocal position
            chunk = self.data[position : position + count].tobytes()
            self.check([position], len(chunk))
            position += count
            return chunk

        return {x.name: (x.type, x.start) for x in safetensors.layout(read, len(self.data))}


class Stored:
    """An array that is still in its file."""

    def __init__(self, file: CheckedFile, start: int, type: TensorType) -> None:
        self._file, self._start, self._type = file, start, type
        self.shape: Any = type.shape
        self.dtype = type.dtype

    def __array__(self, dtype: Any = None, copy: Any = None) -> HostArray:
        return self.read([slice(0, size) for size in self.shape])

    def read(self, index: Sequence[slice]) -> HostArray:
        """A copy of a block. Each slice has a start and a stop, and there is one for each axis."""
        width = self.dtype.itemsize
        data = self._file.data[self._start :][: int(self._type.size) * width]
        whole = safetensors.from_stored(data, self._type)
        block = whole[tuple(index)] if index else whole
        if block.size:
            # The block is a number of runs, which reach over the trailing axes that it has whole.
            cut = max((a for a, n in enumerate(block.shape) if n != self.shape[a]), default=0)
            starts = np.array([self._start + block.ctypes.data - data.ctypes.data])
            for size, stride in zip(block.shape[:cut], block.strides, strict=False):
                starts = np.add.outer(starts, np.arange(size) * stride).ravel()
            self._file.check(starts, block.nbytes // len(starts))
        return block.copy()
