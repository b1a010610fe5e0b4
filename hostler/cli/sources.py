"""What the command's FILE may be: an artifact, a model, `.hir` text or `module.py:function`."""

from __future__ import annotations

import importlib.util
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import typer

import hostler as hl

_FUNCTION = re.compile(r"(.+\.py):([\w.]+)", re.IGNORECASE | re.DOTALL)

Bounds = dict[str, tuple[int, int | None]]


def is_source(name: str) -> bool:
    return bool(_FUNCTION.fullmatch(name)) or Path(name).suffix.lower() in (".hir", ".py")


def is_importable(name: str) -> bool:
    return Path(name).suffix.lower() in (".onnx", ".mlirbc", ".mlir")


def program(name: str) -> Any:
    """The graph of a `.hir` file, or whatever `module.py:name` holds."""
    if found := _FUNCTION.fullmatch(name):
        return _attribute(Path(found[1]), found[2])
    if Path(name).suffix.lower() == ".py":
        raise typer.BadParameter(f"name the function too, as in {name}:forward")
    return hl.parse(Path(name))


def _attribute(path: Path, dotted: str) -> Any:
    if not path.is_file():
        raise FileNotFoundError(2, "No such file", str(path))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec is not None and spec.loader is not None
    held: Any = importlib.util.module_from_spec(spec)
    # As when Python runs the file: it may import its neighbours, and dataclasses look it up.
    sys.path.insert(0, str(path.resolve().parent))
    sys.modules.setdefault(path.stem, held)
    spec.loader.exec_module(held)
    for name in dotted.split("."):
        if not hasattr(held, name):
            raise hl.ArgumentError(f"{path} has no {dotted}")
        held = getattr(held, name)
    return held


def artifact(
    name: str, specs: Sequence[str] = (), bounds: Bounds | None = None, **given: Any
) -> hl.Artifact:
    """The artifact that a source compiles to. Options of `export` that are unset are left out."""
    options = {key: x for key, x in given.items() if x not in (None, False)}
    if is_importable(name):
        return _imported(name, specs, bounds, **options)
    held = program(name)
    if isinstance(held, hl.Artifact):
        if specs or bounds or options:
            raise typer.BadParameter(f"{name} is exported already, so it takes no spec or option")
        return held
    return hl.export(held, *specs, bounds=bounds, **options)


def _imported(
    name: str, specs: Sequence[str], bounds: Bounds | None, **options: Any
) -> hl.Artifact:
    if "simple_ops" in options:
        raise typer.BadParameter(f"--simple-ops is for a .hir file or a function, not {name}")
    if Path(name).suffix.lower() != ".onnx":
        return hl.from_stablehlo(name, *specs, bounds=bounds, **options)
    shapes = {key.strip(): spec for key, _, spec in (spec.rpartition("=") for spec in specs)}
    if "" in shapes:
        raise typer.BadParameter(f"name the input of {name} too, as in 'x={shapes['']}'")
    return hl.from_onnx(name, shapes=shapes, bounds=bounds, **options)


def loadable(name: str) -> hl.Artifact | str:
    return artifact(name) if is_source(name) else name


def bounds_from(options: Sequence[str]) -> Bounds:
    bounds: Bounds = {}
    for option in options:
        found = re.fullmatch(r"(\w+)=([0-9]{0,18}):([0-9]{0,18})", "".join(option.split()))
        if found is None:
            raise typer.BadParameter(f"write --bound batch=1:64 or batch=1:, not {option!r}")
        bounds[found[1]] = int(found[2] or 0), int(found[3]) if found[3] else None
    return bounds


def sizes_from(options: Sequence[str]) -> dict[str, int]:
    sizes = {}
    for option in options:
        found = re.fullmatch(r"(\w+)=([0-9]{1,18})", "".join(option.split()))
        if found is None:
            raise typer.BadParameter(f"write --size batch=8, not {option!r}")
        sizes[found[1]] = int(found[2])
    return sizes


def ranges_from(options: Sequence[str]) -> dict[str, tuple[int, int]]:
    ranges: dict[str, tuple[int, int]] = {}
    for option in options:
        found = re.fullmatch(r"(\w+)=([0-9]{1,18})(?::([0-9]{1,18}))?", "".join(option.split()))
        if found is None:
            raise typer.BadParameter(f"write --size n=1:128 or batch=8, not {option!r}")
        ends = int(found[2]), int(found[3] or found[2])
        if ends[0] > ends[1] or ranges.setdefault(found[1], ends) != ends:
            raise typer.BadParameter(f"give {found[1]} one range, from its lowest to its highest")
    return ranges


def capacities_from(options: Sequence[str]) -> dict[str, list[int]]:
    capacities = {}
    for option in options:
        found = re.fullmatch(r"(\w+)=([0-9]{1,18}(,[0-9]{1,18})*)", "".join(option.split()))
        if found is None:
            raise typer.BadParameter(f"write --buckets n=32,128, not {option!r}")
        capacities[found[1]] = list(map(int, found[2].split(",")))
    return capacities
