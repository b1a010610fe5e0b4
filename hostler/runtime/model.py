"""`load`: an artifact as functions to call. Nothing here traces."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

from hostler.artifact import artifact, files, ties
from hostler.artifact.artifact import Artifact, Weights
from hostler.artifact.mapped import Stored
from hostler.artifact.signature import Entry, check_donated, require_sizes, symbols
from hostler.errors import ArgumentError, ArtifactError, TraceError, user_facing, warn
from hostler.ir.ops import Split
from hostler.ir.types import TensorType
from hostler.runtime import buffers, capacities, devices, placement, tree_json, trees
from hostler.runtime.array import Array
from hostler.runtime.buffers import Placed
from hostler.runtime.conversion import Source, host_array
from hostler.runtime.devices import DeviceLike
from hostler.runtime.dispatch import Args, Dispatcher, Kwargs
from hostler.runtime.launch import Callee, Launcher
from hostler.runtime.pjrt import TreeDef
from hostler.runtime.sharding import (
    Mesh,
    NamedSharding,
    PlaceLike,
    check_device_or_mesh,
    resolve_place,
)
from hostler.specialize.core import Options


class EntryPoint(Dispatcher):
    """One function of a loaded model. It is compiled once for each set of shapes, or bucket."""

    _padding_option = "hl.load(..., buckets=True)"

    def __init__(
        self,
        name: str,
        entry: Entry,
        weights: Mapping[str, Array],
        device: PlaceLike,
        options: Options,
        donated: Sequence[int | str],
        tied: Sequence[ties.Tie] = (),
        buckets: Mapping[str, Sequence[int]] | None = None,
    ) -> None:
        if entry.signature is None:
            raise ArtifactError(f"{name!r} cannot be called: {entry.refusal}")
        super().__init__()
        self.__name__, self._weights, self._ties = name, weights, tied
        self._signature = signature = entry.signature
        result_tree, positions = tree_json.structure_of(signature.result)
        if positions != sorted(positions):
            raise ArtifactError(f"the results of {name!r} are not in the order of their tree")
        options = dataclasses.replace(options, donated=signature.inputs_of(donated))
        own = [weights[weight] for weight in signature.weights]
        self._listed, self._defaults = buckets, {}
        for parameter, arrays in signature.default_arrays().items():
            structure, positions = tree_json.structure_of(dict(signature.parameters)[parameter])
            self._defaults[parameter] = structure.unflatten(arrays[i] for i in positions)
        self._loaded = _with_buckets(
            name, Callee(entry, result_tree, own, device, options), buckets
        )

    @user_facing
    def apply(self, weights: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> Any:
        """A call with some weights replaced, which compiles once and can be differentiated by them.

        `weights` maps any names of `model.weights` to arrays of the same types.
        """
        if not isinstance(weights, Mapping):
            raise ArgumentError(
                f"apply takes a dict of weights first, not a {type(weights).__name__}",
                "write model.apply(weights, *arguments)",
            )
        for name in weights:
            artifact.check_weight_name(name, self._weights)
            if not hasattr(weights[name], "shape"):
                raise ArgumentError(f"the weight {name!r} is no array")
        chosen = {**self._weights, **weights}
        for name, (source, axes) in ties.transposes(self._ties, self._weights, weights).items():
            artifact.check_replacement(source, weights[source], self._weights)
            chosen[name] = weights[source].transpose(axes)
        return self._taking_weights([chosen[n] for n in self._signature.weights], *args, **kwargs)

    @functools.cached_property
    def _taking_weights(self) -> EntryPoint:
        loaded = self._loaded
        signature = self._signature.with_weights_as_inputs([x._type for x in loaded.weights])
        entry = dataclasses.replace(loaded.entry, signature=signature)
        function = EntryPoint(f"{self.__name__}.apply", entry, {}, None, loaded.options, ())
        callee = loaded._replace(entry=entry, weights=(), buckets=None)
        function._loaded = _with_buckets(self.__name__, callee, self._listed)
        return function

    @user_facing
    def warm(self, /, *, wait: bool = True, **sizes: int | tuple[int, int]) -> None:
        """Compiles, on all cores, the buckets that these sizes need, as in `warm(n=(1, 128))`.

        A range includes both ends. A size that is left out takes its bounds. Without `wait` it
        returns at once, and one thread compiles while calls are served.
        """
        _warm([self], wait, sizes)

    @user_facing
    def signature(self, /, **sizes: int) -> dict[str, Any]:
        """Inputs, outputs, trees and named sizes as in the manifest, with these sizes filled in."""
        return self._signature.with_sizes(sizes).to_json()

    @user_facing
    def optimized_hlo(self, /, *args: Any, **kwargs: Any) -> str:
        """XLA's final program for a call with these arguments, as text. Nothing is run."""
        return str(self._launcher(args, kwargs)[0].closest.executable.loaded.get_hlo_text())

    def _compile_jobs(self, sizes: Mapping[str, Any]) -> list[Callable[[], object]]:
        loaded, signature = self._loaded, self._signature
        if loaded.buckets is not None:
            return list(loaded.buckets.warm(sizes))
        names = [symbol.name for symbol in symbols(signature.input_types)]
        if not all(capacities.is_size(sizes.get(name)) for name in names):
            raise ArgumentError(
                f"{self.__name__} has no buckets, so it is warmed for one value of each size",
                *(loaded.notes or ["for ranges, write hl.load(..., buckets=True)"]),
            )
        types = signature.with_sizes({name: sizes[name] for name in names}).input_types
        signature.bind(types)
        return [lambda: setattr(Launcher(loaded, types, self).executable, "is_warmed", True)]

    def _with_defaults(self, args: Args, kwargs: Kwargs) -> Kwargs:
        left = self._signature.parameters[len(args) :]
        return {name: self._defaults[name] for name, _ in left if name in self._defaults} | kwargs

    def _launcher(self, args: Args, kwargs: Kwargs) -> tuple[Launcher, list[Any]]:
        return super()._launcher(args, self._with_defaults(args, kwargs))

    def _order(self, structure: TreeDef) -> list[int]:
        """For each input, the leaf of a call's `(args, kwargs)` that fills it."""
        args, kwargs = tree_json.numbered(structure)
        parameters = self._signature.parameters
        names = [name for name, _ in parameters]
        if len(args) + len(kwargs) != len(names) or set(kwargs) != set(names[len(args) :]):
            named = [f"{n}=" for n in kwargs if n not in self._defaults or n in names[: len(args)]]
            given = ", ".join([f"{len(args)} by position", *named])
            takes = ", ".join(name + "=..." * (name in self._defaults) for name in names)
            raise TraceError(f"{self.__name__} takes ({takes}), and is given {given}")
        given_trees = [*args, *(kwargs[name] for name in names[len(args) :])]
        filled: dict[int, int] = {}
        for (name, schema), tree in zip(parameters, given_trees, strict=True):
            filled.update(tree_json.match(schema, tree, name))
        return [int(filled[index]) for index in range(len(filled))]

    def _callee(self, args: Args, kwargs: Kwargs, sources: Sequence[Source]) -> Callee:
        order = self._order(trees.flatten((args, kwargs))[1])
        return self._loaded._replace(order=None if order == list(range(len(sources))) else order)

    def _add_call(self, args: Args, kwargs: Kwargs) -> Any:
        from hostler.tracing.linking import add_call

        leaves, structure = trees.flatten((args, self._with_defaults(args, kwargs)))
        arguments = [leaves[index] for index in self._order(structure)]
        results = add_call(self.__name__, self._loaded.entry, arguments, self._loaded.weights)
        return self._loaded.result_tree.unflatten(map(Array, results))

    def __repr__(self) -> str:
        return f"{self.__name__}{self._signature}"


def _with_buckets(name: str, callee: Callee, listed: Mapping[str, Sequence[int]] | None) -> Callee:
    signature = callee.entry.signature
    if listed is None or signature is None or not signature.is_symbolic:
        return callee
    if not signature.knows_outputs:
        return callee._replace(notes=("its results' sizes are open: hl.from_stablehlo finds them",))
    from hostler.runtime.buckets import Buckets
    from hostler.tracing.linking import padder_of

    pad = padder_of(name, callee.entry, [x._type for x in callee.weights])
    return callee._replace(buckets=Buckets(callee, pad, listed))


def _warm(functions: Sequence[EntryPoint], wait: bool, sizes: Mapping[str, Any]) -> None:
    from hostler.runtime import background

    if not isinstance(wait, bool):
        raise ArgumentError(
            f"wait is True or False, not {wait!r}", "a size named so takes its bounds"
        )
    names = [s.name for f in functions for s in symbols(f._signature.input_types)]
    require_sizes(sizes, names)
    jobs = [job for function in functions for job in function._compile_jobs(sizes)]
    if not wait:
        for job in jobs:
            background.submit(job, job)
        return
    held = [f._loaded.buckets for f in functions if f._loaded.buckets]
    before = sum(buckets.evictions for buckets in held)
    background.run_all(jobs, "compiling")
    if lost := sum(buckets.evictions for buckets in held) - before:
        warn(
            f"{lost} buckets did not fit the memory mappings of a process, so calls may wait for "
            "them. List fewer in buckets="
        )


class Model(Dispatcher):
    """A loaded artifact. `model(x)` calls its `main` or only function, `model["name"](x)` any."""

    __module__ = "hostler"
    _padding_option = EntryPoint._padding_option

    def __init__(
        self,
        entries: Mapping[str, Entry],
        weights: dict[str, Array],
        *settings: Any,
        files: Mapping[str, bytes] | None = None,
    ) -> None:
        super().__init__()
        self._files = dict(files or {})
        self._weights, self._entries, self._settings = weights, entries, settings
        self._functions: dict[str, EntryPoint] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        make = functools.partial(Model, files=self._files)
        return make, (dict(self._entries), self._weights, *self._settings)

    @property
    def entry_points(self) -> tuple[str, ...]:
        return tuple(self._entries)

    @property
    def weights(self) -> Mapping[str, Array]:
        """Each weight by name. Assigning into one does not change the model."""
        held = self._weights.items()
        return MappingProxyType({name: Array(x._data, x._placed) for name, x in held})

    @property
    def files(self) -> Mapping[str, bytes]:
        """The files that `Artifact.with_files` put in the bundle, by name."""
        return MappingProxyType(self._files)

    def apply(self, weights: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> Any:
        """`model(*args)` with some of `model.weights` replaced, to differentiate or train them."""
        return self._main.apply(weights, *args, **kwargs)

    @user_facing
    def warm(self, /, *, wait: bool = True, **sizes: int | tuple[int, int]) -> None:
        """Compiles what every entry point needs for these sizes, as in `warm(n=(1, 128))`."""
        _warm([self[name] for name, entry in self._entries.items() if entry.signature], wait, sizes)

    def __getitem__(self, name: str) -> EntryPoint:
        if name not in self._functions:
            if name not in self._entries:
                listed = ", ".join(map(repr, self.entry_points[:20]))
                raise ArgumentError(f"there is no entry point {name!r}", f"there is {listed}")
            function = EntryPoint(name, self._entries[name], self._weights, *self._settings)
            self._functions.setdefault(name, function)
        return self._functions[name]

    def _launcher(self, args: Args, kwargs: Kwargs) -> tuple[Launcher, list[Any]]:
        return super()._launcher(args, self._main._with_defaults(args, kwargs))

    def _callee(self, args: Args, kwargs: Kwargs, sources: Sequence[Source]) -> Callee:
        return self._main._callee(args, kwargs, sources)

    def _add_call(self, args: Args, kwargs: Kwargs) -> Any:
        return self._main._add_call(args, kwargs)

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    @functools.cached_property
    def _main(self) -> EntryPoint:
        return self[next(iter(self)) if len(self._entries) == 1 else "main"]

    def __repr__(self) -> str:
        return "\n  ".join(["Model", *artifact.describe_entries(self._entries)])


@user_facing
def load(
    source: files.Source | Artifact,
    /,
    *,
    device: DeviceLike = None,
    mesh: Mesh | None = None,
    kernels: str = "auto",
    weights: Weights | None = None,
    donate_argnums: int | Sequence[int] = (),
    donate_argnames: str | Sequence[str] = (),
    buckets: capacities.Requested = None,
    mmap: bool = False,
) -> Model:
    """Opens a `.hostler` bundle, a `.mlirbc`, `.mlir` or `.onnx` file, its bytes, or an `Artifact`.

    `weights` replaces some weights, from a mapping or a safetensors file. On a `mesh`, arrays are
    split as the artifact says, and each process reads only its own blocks of the weights. The other
    options are those of `jit`. A model also works under `jit`, `vmap` and every derivative.

    With `buckets=True`, or capacities such as `{"n": [32, 128]}`, inputs are padded so that a few
    executables serve every size, with the results of the exact shape.

    With `mmap`, the CPU runs on the bundle's own pages, so processes share one copy of the weights.
    The file may then be replaced, as `save` does, but not written to.
    """
    if mmap and isinstance(source, Artifact | files.Bytes):
        raise ArgumentError("only a file can be mapped", "pass the path of a .hostler bundle")
    options = Options(kernels)
    check_device_or_mesh(device, mesh)
    if isinstance(device, Mesh | NamedSharding):
        raise ArgumentError("device is one device", "for several, pass mesh=")
    replacements = {} if weights is None else artifact.read_weights(weights)

    def place(name: str, array: Any, where: PlaceLike = device) -> Array:
        share = name not in replacements or not isinstance(weights, Mapping)
        if name in replacements:
            artifact.check_replacement(name, replacements[name], {name: array})
            array = host_array(replacements[name])
        placed = Placed(TensorType(array.shape, array.dtype), resolve_place(where), bool(mesh))
        if isinstance(array, Stored):
            return Array(buffers.from_reader(array.read, placed), placed)
        return Array(buffers.to_device(np.asarray(array), placed, share), placed)

    if mesh is not None:
        entries, held, _, tied, carried = (
            source._contents
            if isinstance(source, Artifact)
            else artifact.read_contents(source, lambda _, array: array, lazily=True, shared=mmap)
        )
        splits = _splits_for(entries, mesh)
        arrays = {}
        for name, x in held.items():
            type, what = TensorType(x.shape, x.dtype), f"the weight {name!r}"
            arrays[name] = place(name, x, placement.on_mesh(splits.get(name, ()), mesh, type, what))
    elif isinstance(source, Artifact):
        entries, held, _, tied, carried = source._contents
        arrays = {name: place(name, array) for name, array in held.items()}
    else:
        entries, held, _, tied, carried = artifact.read_contents(source, place, shared=mmap)
        arrays = held
    for name in sorted(replacements.keys() - arrays.keys(), key=str):
        artifact.check_replacement(name, replacements[name], arrays)
    followers, tied = ties.follow(tied, held, replacements)
    for name, x in followers.items():
        arrays[name] = place(name, artifact.frozen_copy(x), arrays[name].sharding)
    ties.remember(tied or (), {name: x._data for name, x in arrays.items()})
    donated: list[int | str] = []
    for given in (donate_argnums, donate_argnames):
        donated += [given] if isinstance(given, int | str) else given
    check_donated(donated, (e.signature for e in entries.values() if e.signature))
    inputs = [type for e in entries.values() if e.signature for type in e.signature.input_types]
    listed = capacities.checked(buckets, [symbol.name for symbol in symbols(inputs)])
    where = mesh or (device and devices.resolve(device))
    return Model(entries, arrays, where, options, donated, tied or (), listed, files=carried)


def _splits_for(entries: Mapping[str, Entry], mesh: Mesh) -> dict[str, Split]:
    """How the weights are split. Raises if an entry point names an axis that the mesh lacks."""
    signatures = [entry.signature for entry in entries.values() if entry.signature]
    for port in (port for s in signatures for port in (*s.inputs, *s.outputs)):
        placement.on_mesh(port.sharding, mesh, port.type, repr(port.name))
    return {name: split for s in signatures for name, split in s.weight_shardings}
