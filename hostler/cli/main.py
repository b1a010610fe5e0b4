"""The `hostler` command. docs/cli.md is its manual."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import json
import os
import statistics
import sys
import time
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import hostler as hl
from hostler import display
from hostler.cli import arrays, reports, sources

app = typer.Typer(
    help="Compile, inspect and run portable StableHLO programs.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


class Stage(enum.StrEnum):
    ir = "ir"
    dot = "dot"
    stablehlo = "stablehlo"
    optimized = "optimized"


class Kernels(enum.StrEnum):
    auto = "auto"
    portable = "portable"


File = Annotated[
    str, typer.Argument(metavar="FILE", help="A .hostler, .mlirbc, .mlir, .onnx or .hir.")
]
Inputs = Annotated[
    list[Path] | None,
    typer.Argument(metavar="[INPUT]...", help=".npy files in order, or one .npz or .safetensors."),
]
Specs = Annotated[
    list[str] | None,
    typer.Argument(metavar="[SPEC]...", help="A type for each argument, as in 'f32[batch,784]'."),
]
Bounds = Annotated[list[str] | None, typer.Option("--bound", help="As in batch=1:64.")]
Sizes = Annotated[list[str] | None, typer.Option("--size", help="As in batch=8.")]
Device = Annotated[str | None, typer.Option(help="cpu, gpu or gpu:1.")]
Entry = Annotated[str | None, typer.Option(help="The entry point, if there are several.")]
Weights = Annotated[Path | None, typer.Option(help="A .safetensors file of weights to swap in.")]
KernelChoice = Annotated[Kernels, typer.Option(case_sensitive=False, help="Use vendor kernels?")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _version(asked: bool) -> None:
    if asked:
        print(f"hostler {hl.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_version, is_eager=True)] = False,
) -> None:
    pass


@contextlib.contextmanager
def _working(doing: str) -> Iterator[None]:
    """Shows the step and its time so far, on a terminal."""
    if not sys.stderr.isatty():
        yield
        return
    from rich import console, progress

    text = progress.TextColumn("{task.description}", markup=False)
    columns = progress.SpinnerColumn(), text, progress.TimeElapsedColumn()
    terminal = console.Console(stderr=True)
    with progress.Progress(
        *columns, console=terminal, transient=True, redirect_stdout=False
    ) as shown:
        shown.add_task(display.printable(doing), total=None)
        yield


def _show(lines: Iterable[str]) -> None:
    print(display.printable("\n".join(lines)))


def _entry_point(source: Any, entry: str | None, **options: Any) -> Any:
    model = hl.load(source, **options)
    only = model.entry_points[0] if len(model.entry_points) == 1 else "main"
    return model[entry or only]


def _check_output(output: Path) -> None:
    if output.suffix.lower() not in (".hostler", ".mlirbc", ".mlir"):
        raise typer.BadParameter(f"the output is a .hostler, .mlirbc or .mlir file, not {output}")


@app.command("compile")
def compile_source(
    source: Annotated[
        str, typer.Argument(help="A .hir, .onnx, .mlirbc or .mlir, or module.py:function.")
    ],
    output: Annotated[Path, typer.Option("-o", "--output", help="A .hostler, .mlirbc or .mlir.")],
    specs: Specs = None,
    target: Annotated[str | None, typer.Option(help="The StableHLO version. 1.0.0.")] = None,
    bound: Bounds = None,
    size: Sizes = None,
    simple_ops: Annotated[
        bool, typer.Option("--simple-ops", help="Avoid the ops that runtimes such as IREE lack.")
    ] = False,
) -> None:
    """Compile a program to a portable file."""
    if not (sources.is_source(source) or sources.is_importable(source)):
        raise typer.BadParameter(
            f"SOURCE is a .hir, .onnx, .mlirbc or .mlir file, or module.py:function, not {source}"
        )
    _check_output(output)
    with _working(f"compiling {source}"):
        options = {"target": target, "simple_ops": simple_ops}
        artifact = sources.artifact(
            source, specs or (), sources.bounds_from(bound or ()), **options
        )
        if size:
            artifact = artifact.with_sizes(**sources.sizes_from(size))
    with _working(f"writing {output}"):
        artifact.save(output)


@app.command()
def quantize(
    file: File,
    output: Annotated[Path, typer.Option("-o", "--output", help="A .hostler, .mlirbc or .mlir.")],
    bits: Annotated[int, typer.Option(help="8 or 4.")] = 8,
    group: Annotated[int, typer.Option(help="With 4 bits, the elements that share a scale.")] = 32,
    skip: Annotated[list[str] | None, typer.Option(help="Weights to keep, as in 'head.*'.")] = None,
) -> None:
    """Store the weights of products and embeddings as small integers."""
    _check_output(output)
    if bits not in (8, 4) or group < 2 or group % 2:
        raise typer.BadParameter("--bits is 8 or 4, and --group is an even number from 2 on")
    outcomes: dict[str, str] = {}
    with _working(f"quantizing {file}"):
        source = sources.loadable(file)
        artifact = hl.quantize(source, bits, group, skip=skip or (), report=outcomes.__setitem__)
    with _working(f"writing {output}"):
        artifact.save(output)
    _show(reports.quantization(outcomes))


@app.command()
def prepare(
    file: File,
    output: Annotated[Path, typer.Option("-o", "--output", help="The folder.")],
    device: Annotated[str, typer.Option(help="cpu or gpu.")] = "cpu",
    arch: Annotated[
        str | None, typer.Option(help="avx512, avx2 or plain; or as in sm_90. This machine's.")
    ] = None,
    size: Annotated[list[str] | None, typer.Option(help="As in n=1:128 or batch=8.")] = None,
    buckets: Annotated[list[str] | None, typer.Option(help="Capacities, as in n=32,128.")] = None,
    entry: Annotated[list[str] | None, typer.Option(help="Only this entry point.")] = None,
    donate: Annotated[list[str] | None, typer.Option(help="A parameter to overwrite.")] = None,
    weights: Weights = None,
    kernels: KernelChoice = Kernels.auto,
) -> None:
    """Write a folder that a C program runs with no Python. It may hold machine code."""
    from hostler.preparation import prepare, targets

    ranges, capacities = sources.ranges_from(size or ()), sources.capacities_from(buckets or ())
    target = targets.target_for(device, arch)
    with _working(f"reading {file}"):
        artifact = sources.artifact(file) if sources.is_source(file) else hl.Artifact.read(file)
    with _working(f"preparing {output}"):
        entries = prepare.prepare(
            artifact if weights is None else artifact.with_weights(weights),
            output,
            target,
            ranges=ranges,
            buckets=capacities,
            names=entry or (),
            donated=donate or (),
            kernels=kernels.value,
        )
    title = f"{output} is prepared for the {target.platform.upper()} ({targets.arch_of(target)})"
    _show([title, *reports.preparation(entries)])


@app.command()
def run(
    file: File,
    inputs: Inputs = None,
    output: Annotated[
        Path | None, typer.Option("-o", "--output", help="A .npz, .npy or .safetensors.")
    ] = None,
    device: Device = None,
    entry: Entry = None,
    weights: Weights = None,
    kernels: KernelChoice = Kernels.auto,
) -> None:
    """Run a program, and print or save its results."""
    if output is not None and output.suffix.lower() not in arrays.OUTPUT_SUFFIXES:
        raise typer.BadParameter(f"the output is a .npz, .npy or .safetensors file, not {output}")
    with _working(f"loading {file}"):
        options = {"device": device, "kernels": kernels.value, "weights": weights}
        function = _entry_point(sources.loadable(file), entry, **options)
        signature = function.signature()
        arguments = arrays.as_arguments(signature, arrays.read_inputs(inputs or (), signature))
    with _working("compiling and running"):
        results = arrays.named_results(signature, _finished(function(*arguments)))
    if output is not None:
        arrays.write_results(output, results)
        return
    for (name, result), port in zip(results.items(), signature["outputs"], strict=True):
        values = np.array2string(np.asarray(result), separator=", ")
        _show([f"{name}: {port['dtype']}[{','.join(map(str, result.shape))}]", values])


def _finished(result: Any) -> Any:
    for leaf in hl.tree.leaves(result):
        leaf.block_until_ready()
    return result


@app.command()
def dump(
    file: File,
    specs: Specs = None,
    stage: Annotated[
        Stage | None,
        typer.Option(case_sensitive=False, help="stablehlo, or ir with --after. dot draws the IR."),
    ] = None,
    after: Annotated[str | None, typer.Option(metavar="PASS", help="The last pass to run.")] = None,
    bound: Bounds = None,
    size: Sizes = None,
    device: Device = None,
    entry: Entry = None,
    kernels: KernelChoice = Kernels.auto,
) -> None:
    """Print a program at one stage of the compiler. FILE may also be module.py:function."""
    from hostler.transforms.pipeline import PASSES, prepare

    stage = stage or (Stage.stablehlo if after is None else Stage.ir)
    if after is not None and after not in PASSES:
        raise typer.BadParameter(f"there is no pass {after!r}; the passes are {', '.join(PASSES)}")
    if after is not None and stage not in (Stage.ir, Stage.dot):
        raise typer.BadParameter(f"--after stops in the IR, which comes before --stage {stage}")
    bounds, is_source = sources.bounds_from(bound or ()), sources.is_source(file)
    if not is_source and (specs or bounds):
        raise typer.BadParameter(f"{file} is compiled already, so it takes no spec or bound")
    with _working(f"reading {file}"):
        if stage in (Stage.ir, Stage.dot):
            if not is_source:
                raise hl.ArtifactError(
                    f"{file} holds StableHLO, and no IR", "use --stage stablehlo"
                )
            graph = sources.program(file)
            if specs or not isinstance(graph, hl.Graph):
                graph = hl.trace(graph, *specs or (), bounds=bounds)
            graph = prepare(graph, last=after) if after else graph
            text = str(graph) if stage is Stage.ir else graph.to_dot()
        else:
            held = (
                sources.artifact(file, specs or (), bounds) if is_source else hl.Artifact.read(file)
            )
            if stage is Stage.stablehlo:
                text = held.mlir()
            else:
                function = _entry_point(held, entry, device=device, kernels=kernels.value)
                text = function.optimized_hlo(*_examples(function, size))
    print(text.rstrip("\n"))


def _examples(function: Any, size: list[str] | None, inputs: list[Path] | None = None) -> list[Any]:
    if inputs:
        signature = function.signature()
        return arrays.as_arguments(signature, arrays.read_inputs(inputs, signature))
    signature = function.signature(**sources.sizes_from(size or ()))
    if missing := list(signature["sizes"]):
        raise typer.BadParameter(
            f"the size {missing[0]} needs a value, as in --size {missing[0]}=8"
        )
    return arrays.as_arguments(signature, arrays.random_inputs(signature))


@app.command("inspect")
def inspect_file(file: File, as_json: AsJson = False) -> None:
    """Show signatures, versions, weights, op counts and composites."""
    with _working(f"reading {file}"):
        facts = hl.describe(sources.loadable(file))
    _show([json.dumps(facts, indent=2)] if as_json else reports.inspection(file, facts))


@app.command()
def check(file: File) -> None:
    """Say whether a file is intact and portable, and the oldest version it could target."""
    with _working(f"checking {file}"):
        facts = hl.describe(sources.loadable(file))
    if not facts["portable"]:
        calls = ", ".join(facts["custom_calls"])
        raise hl.ArtifactError(f"{file} is intact, but not portable", f"its custom calls: {calls}")
    proof = (
        "its checksums match" if facts["kind"] == "bundle" else "it verifies; it has no checksum"
    )
    _show([f"{file} is intact ({proof}) and portable", reports.versions(facts)])


@app.command()
def bench(
    file: File,
    inputs: Inputs = None,
    size: Sizes = None,
    seconds: Annotated[float, typer.Option(min=0, help="How long to keep calling it.")] = 1.0,
    device: Device = None,
    entry: Entry = None,
    kernels: KernelChoice = Kernels.auto,
    as_json: AsJson = False,
) -> None:
    """Time the load, the first call and later calls. With no INPUT it makes seeded ones."""
    place = hl.asarray(0, device=device).device
    with _working(f"loading {file}"):
        start = time.perf_counter()
        function = _entry_point(sources.loadable(file), entry, device=place, kernels=kernels.value)
        loading = time.perf_counter() - start
        examples = _examples(function, size, inputs)
        arguments = _finished(hl.tree.map(lambda x: hl.asarray(x, device=place), examples))

    def call() -> float:
        start = time.perf_counter()
        _finished(function(*arguments))
        return time.perf_counter() - start

    with _working("compiling"):
        first = call()
    with _working("timing"):
        times, end = [call(), call(), call()], time.perf_counter() + seconds
        while time.perf_counter() < end:
            times.append(call())
    figures = {"load": loading, "first_call": first, "median": statistics.median(times)}
    figures |= {"fastest": min(times), "slowest": max(times)}
    if as_json:
        print(json.dumps({"device": str(place), "calls": len(times), "seconds": figures}))
        return
    rows = [(name.replace("_", " "), display.duration(held)) for name, held in figures.items()]
    _show([f"{file} on {place}, {len(times)} calls, each waited for", *display.table(rows)])


@app.command()
def profile(
    file: File,
    inputs: Inputs = None,
    output: Annotated[
        Path | None, typer.Option("-o", "--output", help="A .json trace, for Perfetto.")
    ] = None,
    size: Sizes = None,
    device: Device = None,
    entry: Entry = None,
    kernels: KernelChoice = Kernels.auto,
    as_json: AsJson = False,
) -> None:
    """Show the time by kernel and by source line. With no INPUT it makes seeded ones."""
    if output is not None and output.suffix.lower() != ".json":
        raise typer.BadParameter(f"the output is a .json file, not {output}")
    with _working(f"profiling {file}"):
        function = _entry_point(sources.loadable(file), entry, device=device, kernels=kernels.value)
        report = function.profile(*_examples(function, size, inputs))
    if output is not None:
        report.save(output)
    _show([json.dumps(report.to_json(), indent=2) if as_json else str(report)])


@app.command()
def explain(
    file: File,
    size: Sizes = None,
    device: Device = None,
    entry: Entry = None,
    kernels: KernelChoice = Kernels.auto,
    as_json: AsJson = False,
) -> None:
    """Show the kernels chosen and refused, the fusions, the FLOPs and the memory on a device."""
    with _working(f"compiling {file}"):
        function = _entry_point(sources.loadable(file), entry, device=device, kernels=kernels.value)
        found = function.explain(*_examples(function, size))
    _show([json.dumps(dataclasses.asdict(found), indent=2)] if as_json else str(found).splitlines())


@app.command()
def devices() -> None:
    """List the devices, the default one first."""
    rows = [(str(d), d.kind, "" if i else "default") for i, d in enumerate(hl.devices("all"))]
    _show(display.table(rows, indent=""))


def _message(error: Exception) -> str:
    if isinstance(error, hl.Error):
        # With no code of the user's running, the line that an error names is the CLI library's.
        is_users = not error.location.file.startswith(os.path.dirname(typer.__file__))
        return str(error) if is_users else "\n  ".join([error.message, *error.notes])
    if isinstance(error, OSError) and error.filename:
        return f"cannot read {error.filename}: {error.strerror}"
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error}\n  {frame.filename}:{frame.lineno}   {frame.line}"


def main(arguments: list[str] | None = None) -> None:
    """Exits with 0, with 1 for a bad file or a failed run, or with 2 for bad usage."""
    try:
        app(arguments, prog_name="hostler")
    except Exception as error:
        print(display.printable(f"hostler: {_message(error)}"), file=sys.stderr)
        sys.exit(1)
