"""The discrete Fourier transform."""

from __future__ import annotations

from hostler.errors import ShapeError
from hostler.ir import dtypes
from hostler.ir.ops.base import Op, Types, attributed
from hostler.ir.types import TensorType


@attributed
class Fft(Op):
    """The transform of the last one to three axes, of signals with these `lengths`.

    "fft" and "ifft" are complex. "rfft" takes real signals and keeps `n // 2 + 1` frequencies of
    the last axis. "irfft" undoes that for one axis, and ignores the imaginary parts that a real
    signal cannot have. The two inverses divide by the number of points.
    """

    kind: str
    lengths: tuple[int, ...]

    def result_types(self, x: TensorType) -> Types:
        self.check_choice("kind", self.kind, ("fft", "ifft", "rfft", "irfft"))
        real = frozenset({dtypes.float32, dtypes.float64})
        self.check_dtype(x, real if self.kind == "rfft" else dtypes.COMPLEX)
        count, most = len(self.lengths), 1 if self.kind == "irfft" else 3
        if not 1 <= count <= most or not all(isinstance(n, int) and n > 0 for n in self.lengths):
            raise ShapeError(
                f"{self.kind} takes up to {most} fixed, positive lengths, not {self.lengths}"
            )
        halved = (*self.lengths[:-1], self.lengths[-1] // 2 + 1)
        taken, given = {"rfft": (self.lengths, halved), "irfft": (halved, self.lengths)}.get(
            self.kind, (self.lengths, self.lengths)
        )
        if x.shape[-count:] != taken:
            raise ShapeError(
                f"{self.kind} of the lengths {self.lengths} needs last axes of {taken}, and got {x}"
            )
        part = dtypes.real_part(x.dtype)
        dtype = part if self.kind == "irfft" else dtypes.BY_NAME[f"c{16 * part.itemsize}"]
        return (TensorType(x.shape[:-count] + given, dtype),)
