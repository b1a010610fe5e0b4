"""Arrays between files and the trees that an entry point takes and gives."""

from __future__ import annotations

import os
import secrets
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import typer

import hostler as hl

OUTPUT_SUFFIXES = (".npz", ".npy", ".safetensors")
_UNREADABLE = (ValueError, TypeError, KeyError, EOFError, zipfile.BadZipFile, MemoryError)


def _read(path: Path) -> Any:
    """One array, or a dict of them."""
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.numpy.load(path.read_bytes())
        with open(path, "rb") as file:
            held = np.load(file, allow_pickle=False)
            return held if isinstance(held, np.ndarray) else dict(held)
    except (*_UNREADABLE, safetensors.SafetensorError):
        raise hl.ArgumentError(
            f"cannot read {path}: it is not a whole .npy, .npz or .safetensors file of numbers"
        ) from None


def read_inputs(paths: Sequence[Path], signature: Mapping[str, Any]) -> list[Any]:
    """An array for each input: from .npy files in order, or from one file by name."""
    names = [port["name"] for port in signature["inputs"]]
    listed = f"the inputs are ({', '.join(names)})"
    held = list(map(_read, paths))
    if not any(isinstance(item, dict) for item in held):
        if len(held) != len(names):
            raise hl.ArgumentError(f"{len(names)} inputs are needed, not {len(held)}", listed)
        return held
    if len(held) > 1:
        raise typer.BadParameter("give .npy files in order, or one .npz or .safetensors")
    # np.savez gives arrays without names these.
    for keys in (names, [f"arr_{index}" for index in range(len(names))]):
        if set(keys) == held[0].keys():
            return [held[0][key] for key in keys]
    raise hl.ArgumentError(f"{paths[0]} holds ({', '.join(held[0])})", listed)


def random_inputs(signature: Mapping[str, Any]) -> list[Any]:
    """Seeded values: floats from 0 to 1, and 0 or 1 for the rest, which suits an index."""
    rng, arrays = np.random.default_rng(0), []
    for port in signature["inputs"]:
        dtype = hl.asarray(False, dtype=port["dtype"]).dtype
        values = rng.random(port["shape"])
        arrays.append(np.asarray(values.round() if dtype.kind in "biu" else values).astype(dtype))
    return arrays


def as_arguments(signature: Mapping[str, Any], arrays: Sequence[Any]) -> list[Any]:
    def fill(tree: Any) -> Any:
        if not isinstance(tree, dict):
            return None if tree is None else arrays[tree]
        items = list(map(fill, tree["items"]))
        return dict(zip(tree["keys"], items, strict=True)) if "keys" in tree else items

    return [fill(parameter["tree"]) for parameter in signature["parameters"]]


def named_results(signature: Mapping[str, Any], result: Any) -> dict[str, Any]:
    names = [port["name"] for port in signature["outputs"]]
    return dict(zip(names, hl.tree.leaves(result), strict=True))


def write_results(path: Path, results: Mapping[str, Any]) -> None:
    """Atomically. NumPy's formats have no bfloat16 or float8, so those become float32."""
    suffix, arrays = path.suffix.lower(), {name: np.asarray(x) for name, x in results.items()}
    if suffix == ".npy" and len(arrays) != 1:
        raise hl.ArgumentError(f"a .npy file holds one array, not {len(arrays)}", "write .npz")
    for name, array in arrays.items():
        if array.dtype.isbuiltin != 1 and (suffix, array.dtype) != (".safetensors", hl.bfloat16):
            arrays[name] = array.astype(np.float32)
    partial = path.with_name(f".hostler-{secrets.token_hex(6)}.partial")
    try:
        with open(partial, "xb") as file:
            if suffix == ".npy":
                np.save(file, next(iter(arrays.values())))
            elif suffix == ".npz":
                np.savez(file, **arrays)  # type: ignore[arg-type]
            else:
                file.write(safetensors.numpy.save(arrays))
        os.replace(partial, path)
    except (OSError, safetensors.SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise hl.ArtifactError(f"cannot write {path}: {cause}") from None
    finally:
        partial.unlink(missing_ok=True)
