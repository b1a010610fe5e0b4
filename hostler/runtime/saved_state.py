"""A tree of arrays as a folder, in which each process writes and reads only its own blocks.

The folder holds a safetensors file for each process, and an index that names them. A save writes
new files and then replaces the index, so the folder always holds one whole checkpoint.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import math
import os
import re
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hostler.artifact import files, mapped, safetensors, signature
from hostler.artifact.files import PathLike
from hostler.artifact.safetensors import HostArray
from hostler.artifact.signature import MALFORMED, expect
from hostler.errors import ArgumentError, ArtifactError, DTypeError, ShapeError, user_facing
from hostler.ir.types import TensorType
from hostler.runtime import buffers, distributed, tree_json, trees
from hostler.runtime.array import Array
from hostler.runtime.buffers import Placed
from hostler.runtime.conversion import PYTHON_SCALARS, flatten_arrays, host_array, wide_scalar
from hostler.runtime.sharding import Index, NamedSharding, resolve_place

FORMAT, FORMAT_VERSION, INDEX = "hostler checkpoint", 1, "checkpoint.json"
_PART = re.compile(r"shards-[0-9a-f]{16}\.safetensors")


def _folder(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"a path is needed, not a {type(path).__name__}")
    return Path(path)


def _concrete(leaf: Any) -> Array | HostArray:
    if type(leaf) in (int, float, complex):
        return wide_scalar(leaf)
    return leaf if isinstance(leaf, Array) else host_array(leaf)


@user_facing
def save_checkpoint(path: PathLike, tree: Any) -> None:
    """Saves a tree of arrays and numbers in a folder, in place of the checkpoint that is there.

    Every process calls it, with a folder that all of them see. If it is cut off, the earlier
    checkpoint stays whole. What does not lie on a mesh is saved as process 0 has it.
    """
    folder = _folder(path)
    leaves, structure = flatten_arrays(tree, "the checkpoint")
    arrays = list(map(_concrete, leaves))
    contents = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "tree": tree_json.to_json(tree_json.numbered(structure)),
        "arrays": [
            {"name": name, **signature.type_to_json(TensorType(x.shape, x.dtype))}
            for name, x in zip(trees.paths(structure), arrays, strict=True)
        ],
    }
    report: dict[str, Any] = {"contents": _digest(contents)}
    try:
        report["part"] = _write_part(folder, _own_blocks(arrays))
    except OSError as error:
        report["error"] = f"process {distributed.process_index()}: {error.strerror or error}"
    commit = functools.partial(_commit, folder, contents)
    if failure := distributed.decide_together(json.dumps(report), commit, "save a checkpoint"):
        raise ArtifactError(f"cannot write the checkpoint {path}: {failure}")


def _digest(contents: Any) -> str:
    return hashlib.sha256(json.dumps(contents).encode()).hexdigest()


def _own_blocks(arrays: Sequence[Array | HostArray]) -> dict[str, HostArray]:
    """A block is named after the number of its array and where it starts, as in "3@128,0"."""
    found = {}
    for number, x in enumerate(arrays):
        if isinstance(x, Array) and isinstance(x.sharding, NamedSharding):
            own = [(s.index, s.data) for s in x.addressable_shards if s.replica_id == 0]
        else:
            own = [((slice(0),) * x.ndim, x)] if distributed.process_index() == 0 else []
        for index, data in own:
            starts = ",".join(str(part.start or 0) for part in index)
            found[f"{number}@{starts}"] = np.asarray(data)
    return found


def _write_part(folder: Path, arrays: dict[str, HostArray]) -> dict[str, Any]:
    folder.mkdir(parents=True, exist_ok=True)
    name, sums = f"shards-{secrets.token_hex(8)}.safetensors", bytearray()
    with open(folder / name, "xb") as file:
        file.writelines(mapped.summed(safetensors.chunks(arrays), sums))
        file.flush()
        os.fsync(file.fileno())
        return {"name": name, "bytes": file.tell(), "crc32": sums.hex()}


def _commit(folder: Path, contents: dict[str, Any], texts: list[str]) -> str:
    """Makes the parts the checkpoint, and removes all others. Returns what went wrong, if any."""
    reports = list(map(json.loads, texts))
    for number, report in enumerate(reports):
        if "error" in report:
            return str(report["error"])
        if report["contents"] != reports[0]["contents"]:
            return f"the tree of process {number} differs from that of process 0"
        if not (folder / report["part"]["name"]).exists():
            return f"process 0 cannot see what process {number} wrote: the folder must be shared"
    contents = contents | {"parts": [report["part"] for report in reports]}
    try:
        with files.replacing(folder / INDEX) as file:
            file.write(json.dumps(contents | {"sha256": _digest(contents)}).encode())
    except ArtifactError as error:
        return error.message
    kept = {part["name"] for part in contents["parts"]}
    with contextlib.suppress(OSError):
        # The new index must be on the disk before what the old one names is gone.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
        for old in folder.iterdir():
            if _PART.fullmatch(old.name) and old.name not in kept:
                old.unlink()
    return ""


class _Saved:
    """One array of a checkpoint, as the blocks that it was saved in."""

    def __init__(self, name: str, type: TensorType) -> None:
        self.name, self.type = name, type
        self.blocks: dict[tuple[int, ...], mapped.Stored] = {}

    def check_whole(self) -> None:
        """The blocks are of one shape, and tile the array."""
        sizes = next(iter(self.blocks.values())).shape if self.blocks else ()
        whole = sum(math.prod(block.shape) for block in self.blocks.values()) == self.type.size
        for starts, block in self.blocks.items() if self.type.size else ():
            axes = zip(starts, sizes, self.type.shape, strict=True)
            whole &= block.shape == sizes and all(
                n and not at % n and 0 <= at <= size - n for at, n, size in axes
            )
        if not whole:
            raise ArtifactError(f"the checkpoint does not hold all of the array {self.name}")

    def read(self, index: Index) -> HostArray:
        result = np.empty([part.stop - part.start for part in index], self.type.dtype)
        for starts, block in self.blocks.items():
            source, target = [], []
            for part, start, size in zip(index, starts, block.shape, strict=True):
                low, high = max(part.start, start), min(part.stop, start + size)
                source.append(slice(low - start, high - start))
                target.append(slice(low - part.start, high - part.start))
            if all(part.start < part.stop for part in source):
                result[tuple(target)] = block.read(source)
        return result


def _open(folder: Path) -> tuple[Any, list[_Saved]]:
    with files.reading(folder / INDEX) as file:
        data = file.read()
    try:
        contents = json.loads(data)
        if contents["format"] != FORMAT:
            raise ValueError("it is of another format")
        if expect(int, contents["format_version"]) > FORMAT_VERSION:
            raise ArtifactError(f"the checkpoint {folder} is of a newer format", "upgrade hostler")
        if contents.pop("sha256") != _digest(contents):
            raise ValueError("its checksum does not match")
        saved = [_Saved(x["name"], signature.type_from_json(x)) for x in contents["arrays"]]
        if list(signature.leaves(contents["tree"])) != list(range(len(saved))):
            raise ValueError("its tree does not hold each array once")
        for part in contents["parts"]:
            _add_blocks(folder, part, saved)
        for array in saved:
            array.check_whole()
    except ArtifactError:
        raise
    except MALFORMED as error:
        raise ArtifactError(f"{folder / INDEX} is damaged", repr(error)[:300]) from None
    return contents["tree"], saved


def _add_blocks(folder: Path, part: Any, saved: Sequence[_Saved]) -> None:
    if not _PART.fullmatch(part["name"]):
        raise ValueError("it names a file that is no part of a checkpoint")
    path, sums = folder / part["name"], bytes.fromhex(part["crc32"])
    with files.reading(path) as file:
        checked = mapped.CheckedFile(file, 0, expect(int, part["bytes"]), sums, str(path))
    for name, (stored, start) in checked.arrays().items():
        number, starts = name.split("@")
        array = saved[int(number)]
        type = array.type.with_shape(stored.shape[: array.type.rank])
        if safetensors.stored_type(type) is not stored:
            raise ValueError(f"a block of {array.name} is {stored}")
        at = tuple(map(int, starts.split(","))) if starts else ()
        array.blocks[at] = mapped.Stored(checked, start, type)


@user_facing
def load_checkpoint(path: PathLike, shardings: Any = None, *, like: Any = None) -> Any:
    """The tree that `save_checkpoint` saved, on any mesh. A process reads only its own blocks.

    `shardings` is as for `device_put`. `like` is a tree of the same arrays, such as the state that
    training starts from. The result then has its classes and its Python numbers' types, and lies as
    it does where `shardings` says nothing. Otherwise such an array goes to the default device.
    """
    schema, saved = _open(_folder(path))
    models: list[Any] = [None] * len(saved)
    if like is None:
        structure, order = tree_json.structure_of(schema)
    else:
        models, structure = flatten_arrays(like, "like")
        pairs = tree_json.match(schema, tree_json.numbered(structure), "like")
        order = [position for position, _ in sorted(pairs, key=lambda pair: pair[1])]
    places = trees.spread_prefix(shardings, structure, "the sharding")
    return structure.unflatten(list(map(_restore, [saved[i] for i in order], places, models)))


def _restore(saved: _Saved, place: Any, model: Any) -> Any:
    type, what = saved.type, f"the array {saved.name}".rstrip()
    whole = tuple(slice(0, size) for size in type.shape)
    if isinstance(model, PYTHON_SCALARS) and not type.rank and place is None:
        return saved.read(whole).item()
    if model is not None:
        model = _concrete(model)
        if (wanted := TensorType(model.shape, model.dtype)) is not type:
            error = DTypeError if wanted.shape == type.shape else ShapeError
            raise error(f"{what} is {type} in the checkpoint, and {wanted} in like")
    if place is None and isinstance(model, Array) and model._placed and model._placed.committed:
        place = model.sharding
    found = resolve_place(place)
    if isinstance(found, NamedSharding):
        found._check(type, what)
    placed = Placed(type, found, place is not None)
    return Array(buffers.from_reader(saved.read, placed), placed)
