"""Writes a prepared folder, so that a reader finds the old one or the new one, whole.

Every file but the manifest is named by its content, and the manifest is replaced last.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import re
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from hostler.artifact import files
from hostler.errors import ArtifactError

MANIFEST, MAGIC = "manifest.bin", b"HOSTLERP"
_SUFFIXES = {"program": "mlirbc", "options": "pb", "kernel": "so", "weights": "bin", "file": "bin"}
_DIGITS = 32
_PART = "|".join(rf"{kind}-[0-9a-f]{{{_DIGITS}}}\.{suffix}" for kind, suffix in _SUFFIXES.items())
# A part, or what the runner has compiled from one.
_OURS = re.compile(rf"({_PART})|cache/({_PART})\..+")


class Part(NamedTuple):
    """One file of the folder."""

    name: str
    size: int
    crc: int
    chunks: Sequence[files.Bytes]


def part(kind: str, chunks: Sequence[files.Bytes]) -> Part:
    digest, crc = hashlib.sha256(), 0
    for chunk in chunks:
        digest.update(chunk)
        crc = zlib.crc32(chunk, crc)
    name = f"{kind}-{digest.hexdigest()[:_DIGITS]}.{_SUFFIXES[kind]}"
    return Part(name, sum(map(len, chunks)), crc, chunks)


def write(folder: Path, manifest: bytes, parts: Iterable[Part]) -> None:
    """It removes what an earlier `prepare` left there, and no other file."""
    contents = {part.name: part.chunks for part in parts} | {MANIFEST: [manifest]}
    try:
        with contextlib.suppress(FileNotFoundError), open(folder / MANIFEST, "rb") as old:
            if not MAGIC.startswith(old.read(len(MAGIC))):
                raise OSError(f"it holds a {MANIFEST} that is not hostler's")
        folder.mkdir(parents=True, exist_ok=True)
        with files.descriptor(folder, os.O_RDONLY) as held:
            # It keeps out the runner's opens, and other writers. Not every file system has locks.
            with contextlib.suppress(OSError):
                fcntl.flock(held, fcntl.LOCK_EX)
            for name, chunks in contents.items():
                with files.replacing(folder / name) as file:
                    file.writelines(chunks)
            for path in [*folder.iterdir(), *folder.glob("cache/*")]:
                found = _OURS.fullmatch(path.relative_to(folder).as_posix())
                if found and (found[1] or found[2]) not in contents:
                    files.remove(path)
    except OSError as error:
        raise ArtifactError(f"cannot write {folder}: {error.strerror or error}") from None
