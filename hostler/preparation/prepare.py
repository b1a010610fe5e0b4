"""From an artifact to a prepared folder."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from hostler.artifact.artifact import Artifact
from hostler.artifact.signature import Entry, check_donated, require_sizes, symbols
from hostler.errors import ArgumentError, ArtifactError
from hostler.importers.stablehlo.rewriting import from_stablehlo
from hostler.ir.types import TensorType
from hostler.preparation import folder
from hostler.preparation.entries import PreparedEntry, prepare_entry
from hostler.preparation.manifest import manifest_of
from hostler.preparation.programs import ProgramWriter
from hostler.runtime import capacities
from hostler.specialize.core import Options
from hostler.specialize.target import Target


def prepare(
    artifact: Artifact,
    output: Path,
    target: Target,
    *,
    ranges: Mapping[str, tuple[int, int]],
    buckets: capacities.Requested = None,
    names: Sequence[str] = (),
    donated: Sequence[str] = (),
    kernels: str = "auto",
) -> list[PreparedEntry]:
    """With no `names`, it takes every entry point that can be called."""
    if any(map(_has_unbalanced_eig, artifact._contents.entries.values())):
        artifact = from_stablehlo(artifact, target=artifact.target)
    held, weights = artifact._contents.entries, artifact.weights
    names = names or [name for name, entry in held.items() if entry.signature] or list(held)
    signatures = {}
    for name in names:
        if name not in held:
            listed = ", ".join(map(repr, list(held)[:20]))
            raise ArgumentError(f"there is no entry point {name!r}", f"there is {listed}")
        if (signature := held[name].signature) is None:
            raise ArtifactError(f"{name!r} cannot be called: {held[name].refusal}")
        signatures[name] = signature
    sizes = [symbol.name for own in signatures.values() for symbol in symbols(own.input_types)]
    require_sizes(ranges, sizes)
    check_donated(donated, signatures.values())
    listed_capacities, writer = capacities.checked(buckets, sizes) or {}, ProgramWriter(target)
    entries = []
    for name, signature in signatures.items():
        types = [TensorType(weights[n].shape, weights[n].dtype) for n in signature.weights]
        options = Options(kernels, signature.inputs_of(donated))
        entries.append(
            prepare_entry(name, held[name], types, ranges, listed_capacities, options, writer)
        )
    folder.write(output, *manifest_of(target, entries, weights, artifact.files))
    return entries


def _has_unbalanced_eig(entry: Entry) -> bool:
    """The first release's portable form does not balance, and C has no LAPACK to take its place."""
    is_first_release = entry.signature is not None and not entry.signature.derivatives
    return is_first_release and b"hostler.eig" in entry.bytecode
