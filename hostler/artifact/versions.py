"""StableHLO versions: which can be written and read, and which one a program needs."""

from __future__ import annotations

import bisect
import re
from collections.abc import Callable

from hostler.compiler import mlir
from hostler.errors import ArgumentError, ArtifactError

# The first version with upstream's promise of five years of compatibility. It has composites.
DEFAULT_TARGET = "1.0.0"
FIRST_WITH_COMPOSITES = "0.19.0"
MAGIC = b"ML\xefR"
# 0.20 was the last version before 1.0.
_LAST_MINOR_OF_0 = 20


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")))


def as_target(target: object) -> str:
    """A version that this jaxlib can write, as "major.minor.patch"."""
    text = str(target).strip().lower()
    if text == "newest":
        return mlir.NEWEST_VERSION
    parts = re.fullmatch(r"v?([0-9]{1,4})\.([0-9]{1,4})(?:\.([0-9]{1,4}))?", text)
    numbers = tuple(int(part or 0) for part in parts.groups()) if parts else ()
    exists = numbers[:2] in [_numbers(version)[:2] for version in _minor_versions()]
    if not isinstance(target, str) or not exists or numbers > _numbers(mlir.NEWEST_VERSION):
        raise ArgumentError(
            f"{target!r} is not a StableHLO version that this jaxlib can write",
            f'give a string from "{mlir.OLDEST_VERSION}" to "0.{_LAST_MINOR_OF_0}.0", '
            f'from "1.0.0" to "{mlir.NEWEST_VERSION}", or "newest"',
        )
    if numbers[2]:
        # Only a minor version changes the format, and the writer takes no other patch than 0.
        return f"{numbers[0]}.{numbers[1]}.0" if text != mlir.NEWEST_VERSION else text
    return ".".join(map(str, numbers))


def readable_version(bytecode: bytes) -> str | None:
    """The version in the header of a portable artifact. Plain MLIR bytecode has none."""
    found = re.match(MAGIC + rb".StableHLO_v([0-9]+\.[0-9]+\.[0-9]+)\0", bytecode[:64], re.DOTALL)
    if found is None:
        return None
    version = found[1].decode()
    if _numbers(version)[:2] > _numbers(mlir.NEWEST_VERSION)[:2]:
        raise ArtifactError(
            f"it is StableHLO {version}, and this jaxlib reads up to {mlir.NEWEST_VERSION}",
            f'upgrade jaxlib, or export it again with target="{mlir.NEWEST_VERSION}" or older',
        )
    return version


def _minor_versions() -> list[str]:
    early = [f"0.{n}.0" for n in range(_numbers(mlir.OLDEST_VERSION)[1], _LAST_MINOR_OF_0 + 1)]
    return early + [f"1.{n}.0" for n in range(_numbers(mlir.NEWEST_VERSION)[1] + 1)]


def before(version: str) -> str:
    known = _minor_versions()
    return known[known.index(version) - 1]


def oldest_where(write: Callable[[str], object]) -> str | None:
    """The oldest version for which `write(version)` does not raise `MlirFailure`."""
    known = _minor_versions()

    def works(version: str) -> bool:
        try:
            write(version)
        except mlir.MlirFailure:
            return False
        return True

    index = bisect.bisect_left(known, True, key=works)
    return known[index] if index < len(known) else None


def is_newer(version: str | None, than: str) -> bool:
    return version is not None and _numbers(version) > _numbers(than)
