"""Derivatives of the Fourier transform and of top-k."""

from __future__ import annotations

from hostler.ir import build, dtypes, ops
from hostler.ir.builder import emit
from hostler.ir.graph import Value
from hostler.transforms.derivatives.tables import LINEAR, TANGENTS, Tangents, Values


@LINEAR.rule(ops.Fft)
def _fft(op: ops.Fft, ct: Value, xs: Values, index: int) -> Value:
    length = op.lengths[-1]
    if op.kind == "rfft":
        whole = build.pad_axis(ct, -1, 0, length - ct.shape[-1])
        return build.real(emit(op.replace(kind="fft"), whole))
    if op.kind == "irfft":
        spectrum = emit(op.replace(kind="rfft"), ct)
        # Each frequency but 0 and the highest also stands for its negative.
        twice = build.iota(spectrum.shape[-1:], 0) * 2
        paired = build.convert((twice > 0) & (twice < length), dtypes.real_part(ct.dtype))
        weight = (paired + 1) / length
        return build.make_complex(build.real(spectrum) * weight, -build.imag(spectrum) * weight)
    # The matrix of a complex transform is symmetric.
    return emit(op, ct)


@TANGENTS.rule(ops.TopK)
def _top_k(op: ops.TopK, xs: Values, results: Values, tangents: Values) -> Tangents:
    return [build.take_along(tangents[0], results[1], -1), None]
