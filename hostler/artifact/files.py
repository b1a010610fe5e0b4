"""Opens files for reading and writing, with errors that name them."""

from __future__ import annotations

import contextlib
import os
import secrets
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from hostler.errors import ArgumentError, ArtifactError

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def reading(path: PathLike) -> Iterator[BinaryIO]:
    """An `ArtifactError` from within the block comes out with the file's name."""
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"a path is needed, not a {type(path).__name__}")
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise ArtifactError("it is not a regular file")
        with open(path, "rb") as file:
            yield file
    except OSError as error:
        raise ArtifactError(f"cannot read {path}: {error.strerror or error}") from None
    except ArtifactError as error:
        raise ArtifactError(f"cannot read {path}: {error.message}", *error.notes) from None


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """A new file, which takes the place of `path` only once it is whole and on the disk."""
    final = Path(os.path.realpath(path))
    partial = final.with_name(f".hostler-{secrets.token_hex(6)}.partial")
    try:
        with open(partial, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(FileNotFoundError):
            os.chmod(partial, final.stat().st_mode)
        os.replace(partial, final)
    except OSError as error:
        raise ArtifactError(f"cannot write {path}: {error.strerror or error}") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
