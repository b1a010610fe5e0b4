"""Runs the test programs of openxla/stablehlo through `hl.load`, and opens its versioned files.

    python scripts/stablehlo_testdata.py PATH_TO_STABLEHLO_CHECKOUT [--only WORD] [--list]

A test program states its expected values in `check.*` calls, which only StableHLO's interpreter
has. Each is rewritten to return those pairs, and they are compared here by the interpreter's
tolerances. A program that fails is also given to XLA directly. The exit status is 1 if XLA passes
a file that hostler does not, or if jaxlib reads a versioned file that hostler does not.
"""

import argparse
import collections
import multiprocessing
import re
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import jaxlib
import numpy as np

import hostler as hl
from hostler.compiler import mlir, mlir_types, modules
from hostler.compiler.mlir import func, ir, stablehlo
from hostler.ir import dtypes
from hostler.runtime import buffers, devices, pjrt

PASSED, OURS = "passes", "FAILS IN HOSTLER ALONE"


def returning_checks(text):
    """The module's text with `main` returning each checked pair, the checks, and the types."""
    with mlir.context(foreign=True):
        module = mlir.parse(text.encode())
        main = mlir.main_function(module)
        *body, old_return = main.entry_block.operations
        calls = [op for op in body if modules.text_of(op, "call_target_name").startswith("check.")]
        if not calls:
            return text, [], []
        checks = [modules.text_of(op, "call_target_name") for op in calls]
        with ir.InsertionPoint(old_return):
            values = [widened(value) for op in calls for value in op.operands]
            func.ReturnOp(values)
        for op in (old_return, *calls):
            op.erase()
        types = [value.type for value in values]
        main.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get([], types))
        if "res_attrs" in main.attributes:
            del main.attributes["res_attrs"]
        return mlir.to_text(module, False), checks, [mlir_types.read_type(t, "") for t in types]


def widened(value):
    """hostler has no arrays of types narrower than a byte, so they leave the program as f32."""
    try:
        mlir_types.read_type(value.type, "")
    except mlir_types.Unsupported:
        return stablehlo.convert(ir.RankedTensorType.get(value.type.shape, ir.F32Type.get()), value)
    return value


def agree(check, actual, expected):
    if actual.dtype in dtypes.COMPLEX:
        return agree(check, actual.real, expected.real) and agree(check, actual.imag, expected.imag)
    if actual.dtype not in dtypes.FLOAT:
        return np.array_equal(actual, expected)
    with np.errstate(all="ignore"):
        x, y = actual.astype(np.float64), expected.astype(np.float64)
        close = (x == y) | (np.isnan(x) & np.isnan(y))
        if check == "check.expect_almost_eq":
            close |= abs(x - y) <= 1e-3
        elif check == "check.eq":
            close |= abs(x - y) <= 1e-4
        elif check == "check.expect_close":
            close |= np.isfinite(x) & np.isfinite(y) & (abs(rank(actual) - rank(expected)) <= 3)
    return bool(np.all(close))


def rank(x):
    """Each float's place among all floats, so that a difference counts units in the last place."""
    bits, sign = x.copy().view(f"u{x.itemsize}").astype(object), 1 << (8 * x.itemsize - 1)
    return np.where(bits >= sign, sign - bits, bits)


def all_agree(checks, arrays):
    return all(map(agree, checks, arrays[0::2], arrays[1::2]))


def program(path):
    """A few files hold several modules, of which one is the generated test."""
    parts = re.split(r"^// -----$", path.read_text(), flags=re.MULTILINE)
    return next((part for part in parts if "@main(" in part), parts[0])


def first_line(error):
    text = error.notes[0] if isinstance(error, hl.CompileError) else str(error)
    return re.sub(r"\S*[0-9%<\"]\S*", "_", text.strip().partition("\n")[0])[:110]


def through_hostler(path):
    """None if it passes, else what went wrong."""
    try:
        text, checks, _ = returning_checks(program(path))
    except mlir.MlirFailure as failure:
        return f"jaxlib cannot parse it: {first_line(failure)}"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test.mlir").write_text(text)
        try:
            model = hl.load(Path(folder, "test.mlir"))
            if not checks:
                return "opens, and has no inputs or expected values to run with"
            return None if all_agree(checks, list(map(np.asarray, model()))) else "other values"
        except hl.Error as error:
            return first_line(error)


def through_xla(path):
    """The same, with none of hostler's reading, passes or flags."""
    text, checks, types = returning_checks(program(path))
    device = devices.default_device()
    try:
        loaded = pjrt.compile(text, pjrt.Plan((device._handle,), {}))
        handlers = [
            pjrt.result_handler(buffers.Placed(t, device, True), device._sharding) for t in types
        ]
        arrays = list(map(buffers.to_host, pjrt.results(pjrt.starter(loaded)([]), handlers)))
    except (pjrt.XlaError, hl.Error) as error:
        return f"XLA refuses it: {first_line(error)}"
    return None if all_agree(checks, arrays) else "XLA's own values are outside the tolerance"


def jaxlib_reads(path):
    try:
        with mlir.context(foreign=True):
            data = path.read_bytes()
            module = mlir.deserialize(data) if path.suffix == ".bc" else mlir.parse(data)
            if any(op.name.startswith("vhlo.") for op in modules.operations(module)):
                module = mlir.deserialize(mlir.to_bytecode(module))
            mlir.serialize(module, mlir.NEWEST_VERSION)
    except mlir.MlirFailure:
        return False
    return True


class Worker:
    """XLA aborts on a few programs, so the work is done in a process that can be replaced."""

    pool = None

    def __call__(self, function, path):
        context = multiprocessing.get_context("spawn")
        self.pool = self.pool or ProcessPoolExecutor(1, context)
        try:
            return self.pool.submit(function, path).result()
        except BrokenProcessPool:
            self.pool = None
            return "XLA aborts"


def test_outcome(worker, path):
    ours = worker(through_hostler, path)
    if ours is None or ours.startswith(("opens", "jaxlib cannot")):
        return ours or PASSED
    if "check." not in path.read_text():
        return f"{OURS}: {ours}"
    theirs = worker(through_xla, path)
    return f"{theirs or OURS}; hostler: {ours}"


def versioned_outcome(worker, path):
    try:
        hl.describe(path)
    except hl.Error as error:
        if worker(jaxlib_reads, path) is not True:
            return "jaxlib cannot read it as a portable artifact"
        return f"{OURS}: {error.message.partition(': ')[2]}"
    return "opens"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--only", default="", help="take only the paths that match this pattern")
    parser.add_argument("--list", action="store_true", help="name every file that does not pass")
    options, worker, failed = parser.parse_args(), Worker(), False
    for folder, outcome in (("tests/vhlo", versioned_outcome), ("testdata", test_outcome)):
        root, groups = options.checkout / "stablehlo" / folder, collections.defaultdict(list)
        if not root.is_dir():
            parser.error(f"{root} is not a folder")
        for path in sorted(root.rglob("*.mlir*")):
            if re.search(options.only, str(path)):
                groups[outcome(worker, path)].append(str(path.relative_to(root)))
        print(f"{folder}: {sum(map(len, groups.values()))} files, jaxlib {jaxlib.__version__}")
        for cause, names in sorted(groups.items(), key=lambda item: -len(item[1])):
            shown = [] if cause.startswith((PASSED, "opens")) else names
            print(f"{len(names):6}  {cause}", *shown[: None if options.list else 3], sep="\n\t")
            failed |= cause.startswith(OURS)
        sys.stdout.flush()
    sys.exit(failed)


if __name__ == "__main__":
    main()
