"""`hl.describe`'s facts, for people."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rich.filesize import decimal

from hostler.display import table

if TYPE_CHECKING:
    from hostler.preparation.entries import PreparedEntry

_KINDS = {
    "bundle": "a bundle",
    "bytecode": "StableHLO bytecode",
    "text": "StableHLO text",
    "onnx": "an ONNX model, as imported",
    "artifact": "a source program",
}


def versions(facts: Mapping[str, Any]) -> str:
    written = f"written as StableHLO {facts['target']}; " if facts["target"] else ""
    return f"{written}the oldest version it could target is {facts['oldest_target']}"


def inspection(name: str, facts: Mapping[str, Any]) -> Iterator[str]:
    form = f" of format version {facts['format_version']}" if facts["format_version"] else ""
    size = "" if facts["bytes"] is None else f", {decimal(facts['bytes'])}"
    yield f"{name}: {_KINDS[facts['kind']]}{form}{size}"
    yield versions(facts)
    yield "\nentry points"
    for entry, held in facts["entry_points"].items():
        yield f"  {entry}{held.get('signature') or ': ' + held['unsupported']}"
        for size, ends in held.get("sizes", {}).items():
            if ends["min"] or ends["max"] is not None:
                top = "" if ends["max"] is None else f" <= {ends['max']}"
                yield f"    where {ends['min']} <= {size}{top}"
        for need in held.get("constraints", ()):
            yield f"    where {need['small']} <= {need['large']}, for {need['reason']}"
    weights = facts["weights"]
    yield f"\nweights: {len(weights)}, {decimal(sum(w['bytes'] for w in weights.values()))}"
    yield from table(
        (key, f"{w['dtype']}[{','.join(map(str, w['shape']))}]", decimal(w["bytes"]))
        for key, w in weights.items()
    )
    if files := facts["files"]:
        yield f"\nfiles: {len(files)}"
        yield from table((key, decimal(held["bytes"])) for key, held in files.items())
    yield f"\nops: {sum(facts['ops'].values())}"
    yield from table(facts["ops"].items())
    yield f"\ncomposites: {sum(held['count'] for held in facts['composites'])}"
    yield from table(
        (c["name"], f"version {c['version']}", c["count"]) for c in facts["composites"]
    )
    if facts["custom_calls"]:
        yield f"\ncustom calls, which are not portable: {', '.join(facts['custom_calls'])}"


def quantization(outcomes: dict[str, str]) -> list[str]:
    """A line for each outcome, with the first weights that had it."""
    names: dict[str, list[str]] = {}
    for name, outcome in outcomes.items():
        names.setdefault(outcome, []).append(name)
    return [
        f"{outcome} ({', '.join(found[:2])}{f' and {len(found) - 2} more' * (len(found) > 2)})"
        for outcome, found in sorted(names.items())
    ]


def preparation(entries: Sequence[PreparedEntry]) -> Iterator[str]:
    """For each entry point: its buckets, its kernels, and what it does without."""
    for entry in entries:
        programs = [prepared.program for prepared in entry.buckets]
        yield f"{entry.name}: {len(programs)} program{'s' * (len(programs) > 1)}"
        padded = [dict(prepared.bucket.padded) for prepared in entry.buckets]
        for size in padded[0]:
            yield f"  {size} is padded to {', '.join(map(str, sorted({p[size] for p in padded})))}"
        yield from (f"  {size} is exact: {reason}" for size, reason in entry.exact.items())
        choices = [choice for program in programs for choice in program.choices]
        if kernels := sorted({choice.kernel for choice in choices if choice.kernel}):
            yield f"  kernels: {'; '.join(kernels)}"
        refused = [choice for choice in choices if choice.is_refused]
        yield from sorted({f"  {x.site} runs in its portable form: {x.reason}" for x in refused})
        yield from sorted({f"  {loss}" for program in programs for loss in program.losses})
