"""A tree of arrays as a folder, in which each process writes and reads only its own blocks.

The folder holds a safetensors file for each process, and an index that names them. A save writes
new files and then replaces the index, so the folder always holds one whole checkpoint.
Savers never wait for each other: the last to replace the index wins. Each keeps its files locked
until then, so a file that is neither locked nor in the index will never be needed.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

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
    checkpoint stays whole. Of saves that overlap, the last to finish wins. An array that is not on
    a mesh is saved as process 0 has it.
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
    doing = "save a checkpoint"
    # First, since leftovers may fill the disk.
    distributed.decide_together("", lambda _: _clear(folder), doing)
    with contextlib.ExitStack() as locks:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            # A checkpoint that was made private stays so.
            mode = (folder / INDEX).stat().st_mode & 0o666 if (folder / INDEX).exists() else 0o666
            file = locks.enter_context(files.create(folder, "shards-{}.safetensors", mode))
            report["part"] = _write_part(file, arrays)
        except OSError as error:
            report["error"] = f"process {distributed.process_index()}: {error.strerror or error}"
        commit = functools.partial(_commit, folder, contents, locks)
        failure = distributed.decide_together(json.dumps(report), commit, doing)
    if failure:
        if "part" in report:
            files.remove(file.name)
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


def _write_part(file: BinaryIO, arrays: Sequence[Array | HostArray]) -> dict[str, Any]:
    sums = bytearray()
    try:
        file.writelines(mapped.summed(safetensors.chunks(_own_blocks(arrays)), sums))
        files.sync(file)
    except BaseException:
        files.remove(file.name)
        # Closing tries the failed write again.
        file.close()
        raise
    return {"name": Path(file.name).name, "bytes": file.tell(), "crc32": sums.hex()}


def _commit(
    folder: Path, contents: dict[str, Any], locks: contextlib.ExitStack, texts: list[str]
) -> str:
    """Makes the parts the checkpoint, and removes old ones. Returns what went wrong, if any."""
    reports = list(map(json.loads, texts))
    for number, report in enumerate(reports):
        if "error" in report:
            return str(report["error"])
        if report["contents"] != reports[0]["contents"]:
            return f"the tree of process {number} differs from that of process 0"
        # Its writer may die before the index is replaced, and its lock with it.
        with contextlib.suppress(FileNotFoundError):
            if files.lock(locks.enter_context((folder / report["part"]["name"]).open("rb"))):
                continue
        return f"process 0 cannot see what process {number} wrote: the folder must be shared"
    contents = contents | {"parts": [report["part"] for report in reports]}
    try:
        with files.replacing(folder / INDEX) as file:
            file.write(json.dumps(contents | {"sha256": _digest(contents)}).encode())
            earlier = _parts_in_index(folder) or set()
    except ArtifactError as error:
        return error.message
    # No index names a part again after losing it, so these need no lock.
    indexed = earlier | {part["name"] for part in contents["parts"]}
    for name in indexed - (_parts_in_index(folder) or indexed):
        files.remove(folder / name)
    return _clear(folder)


def _parts_in_index(folder: Path) -> set[str] | None:
    """None if the index cannot be read, and so might name any."""
    try:
        parts = json.loads((folder / INDEX).read_bytes())["parts"]
        return {part["name"] for part in parts if _PART.fullmatch(part["name"])}
    except FileNotFoundError:
        return set()
    except (OSError, *MALFORMED):  # type: ignore[misc]
        return None


def _clear(folder: Path) -> str:
    """Removes the parts of saves that were cut off."""

    def is_needed(name: str) -> bool:
        parts = known if name in (known or ()) else _parts_in_index(folder)
        return parts is None or name in parts

    known = _parts_in_index(folder)
    files.clear_leftovers(folder, _PART, is_needed)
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
    """The index and its arrays, whose files are mapped and so outlive a later save."""
    failed = None
    while True:
        with files.reading(folder / INDEX) as file:
            data = file.read()
        try:
            return _open_parts(folder, data)
        except ArtifactError:
            # A save may have replaced this index, and removed its parts.
            if data == failed:
                raise
            failed = data


def _open_parts(folder: Path, data: bytes) -> tuple[Any, list[_Saved]]:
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
    return contents, saved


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
    training starts from. The result then has its classes and its Python numbers' types, and its
    shardings where `shardings` says nothing. Otherwise such an array goes to the default device.
    """
    folder, failed = _folder(path), None
    while True:
        contents, saved = _open(folder)
        structure, arrays = _plan(contents["tree"], saved, shardings, like)
        if not any(_spans_all_processes(place) for _, place, _ in arrays):
            break
        # Another job may be saving, and blocks of two checkpoints must not make one array.
        opened = distributed.decide_together(_digest(contents), " ".join, "load a checkpoint")
        if len(set(opened.split())) == 1:
            break
        if opened == failed:
            raise ArtifactError(f"the processes see different checkpoints in {path}")
        failed = opened
    return structure.unflatten([_restore(*array) for array in arrays])


def _spans_all_processes(place: Any) -> bool:
    held = place if place is None else resolve_place(place)
    devices = held.mesh.devices.flat if isinstance(held, NamedSharding) else ()
    return 1 < len({device.process_index for device in devices}) == distributed.process_count()


def _plan(
    schema: Any, saved: list[_Saved], shardings: Any, like: Any
) -> tuple[Any, list[tuple[_Saved, Any, Any]]]:
    """The result's structure, and for each leaf its array, its place and its leaf of `like`."""
    models: list[Any] = [None] * len(saved)
    if like is None:
        structure, order = tree_json.structure_of(schema)
    else:
        models, structure = flatten_arrays(like, "like")
        pairs = tree_json.match(schema, tree_json.numbered(structure), "like")
        order = [position for position, _ in sorted(pairs, key=lambda pair: pair[1])]
    places = trees.spread_prefix(shardings, structure, "the sharding")
    for number, x in enumerate(models):
        if places[number] is None and isinstance(x, Array) and x._placed and x._placed.committed:
            places[number] = x.sharding
    return structure, list(zip([saved[i] for i in order], places, models, strict=True))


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
    found = resolve_place(place)
    if isinstance(found, NamedSharding):
        found._abstract.check(type, what)
    placed = Placed(type, found, place is not None)
    return Array(buffers.from_reader(saved.read, placed), placed)
