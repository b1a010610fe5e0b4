"""Compiled executables on disk, shared between processes.

An entry is the SHA-256 of an executable, then the executable. It appears by one rename, so a reader
sees it whole or not at all. A cache that cannot be read or written only costs the compile.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
from pathlib import Path

from hostler.runtime import pjrt
from hostler.runtime.settings import megabytes
from hostler.specialize.target import Target

DEFAULT_MEGABYTES = 512
_BLOCK = 4096
_DIGEST_BYTES = 32


def _limit() -> int:
    return megabytes("HOSTLER_CACHE_MB", DEFAULT_MEGABYTES)


def _folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(
        os.environ.get("HOSTLER_CACHE_DIR") or os.path.join(caches, "hostler"), "executables"
    )


def key(bytecode: bytes, target: Target, plan: pjrt.Plan) -> str:
    """The options are those that XLA will use, with XLA_FLAGS as they were when it read them."""
    context = target, list(map(pjrt.describe_device, plan.devices)), pjrt.serialized_options(plan)
    return hashlib.sha256(repr(context).encode() + bytecode).hexdigest()


def is_on() -> bool:
    return _limit() > 0


def read(name: str) -> bytes | None:
    path = _folder() / f"{name}.bin"
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):  # The folder may be read-only.
        os.utime(path)
    executable = entry[_DIGEST_BYTES:]
    return executable if _digest(name, executable) == entry[:_DIGEST_BYTES] else None


def _digest(name: str, executable: bytes) -> bytes:
    digest = hashlib.sha256(name.encode())
    digest.update(executable)
    return digest.digest()


def write(name: str, executable: bytes) -> None:
    folder, limit = _folder(), _limit()
    if len(executable) > limit // 4:
        return
    with contextlib.suppress(OSError):
        # An entry is machine code, so only its owner may put one here.
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        # The ledger grows by a byte per block written, which spares each write a scan.
        with open(folder / "ledger", "ab", buffering=0) as ledger:
            ledger.write(bytes(_blocks(len(executable) + _DIGEST_BYTES)))
            partial = folder / f"{name}.{os.urandom(6).hex()}.bin"
            partial.write_bytes(_digest(name, executable) + executable)
            partial.replace(folder / f"{name}.bin")
            if ledger.tell() * _BLOCK > limit:
                ledger.truncate(_evict(folder, limit * 3 // 4))


def _blocks(size: int) -> int:
    return -(-size // _BLOCK)


def _evict(folder: Path, room: int) -> int:
    """Keeps the most recently used entries that fit. Returns their blocks."""
    entries = []
    for path in folder.glob("*.bin"):
        with contextlib.suppress(FileNotFoundError):
            entries.append((path.stat(), path))
    kept = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
        if (kept + _blocks(status.st_size)) * _BLOCK <= room:
            kept += _blocks(status.st_size)
        else:
            path.unlink(missing_ok=True)
    return kept
