"""Reads StableHLO that has no checksum in a child process, under a cap on time and memory.

MLIR's readers can abort, overflow the stack or never finish on damaged input. The child reads and
verifies the module and writes it anew, so this process sees only what MLIR itself has written.
"""

from __future__ import annotations

import atexit
import os
import re
import signal
import subprocess
import sys
import threading
from typing import IO

import numpy as np

from hostler.artifact import normalize
from hostler.artifact.entries import public_entries
from hostler.artifact.versions import MAGIC
from hostler.compiler import mlir
from hostler.errors import ArtifactError

# The caps, for a small file and for each MiB more.
SECONDS, SECONDS_PER_MIB = 5, 0.5
MEMORY, MEMORY_PER_BYTE = 1 << 30, 40
MAX_TEXT_NESTING = 256
# A child keeps the memory that it has used, so one that has read a large file is let go.
_LARGE_BYTES = 16 << 20

_READ, _REFUSED = b"+", b"-"
_lock = threading.Lock()
# By the id of its parent, since a forked process must not share it.
_children: dict[int, subprocess.Popen[bytes]] = {}


def rewritten(data: bytes) -> bytes:
    """Anyone's StableHLO, as text or bytecode, as a portable artifact that is safe to read."""
    with _lock:
        child, reply = _child(), None
        assert child.stdin is not None and child.stdout is not None
        try:
            _send(child.stdin, data)
            reply = _receive(child.stdout)
        except BrokenPipeError:
            pass
        finally:
            if reply is None or len(data) > _LARGE_BYTES:
                _stop()
    if reply is None:
        slow = child.returncode == -signal.SIGPROF
        outcome = "ran out of time" if slow else "crashed or ran out of memory"
        raise ArtifactError(f"it is damaged: MLIR's reader {outcome} on it, in a child process")
    if reply[:1] == _REFUSED:
        raise ArtifactError(*reply[1:].decode().split("\n"))
    return reply[1:]


def _child() -> subprocess.Popen[bytes]:
    child = _children.get(os.getpid())
    if child is None or child.poll() is not None:
        _stop()
        start = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
        child = _children[os.getpid()] = subprocess.Popen(
            [sys.executable, "-c", start, *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        )
    return child


@atexit.register
def _stop() -> None:
    if child := _children.pop(os.getpid(), None):
        with child:
            child.kill()


def _send(pipe: IO[bytes], data: bytes) -> None:
    for part in (len(data).to_bytes(8, "little"), data):
        rest = memoryview(part)
        while rest:
            rest = rest[os.write(pipe.fileno(), rest) :]


def _receive(pipe: IO[bytes]) -> bytes | None:
    """None if the other side has gone."""
    with open(pipe.fileno(), "rb", closefd=False) as buffered:
        size = int.from_bytes(buffered.read(8), "little")
        data = buffered.read(size)
    return data if size and len(data) == size else None


def serve() -> None:
    """The child's whole life."""
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _, ceiling = resource.getrlimit(resource.RLIMIT_DATA)
    while (data := _receive(sys.stdin.buffer)) is not None:
        memory = MEMORY + MEMORY_PER_BYTE * len(data)
        memory = memory if ceiling == resource.RLIM_INFINITY else min(memory, ceiling)
        resource.setrlimit(resource.RLIMIT_DATA, (memory, ceiling))
        # The processor's time, so that a busy machine does not make a sound file look damaged.
        signal.setitimer(signal.ITIMER_PROF, SECONDS + SECONDS_PER_MIB * (len(data) >> 20))
        try:
            reply = _READ + _rewrite(data)
        except ArtifactError as error:
            reply = _REFUSED + "\n".join([error.message, *error.notes]).encode(errors="replace")
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_DATA, (ceiling, ceiling))
        _send(sys.stdout.buffer, reply)


def _rewrite(data: bytes) -> bytes:
    is_text = not data.startswith(MAGIC)
    if is_text:
        _check_nesting(data)
    try:
        bytecode = normalize.to_portable(data)
        public_entries(bytecode)
    except mlir.MlirFailure as failure:
        raise normalize.reading_error(failure, data if is_text else None) from None
    except (UnicodeError, MemoryError) as error:
        cause = "a name is not UTF-8" if isinstance(error, UnicodeError) else "it claims too much"
        raise ArtifactError(f"it is damaged: {cause}") from None
    return bytecode


def _check_nesting(text: bytes) -> None:
    code = re.sub(rb'"(?:[^"\\\n]++|\\.)*+"|//[^\n]*|->', b"", text)
    brackets = np.frombuffer(code.translate(None, bytes(set(range(256)) - set(b"([{<>}])"))), "u1")
    steps = np.where(np.isin(brackets, list(b"([{<")), 1, -1)
    if np.cumsum(steps).max(initial=0) > MAX_TEXT_NESTING:
        raise ArtifactError(f"its brackets nest more than {MAX_TEXT_NESTING} deep")
