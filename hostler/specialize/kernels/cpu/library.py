"""Compiles the C++ files of this folder with the system's compiler, and loads them.

A library is one file, built for one instruction set and one set of macros. The target of its custom
call spells all three, so a program from the disk cache still says which libraries it needs.
"""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import os
import re
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import jaxlib

from hostler.specialize import disk_cache
from hostler.specialize.target import CPP_PREFIX, Target

FOLDER = Path(__file__).parent
_XLA_HEADERS = Path(jaxlib.__file__).parent / "include"
_FLAGS = (
    *("-std=c++17", "-O2", "-ffp-contract=fast", "-fno-math-errno", "-fno-strict-aliasing"),
    *("-fno-exceptions", "-shared", "-fPIC", "-fvisibility=hidden"),
)
# Best first, each with the features that it needs.
INSTRUCTION_SETS = {
    "avx512": ("avx2", "fma", "f16c", "avx512f", "avx512bw", "avx512dq", "avx512vl"),
    "avx2": ("avx2", "fma", "f16c"),
    "plain": (),
}
_BUILD_SECONDS = 300
# By a library's name, a user's source that is compiled into it.
_texts: dict[str, str] = {}


class BuildFailure(Exception):
    """Its message is for `explain()`."""


def instruction_set(target: Target) -> str:
    found = set(target.cpu_features)
    return next(name for name, needed in INSTRUCTION_SETS.items() if found.issuperset(needed))


def is_wide(target: Target) -> bool:
    """Whether our arithmetic can keep up with XLA's, which has code for more kinds of processor."""
    return instruction_set(target) != "plain"


def name_for(source: str, target: Target, **macros: str | int) -> str:
    """The library of `source`.cc. Each macro's value is a number or an identifier."""
    defined = [f"{name}={value}" for name, value in sorted(macros.items())]
    return CPP_PREFIX + ".".join([source, instruction_set(target), *defined])


def name_for_text(text: str, target: Target) -> str:
    """The library of own.cc with a user's source, which only this process can build."""
    name = name_for("own", target, TEXT=hashlib.sha256(text.encode()).hexdigest())
    _texts[name] = text
    return name


def title(name: str) -> str:
    source, instructions, *_ = name.removeprefix(CPP_PREFIX).split(".")
    return f"C++ {source.replace('_', ' ')}, {instructions}"


def names_in(bytecode: bytes) -> list[str]:
    # MLIR ends each string of its table with a zero.
    found = re.findall(re.escape(CPP_PREFIX.encode()) + rb"[\w.=]+(?=\0)", bytecode)
    return sorted({name.decode() for name in found})


def compiler() -> str:
    return os.environ.get("CXX", "").strip() or "c++"


def arguments_for(name: str) -> list[str]:
    """What the compiler is given to build a library, but for where to put it."""
    source, instructions, *defined = name.removeprefix(CPP_PREFIX).split(".")
    options = [f"-m{feature}" for feature in INSTRUCTION_SETS[instructions]]
    options += [f"-D{macro}" for macro in defined]
    paths = ["-isystem", str(_XLA_HEADERS), str(FOLDER / f"{source}.cc")]
    return [*_FLAGS, *options, *paths]


def load(name: str) -> int:
    """The address of the library's FFI handler."""
    try:
        # One from the disk cache may have been built on a system with another C library.
        with contextlib.suppress(OSError):
            return _handler_in(compiled(name))
        return _handler_in(compiled(name, afresh=True))
    except (OSError, AttributeError) as error:
        raise BuildFailure(f"the C++ library cannot be loaded: {error}") from None


def compiled(name: str, afresh: bool = False) -> bytes:
    """The shared object. It comes from the disk cache, or is built."""
    key = _key(name)
    if not afresh and disk_cache.is_on() and (stored := disk_cache.read(key)) is not None:
        return stored
    built = build(arguments_for(name), _texts.get(name, ""))
    if disk_cache.is_on():
        disk_cache.write(key, built)
    return built


def _key(name: str) -> str:
    source = FOLDER / arguments_for(name)[-1]
    files = [source, *sorted(FOLDER.glob("*.h")), _XLA_HEADERS / "xla/ffi/api/c_api.h"]
    system = os.uname()
    context = name, compiler(), _FLAGS, system.sysname, system.machine
    return hashlib.sha256(repr((context, [f.read_bytes() for f in files])).encode()).hexdigest()


def build(arguments: Sequence[str], text: str = "") -> bytes:
    """`text` is one more source file."""
    with tempfile.TemporaryDirectory(prefix="hostler-") as folder:
        path = Path(folder, "kernel.so")
        try:
            done = subprocess.run(
                [
                    *shlex.split(compiler()),
                    *arguments,
                    *["-xc++", "-"] * bool(text),
                    "-o",
                    str(path),
                ],
                input=text,
                capture_output=True,
                errors="replace",
                timeout=_BUILD_SECONDS,
            )
        except (OSError, ValueError, subprocess.TimeoutExpired) as error:
            cause = "it ran too long" if isinstance(error, subprocess.TimeoutExpired) else error
            raise BuildFailure(
                f"the C++ compiler {compiler()!r} cannot be run; set CXX to one ({cause})"
            ) from None
        if done.returncode:
            lines = [*done.stderr.splitlines(), f"exit status {done.returncode}"]
            cause = next((line for line in lines if "error" in line), lines[0])
            raise BuildFailure(f"the C++ compiler {compiler()!r} failed: {cause}")
        return path.read_bytes()


def _handler_in(library: bytes) -> int:
    """Loads a private copy, which no eviction and no other process can change."""
    with tempfile.NamedTemporaryFile(prefix="hostler-", suffix=".so") as file:
        file.write(library)
        file.flush()
        # Globally, so that all libraries share the one team of threads.h. None is ever unloaded.
        loaded = ctypes.CDLL(file.name, ctypes.RTLD_GLOBAL)
    return ctypes.c_void_p.from_buffer(loaded.hostler_handler).value or 0
