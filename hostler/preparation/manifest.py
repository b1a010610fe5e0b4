"""The manifest of a prepared folder, as docs/prepared-format.md lays it out."""

from __future__ import annotations

import re
import struct
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from hostler.artifact import int_checks, safetensors
from hostler.artifact.safetensors import HostArray
from hostler.artifact.signature import Port, Signature
from hostler.errors import ArgumentError
from hostler.ir import constraints, dtypes
from hostler.ir.ops.effects import template_fields
from hostler.ir.types import TensorType
from hostler.preparation import formulas, targets
from hostler.preparation.entries import PreparedBucket, PreparedEntry
from hostler.preparation.folder import MAGIC, Part, part
from hostler.specialize.outcomes import Check
from hostler.specialize.target import Target

FORMAT_VERSION = 1
# The position, from 1, is the `hostler_dtype` of native/include/hostler.h.
DTYPES = (
    *("bool", "i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64", "f16", "bf16", "f32", "f64"),
    *("c64", "c128", "f8e3m4", "f8e4m3", "f8e4m3fn", "f8e4m3fnuz", "f8e5m2", "f8e5m2fnuz"),
)


def _encoded(held: Any) -> bytes:
    """A tuple is a record, whose fields just follow each other. A list starts with its length."""
    match held:
        case int():
            return struct.pack("<q", held)
        case str():
            return _encoded(held.encode(errors="replace"))
        case bytes():
            return _encoded(len(held)) + held + bytes(8 - len(held) % 8)
        case np.dtype():
            return _encoded(DTYPES.index(dtypes.NAMES[held]) + 1)
        case TensorType():
            return _encoded((held.dtype, list(held.shape)))
        case list():
            return _encoded((len(held), *held))
    return b"".join(map(_encoded, held))


def manifest_of(
    target: Target,
    entries: Sequence[PreparedEntry],
    weights: Mapping[str, HostArray],
    carried: Mapping[str, bytes],
) -> tuple[bytes, list[Part]]:
    """The manifest, and the files that it names."""
    programs = [bucket.program for entry in entries for bucket in entry.buckets]
    used = list(dict.fromkeys(name for entry in entries for name in entry.signature.weights))
    stored, offsets = _weights_file([weights[name] for name in used])
    files = {name: part("file", [data]) for name, data in carried.items()}
    kernels = {kernel.name: kernel for program in programs for kernel in program.kernels}
    listed = [stored, *files.values(), *kernels.values()]
    listed += [own for program in programs for own in (program.module, program.options)]
    parts = {own.name: own for own in listed}
    numbers = {name: number for number, name in enumerate(parts)}
    types = [TensorType(weights[name].shape, weights[name].dtype) for name in used]
    features = list(target.cpu_features) if kernels else []
    body = _encoded(
        (
            (
                target.platform,
                targets.arch_of(target),
                features,
            ),
            max(tuple(map(int, program.version.split(".")[:2])) for program in programs),
            [(own.name, own.size, own.crc) for own in parts.values()],
            [numbers[name] for name in kernels],
            [(name, numbers[own.name]) for name, own in files.items()],
            [(t, numbers[stored.name], at) for t, at in zip(types, offsets, strict=True)],
            [_entry(entry, {name: n for n, name in enumerate(used)}, numbers) for entry in entries],
        )
    )
    return MAGIC + _encoded((FORMAT_VERSION, zlib.crc32(body))) + body, list(parts.values())


def _weights_file(arrays: Sequence[HostArray]) -> tuple[Part, list[int]]:
    """Each array is aligned, so that the CPU runs on the file's own pages."""
    chunks, offsets = list[Any](), [0]
    for array in arrays:
        gap = -array.nbytes % safetensors.ALIGNMENT
        chunks += [np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, bytes(gap)]
        offsets.append(offsets[-1] + array.nbytes + gap)
    return part("weights", chunks), offsets[:-1]


def _entry(entry: PreparedEntry, weights: Mapping[str, int], files: Mapping[str, int]) -> Any:
    signature = entry.signature
    solved = constraints.solve([type.shape for type in signature.input_types])
    names = [solution.symbol.name for solution in solved]
    fixed = {name: low for name, (low, high) in entry.ends.items() if low == high}
    defaults = {i: x for arrays in signature.default_arrays().values() for i, x in arrays.items()}

    def formula(held: Any) -> list[int]:
        return formulas.encoded(held, names)

    def port(own: Port, is_donated: bool = False, default: Any = None) -> Any:
        type = own.type.substitute(fixed)
        known = type.dtype, [n if isinstance(n, int) else -1 for n in type.shape]
        given = [] if default is None else [(list(default.shape), default.tobytes())]
        return own.name, str(type), known, tuple(map(formula, own.type.shape)), is_donated, given

    return (
        entry.name,
        [
            (
                symbol.name,
                entry.ends[symbol.name],
                formula(("floordiv", ("sub", ("axis", argument, axis), offset), scale)),
            )
            for symbol, argument, axis, scale, offset in solved
        ],
        [port(own, i in entry.donated, defaults.get(i)) for i, own in enumerate(signature.inputs)],
        list(map(port, signature.outputs)),
        [(formula(holds), message) for holds, message in _conditions(signature)],
        [weights[name] for name in signature.weights],
        [_bucket(bucket, names, len(signature.outputs), files) for bucket in entry.buckets],
    )


def _conditions(signature: Signature) -> Iterator[tuple[Any, str]]:
    """What a call must meet beyond its types, each with what to say if it does not."""
    for small, large, reason in signature.constraints:
        need = f"the program needs {small} <= {large}"
        yield ("le", small, large), need + f", for {reason}" * bool(reason)
    for value, dtype, location in signature.checks:
        low, high = map(int, dtypes.finite_range(dtype))
        read = dict.fromkeys(repr(signature.inputs[i].name) for i in int_checks.inputs_of(value))
        message = f"an int that comes from {' and '.join(read) or 'the sizes'} does not fit "
        message += dtypes.NAMES[dtype] + f", at {location}" * bool(location)
        yield ("and", ("ge", value, low), ("le", value, high)), message


def _bucket(
    prepared: PreparedBucket, names: list[str], outputs: int, files: Mapping[str, int]
) -> Any:
    bucket, input_types, program = prepared
    served = {name: (0, n) for name, n in bucket.padded} | {n: (k, k) for n, k in bucket.exact}
    checks, first = [], outputs + 1
    for check in program.checks:
        checks.append(_message(check, first))
        first += len(check.shown)
    return (
        (files[program.module.name], files[program.options.name]),
        tuple(served[name] for name in names),
        [names.index(name) for name, _ in bucket.padded],
        tuple(input_types),
        list(program.results),
        checks,
    )


def _message(check: Check, first: int) -> list[Any]:
    """In pieces. `first` is the position in the results of the first array that it shows."""
    try:
        fields = list(template_fields(check.message, len(check.shown)))
    except ArgumentError:
        # Only a file from elsewhere can hold such a message.
        fields = [(check.message, [], "")]
    pieces = [(f"{check.file}:{check.line}: ", -1, -1, 0, -1)]
    for text, positions, spec in fields:
        array, corner, *_ = (*(first + n for n in positions), -1, -1)
        form, digits = re.search("[eEfFgG]$", spec), re.search(r"\.([0-9]+)", spec)
        conversion = ord(form[0].lower()) if form else 0
        pieces.append((text, array, corner, conversion, int(digits[1]) if digits else -1))
    return pieces
