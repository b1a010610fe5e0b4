"""The programs that serve each entry point's ranges of sizes."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hostler.artifact.signature import Entry, Signature
from hostler.errors import ArgumentError, ArtifactError
from hostler.ir.types import TensorType
from hostler.preparation.programs import Program, ProgramWriter
from hostler.runtime.bucket_plan import Bucket, BucketPlan, CannotPad
from hostler.specialize.core import Options
from hostler.tracing.linking import padder_of


class PreparedBucket(NamedTuple):
    bucket: Bucket
    # Of the arguments, as they are padded.
    input_types: Sequence[TensorType]
    program: Program


class PreparedEntry(NamedTuple):
    name: str
    signature: Signature
    # The lowest and the highest value of each size.
    ends: Mapping[str, tuple[int, int]]
    donated: Sequence[int]
    # The smallest first.
    buckets: Sequence[PreparedBucket]
    # Why each size that has a range is not padded.
    exact: Mapping[str, str]


def prepare_entry(
    name: str,
    entry: Entry,
    weights: Sequence[TensorType],
    ranges: Mapping[str, tuple[int, int]],
    capacities: Mapping[str, Sequence[int]],
    options: Options,
    writer: ProgramWriter,
) -> PreparedEntry:
    plan = BucketPlan(entry, padder_of(name, entry, weights), capacities)
    signature, ends = plan.signature, plan.ends(ranges, "write --size {}=1:128")
    single = [size for size, (low, high) in ends.items() if low == high]
    plan.keep_exact(CannotPad(single, ""))
    if len(single) < len(ends) and not signature.knows_outputs:
        raise ArtifactError(
            f"the sizes of the results of {name!r} are not known, so it takes no range of sizes",
            "pass the file through `hostler compile` first",
        )

    def prepare_bucket(bucket: Bucket) -> PreparedBucket:
        padded, own_options = plan.program(bucket, options)
        assert padded.signature is not None
        types = [type.substitute(dict(bucket.exact)) for type in padded.signature.input_types]
        program = writer.write(padded, [*types, *weights], own_options)
        return PreparedBucket(bucket, types[bool(bucket.padded) :], program)

    while True:
        try:
            buckets = sorted(map(plan.closest, plan.covering(ends)), key=lambda b: b.volume)
            prepared = list(map(prepare_bucket, buckets))
            break
        except CannotPad as refusal:
            plan.keep_exact(refusal)
    if not prepared:
        needs = (f"it needs {a} <= {b}, for {why}" for a, b, why in signature.constraints)
        raise ArgumentError(f"none of these sizes suit {name!r}", *needs)
    if not signature.knows_outputs:
        found = zip(signature.outputs, prepared[0].program.results, strict=False)
        outputs = tuple(port._replace(type=type) for port, type in found)
        signature = dataclasses.replace(signature, outputs=outputs)
    exact = {size: reason for size, reason in plan.exact.items() if size not in single}
    return PreparedEntry(name, signature, ends, options.donated, prepared, exact)
