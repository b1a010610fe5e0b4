"""Opens files for reading and writing, with errors that name them.

A writer holds a shared `flock` on each file that it has not finished with. The kernel drops the
lock when the writer dies, which is how a later save tells a leftover from a file in progress.
"""

from __future__ import annotations

import contextlib
import fcntl
import io
import os
import re
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from hostler.errors import ArgumentError, ArtifactError

PathLike = str | os.PathLike[str]
Bytes = bytes | bytearray | memoryview
# A file, or what it holds.
Source = PathLike | Bytes

_PARTIAL = re.compile(r"\.hostler-[0-9a-f]{12}\.partial")


@contextlib.contextmanager
def reading(source: Source) -> Iterator[BinaryIO]:
    """An `ArtifactError` from within the block comes out with the file's name."""
    if not isinstance(source, str | os.PathLike | Bytes):
        raise ArgumentError(f"a path is needed, not a {type(source).__name__}")
    with naming(source):
        if isinstance(source, Bytes):
            yield io.BytesIO(bytes(source))
            return
        if not stat.S_ISREG(os.stat(source).st_mode):
            raise ArtifactError("it is not a regular file")
        with open(source, "rb") as file:
            yield file


@contextlib.contextmanager
def naming(source: Source) -> Iterator[None]:
    name = "the bytes" if isinstance(source, Bytes) else source
    try:
        yield
    except OSError as error:
        raise ArtifactError(f"cannot read {name}: {error.strerror or error}") from None
    except ArtifactError as error:
        raise ArtifactError(f"cannot read {name}: {error.message}", *error.notes) from None


def suffix(source: Source) -> str:
    return Path(source).suffix.lower() if isinstance(source, str | os.PathLike) else ""


def size_of(file: BinaryIO) -> int:
    """It also goes back to the start."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    return size


def is_safe_name(name: object) -> bool:
    """Whether it is a relative path that stays inside any folder that it is joined to."""
    if not isinstance(name, str) or not name.isprintable() or len(name.encode()) > 255:
        return False
    return not set(name) & set("\\:") and not set(name.split("/")) & {"", ".", ".."}


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """A new file, which takes the place of `path` only once it is whole and on the disk.

    A symlink is followed, and the old file's mode and, where allowed, its owner are kept.
    """
    final = Path(os.path.realpath(path))
    try:
        old = final.stat() if os.path.lexists(final) else None
        if old and not stat.S_ISREG(old.st_mode):
            raise OSError("it is not a regular file")
        clear_leftovers(final.parent)
        file = create(final.parent, ".hostler-{:.12}.partial", 0o600 if old else 0o666)
        try:
            with file:
                yield file
                sync(file)
                if old:
                    for owner in ((-1, old.st_gid), (old.st_uid, -1)):
                        with contextlib.suppress(OSError):
                            os.fchown(file.fileno(), *owner)
                    os.fchmod(file.fileno(), stat.S_IMODE(old.st_mode))
                os.replace(file.name, final)
        finally:
            remove(file.name)
    except OSError as error:
        raise ArtifactError(f"cannot write {path}: {error.strerror or error}") from None
    # Not every file system can put a folder on the disk.
    with contextlib.suppress(OSError), descriptor(final.parent, os.O_RDONLY) as folder:
        os.fsync(folder)


def create(folder: Path, pattern: str, mode: int = 0o666) -> BinaryIO:
    """A new file, locked until it is closed. 16 random hex digits fill in the name's `pattern`."""
    while True:
        path = folder / pattern.format(os.urandom(8).hex())
        file = open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode))  # noqa: SIM115
        if lock(file):
            return file
        file.close()


def lock(file: BinaryIO) -> bool:
    """Keeps `clear_leftovers` from the file until it is closed. False if that came first."""
    with contextlib.suppress(OSError):
        fcntl.flock(file, fcntl.LOCK_SH)
    return os.path.exists(file.name)


def clear_leftovers(
    folder: Path,
    names: re.Pattern[str] = _PARTIAL,
    is_needed: Callable[[str], bool] = lambda name: False,
) -> None:
    """Removes the files of these names whose writers are gone. With no `flock` it removes none."""
    with contextlib.suppress(OSError):
        for name in filter(names.fullmatch, os.listdir(folder)):
            flags = os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK
            with contextlib.suppress(OSError), descriptor(folder / name, flags) as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                # Only now, since until its writer let go the file could still become needed.
                if not is_needed(name):
                    remove(folder / name)


def sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def remove(path: PathLike) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


@contextlib.contextmanager
def descriptor(path: Path, flags: int) -> Iterator[int]:
    opened = os.open(path, flags)
    try:
        yield opened
    finally:
        os.close(opened)
