"""`load`: an artifact as functions to call. Nothing here traces."""

from __future__ import annotations

import dataclasses
import functools
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

from hostler.artifact import artifact
from hostler.artifact.artifact import Artifact, Weights
from hostler.artifact.entries import fixed_entry
from hostler.artifact.files import PathLike
from hostler.artifact.mapped import Stored
from hostler.artifact.signature import Entry, Port, Signature
from hostler.artifact.signature import leaves as leaves_of
from hostler.errors import ArgumentError, ArtifactError, Error, TraceError, user_facing
from hostler.ir import dtypes, promotion
from hostler.ir.builder import state
from hostler.ir.ops import Split
from hostler.ir.types import TensorType
from hostler.runtime import buffers, devices, placement, tree_json, trees
from hostler.runtime.array import Array
from hostler.runtime.buffers import Placed
from hostler.runtime.conversion import Weak, host_array
from hostler.runtime.devices import DeviceLike
from hostler.runtime.dispatch import Launcher, Source, describe_argument, move, type_of
from hostler.runtime.executable import Executable
from hostler.runtime.explain import Explanation, explain
from hostler.runtime.pjrt import Buffer, TreeDef
from hostler.runtime.sharding import (
    Mesh,
    NamedSharding,
    PartitionSpec,
    Place,
    PlaceLike,
    Target,
    check_target,
    resolve_place,
)
from hostler.specialize.core import Options
from hostler.tracing import linking

# Each executable holds memory mappings, of which a process may have only so many.
MAX_SHAPES = 256


class _Weights:
    """A model's weights, which go to another device the first time that it is used."""

    def __init__(self, arrays: dict[str, Array]) -> None:
        self.arrays = arrays
        self._moved: dict[tuple[str, Place], Buffer] = {}

    def on(self, device: Place, name: str) -> Buffer:
        if (name, device) not in self._moved:
            array = self.arrays[name]
            self._moved[name, device] = move(array._data, Placed(array._type, device, True))
        return self._moved[name, device]


class EntryPoint:
    """One function of a loaded model. It is compiled once for each set of shapes."""

    def __init__(
        self,
        name: str,
        entry: Entry,
        weights: _Weights,
        device: PlaceLike,
        options: Options,
        donated: Sequence[int | str],
    ) -> None:
        if entry.signature is None:
            raise ArtifactError(f"{name!r} cannot be called: {entry.refusal}")
        self.__name__ = name
        self._entry, self._weights, self._device = entry, weights, device
        self._signature: Signature = entry.signature
        self._options, self._donated = options, donated
        self._result_tree, positions = tree_json.structure_of(self._signature.result)
        if positions != sorted(positions):
            raise ArtifactError(f"the results of {name!r} are not in the order of their tree")
        self._runs: dict[Hashable, Callable[[list[Any]], Any]] = {}
        self._executables: dict[Hashable, Executable] = {}
        self._compiling = threading.Lock()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(args, kwargs)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            if state.builder is not None:
                return self._add_call(args, kwargs)
            # The common call, with arrays that are on the device already, does only this.
            places = tuple([x._placed if type(x) is Array else None for x in args])
            if not kwargs and (run := self._runs.get(places)):
                return run([x._data for x in args])
            leaves, structure = trees.flatten_quickly((args, kwargs))
            try:
                run = self._runs[structure, *[x._placed for x in leaves]]
            except (AttributeError, KeyError):
                pass
            else:
                if not kwargs and None not in places:
                    with self._compiling:
                        _remember(self._runs, places, run)
                return run([x._data for x in leaves])
            leaves, structure = trees.flatten((args, kwargs))
            described = [describe_argument(leaf) for leaf in leaves]
            key = (structure, *[source for source, _ in described])
            found = self._runs.get(key) or self._prepare(key)
            return found([held for _, held in described])
        except Error as error:
            error.without_our_frames()
            raise

    @user_facing
    def signature(self, /, **sizes: int) -> dict[str, Any]:
        """Inputs, outputs, trees and named sizes as in the manifest, with these sizes filled in."""
        return self._signature.with_sizes(sizes).to_json()

    @user_facing
    def optimized_hlo(self, /, *args: Any, **kwargs: Any) -> str:
        """XLA's final program for a call with these arguments, as text. Nothing is run."""
        return str(self._launcher_of_call(args, kwargs).executable.loaded.get_hlo_text())

    @user_facing
    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """The kernels, fusions, FLOPs and memory of a call with these arguments. Nothing is run."""
        return explain(self._launcher_of_call(args, kwargs).executable)

    def _launcher_of_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Launcher:
        leaves, structure = trees.flatten((args, kwargs))
        with self._compiling:
            return self._launcher([describe_argument(leaves[i])[0] for i in self._order(structure)])

    def _order(self, structure: TreeDef) -> list[int]:
        """For each input, the leaf of a call's `(args, kwargs)` that fills it."""
        args, kwargs = tree_json.numbered(structure)
        parameters = self._signature.parameters
        names = [name for name, _ in parameters]
        if len(args) + len(kwargs) != len(names) or set(kwargs) != set(names[len(args) :]):
            given = ", ".join([f"{len(args)} by position", *(f"{name}=" for name in kwargs)])
            raise TraceError(f"{self.__name__} takes ({', '.join(names)}), and is given {given}")
        given_trees = [*args, *(kwargs[name] for name in names[len(args) :])]
        filled: dict[int, int] = {}
        for (name, schema), tree in zip(parameters, given_trees, strict=True):
            filled.update(tree_json.match(schema, tree, name))
        return [int(filled[index]) for index in range(len(filled))]

    def _prepare(self, key: tuple[Any, ...]) -> Callable[[list[Any]], Any]:
        structure, *sources = key
        order = self._order(structure)
        sources = [sources[index] for index in order]
        with self._compiling:
            launcher = self._launcher(sources)
            scalars = [
                index
                for index, port in enumerate(self._signature.inputs)
                if _adapts(sources[index], port) and not isinstance(sources[index], Weak)
            ]

            def rearranged(held: list[Any]) -> Any:
                held = [held[index] for index in order]
                for index in scalars:
                    on_device = isinstance(sources[index], Placed)
                    held[index] = (
                        buffers.to_host(held[index]) if on_device else held[index]
                    ).item()
                return launcher(held)

            run = rearranged if scalars or order != sorted(order) else launcher
            _remember(self._runs, key, run)
        return run

    def _launcher(self, given: Sequence[Source]) -> Launcher:
        ports = self._signature.inputs
        sources = [
            Weak(port.type.scalar) if _adapts(source, port) else source
            for source, port in zip(given, ports, strict=True)
        ]
        int_uses = [
            (index, dtype, None)
            for index, port in enumerate(ports)
            if isinstance(sources[index], Weak) and port.type.dtype in dtypes.INTEGER
            for dtype in (port.type.dtype, *port.fits)
        ]
        device, committed = placement.choose_target(given, self._device)
        donated = tuple(i for i in self._donated_inputs() if not isinstance(sources[i], Weak))
        key = (tuple(map(type_of, sources)), device, donated, self._in_shardings(sources, device))
        if key not in self._executables:
            _remember(self._executables, key, self._compile(*key))
        executable = self._executables[key]
        bound = list(
            map(self._weights.on, executable.input_places[len(ports) :], self._signature.weights)
        )
        return Launcher(executable, sources, bound, self._result_tree, committed, int_uses)

    def _in_shardings(self, sources: Sequence[Source], mesh: Target) -> tuple[NamedSharding, ...]:
        if not isinstance(mesh, Mesh):
            return ()
        signature = self._signature
        signature.bind(list(map(type_of, sources)))
        inputs = [
            _on_mesh(port.sharding, mesh, type_of(source), f"the argument {port.name!r}")
            or placement.current_sharding(source, mesh)
            for source, port in zip(sources, signature.inputs, strict=True)
        ]
        splits, arrays = dict(signature.weight_shardings), self._weights.arrays
        return (
            *inputs,
            *(_weight_sharding(n, arrays[n]._type, splits, mesh) for n in signature.weights),
        )

    def _donated_inputs(self) -> list[int]:
        parameters = self._signature.parameters
        return sorted(
            position
            for number, (name, schema) in enumerate(parameters)
            if {name, number, number - len(parameters)} & set(self._donated)
            for position in leaves_of(schema)
        )

    def _compile(
        self,
        types: tuple[TensorType, ...],
        device: Target,
        donated: tuple[int, ...],
        in_shardings: tuple[NamedSharding, ...],
    ) -> Executable:
        signature, bytecode = self._signature, self._entry.bytecode
        sizes = signature.bind(types)
        inputs = [*types, *(self._weights.arrays[name]._type for name in signature.weights)]
        options = dataclasses.replace(self._options, donated=donated)
        if not self._entry.self_contained:
            outputs = [type.substitute(sizes) for type in signature.output_types]
            options = dataclasses.replace(options, symbolic=signature.is_symbolic)
        else:
            bytecode, outputs = fixed_entry(self._entry, inputs)
        if isinstance(device, Mesh):
            out_shardings = tuple(
                _on_mesh(port.sharding, device, type, f"the {port.name}")
                for port, type in zip(signature.outputs, outputs, strict=True)
            )
            options = dataclasses.replace(
                options, in_shardings=in_shardings, out_shardings=out_shardings
            )
        return Executable(bytecode, inputs, outputs, device, options)

    def _add_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        leaves, structure = trees.flatten((args, kwargs))
        arguments = [leaves[index] for index in self._order(structure)]
        weights = [self._weights.arrays[name] for name in self._signature.weights]
        results = linking.add_call(self.__name__, self._entry, arguments, weights)
        return self._result_tree.unflatten(map(Array, results))

    def __repr__(self) -> str:
        return f"{self.__name__}{self._signature}"


def _on_mesh(split: Split | None, mesh: Mesh, type: TensorType, what: str) -> NamedSharding | None:
    return None if split is None else placement.on_mesh(PartitionSpec(*split), mesh, type, what)


def _weight_sharding(
    name: str, type: TensorType, splits: Mapping[str, Split], mesh: Mesh
) -> NamedSharding:
    found = NamedSharding(mesh, PartitionSpec(*splits.get(name, ())))
    found._check(type, f"the weight {name!r}")
    return found


def _remember(cache: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    if len(cache) >= MAX_SHAPES:
        del cache[next(iter(cache))]
    cache[key] = value


def _adapts(source: Source, port: Port) -> bool:
    """Whether an argument is a number that takes the input's dtype, as it would under `jit`."""
    given = type_of(source)
    if given.rank or not (isinstance(source, Weak) or (port.weak and given is not port.type)):
        return False
    kind = int if given.dtype in dtypes.BITS else float if given.dtype in dtypes.FLOAT else complex
    return promotion.join(port.type.dtype, kind) is port.type.dtype


class Model:
    """A loaded artifact. `model(x)` calls its `main` or only function, `model["name"](x)` any."""

    __module__ = "hostler"

    def __init__(
        self, entries: Mapping[str, Entry], weights: dict[str, Array], *settings: Any
    ) -> None:
        self._weights, self._entries, self._settings = _Weights(weights), entries, settings
        self._functions: dict[str, EntryPoint] = {}

    @property
    def entry_points(self) -> tuple[str, ...]:
        return tuple(self._entries)

    @property
    def weights(self) -> Mapping[str, Array]:
        """Each weight by name. Assigning into one does not change the model."""
        held = self._weights.arrays.items()
        return MappingProxyType({name: Array(x._data, x._placed) for name, x in held})

    def __getitem__(self, name: str) -> EntryPoint:
        if name not in self._functions:
            if name not in self._entries:
                listed = ", ".join(map(repr, self.entry_points[:20]))
                raise ArgumentError(f"there is no entry point {name!r}", f"there is {listed}")
            function = EntryPoint(name, self._entries[name], self._weights, *self._settings)
            self._functions.setdefault(name, function)
        return self._functions[name]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._main._call(args, kwargs)

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    @functools.cached_property
    def _main(self) -> EntryPoint:
        return self[next(iter(self)) if len(self._entries) == 1 else "main"]

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """The kernels, fusions, FLOPs and memory of a call with these arguments. Nothing is run."""
        return self._main.explain(*args, **kwargs)

    def __repr__(self) -> str:
        return "\n  ".join(["Model", *artifact.describe_entries(self._entries)])


@user_facing
def load(
    source: PathLike | Artifact,
    /,
    *,
    device: DeviceLike = None,
    mesh: Mesh | None = None,
    kernels: str = "auto",
    weights: Weights | None = None,
    donate_argnums: int | Sequence[int] = (),
    donate_argnames: str | Sequence[str] = (),
) -> Model:
    """Opens a `.hostler` bundle, anyone's `.mlirbc` or `.mlir`, or an `Artifact`, to be called.

    `weights` replaces some weights, from a mapping or a safetensors file. On a `mesh`, arrays are
    split as the artifact says, and each process reads only its own blocks of the weights. The other
    options are those of `jit`. A model can also be called within a traced function.
    """
    options = Options(kernels)
    check_target(device, mesh)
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
        entries, held, _ = (
            source._contents
            if isinstance(source, Artifact)
            else artifact.read_contents(source, lambda _, array: array, lazily=True)
        )
        splits = _splits_for(entries, mesh)
        arrays = {
            name: place(name, x, _weight_sharding(name, TensorType(x.shape, x.dtype), splits, mesh))
            for name, x in held.items()
        }
    elif isinstance(source, Artifact):
        entries = source._contents.entries
        arrays = {name: place(name, array) for name, array in source.weights.items()}
    else:
        entries, arrays, _ = artifact.read_contents(source, place)
    for name in sorted(replacements.keys() - arrays.keys(), key=str):
        artifact.check_replacement(name, replacements[name], arrays)
    donated: list[int | str] = []
    for given in (donate_argnums, donate_argnames):
        donated += [given] if isinstance(given, int | str) else given
    _check_donated(donated, entries)
    return Model(entries, arrays, mesh or (device and devices.resolve(device)), options, donated)


def _splits_for(entries: Mapping[str, Entry], mesh: Mesh) -> dict[str, Split]:
    """How the weights are split. Raises if an entry point names an axis that the mesh lacks."""
    signatures = [entry.signature for entry in entries.values() if entry.signature]
    for port in (port for s in signatures for port in (*s.inputs, *s.outputs)):
        _on_mesh(port.sharding, mesh, port.type, repr(port.name))
    return {name: split for s in signatures for name, split in s.weight_shardings}


def _check_donated(donated: Sequence[int | str], entries: Mapping[str, Entry]) -> None:
    known: set[int | str] = set()
    for entry in entries.values():
        names = [name for name, _ in entry.signature.parameters] if entry.signature else []
        known.update(names, range(-len(names), len(names)))
    for parameter in donated:
        if parameter not in known:
            raise ArgumentError(f"the model has no parameter {parameter!r} to donate")
