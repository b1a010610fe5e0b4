"""Derivatives of the Fourier transform and of top-k."""

from __future__ import annotations

from hostler.ir import dtypes, ops
from hostler.ir.builder import emit
from hostler.ir.emit import prims
from hostler.ir.graph import Value
from hostler.transforms.derivatives.tables import LINEAR, TANGENTS, Tangents, Values


@LINEAR.rule(ops.Fft)
def _fft(op: ops.Fft, ct: Value, xs: Values, index: int) -> Value:
    length = op.lengths[-1]
    if op.kind == "rfft":
        whole = prims.pad_axis(ct, -1, 0, length - ct.shape[-1])
        return prims.real(emit(op.replace(kind="fft"), whole))
    if op.kind == "irfft":
        spectrum = emit(op.replace(kind="rfft"), ct)
        # Each frequency but 0 and the highest also stands for its negative.
        twice = prims.iota(spectrum.shape[-1:], 0) * 2
        paired = prims.convert((twice > 0) & (twice < length), dtypes.real_part(ct.dtype))
        weight = (paired + 1) / length
        return prims.make_complex(prims.real(spectrum) * weight, -prims.imag(spectrum) * weight)
    # The matrix of a complex transform is symmetric.
    return emit(op, ct)


@TANGENTS.rule(ops.TopK)
def _top_k(op: ops.TopK, xs: Values, results: Values, tangents: Values) -> Tangents:
    return [prims.take_along(tangents[0], results[1], -1), None]
