"""Runs the public test suite of the array API standard on hostler, or on jax.numpy to compare.

    git clone --recurse-submodules https://github.com/data-apis/array-api-tests
    pip install -r array-api-tests/requirements.txt pytest-xdist
    python scripts/array_api_conformance.py array-api-tests --module hostler jax.numpy --workers 8

Each module gets the same settings: the same revision of the standard, 64-bit dtypes, derandomized
examples, and no list of tests to skip. Arguments after `--` go to pytest.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

VERSION = "2025.12"


def pytest_addoption() -> None:
    """pytest loads this file as a plugin, before the suite derives its settings from these."""
    from hypothesis import HealthCheck, Phase, settings

    # Most examples compile a program, so shrinking a failure would take minutes.
    phases = [Phase.explicit, Phase.generate]
    settings.register_profile("compiled", phases=phases, suppress_health_check=list(HealthCheck))
    settings.load_profile("compiled")


def run(module: str, folder: Path, options: argparse.Namespace, extra: list[str]) -> Path:
    """Runs the suite in `folder`, and returns the path of its report."""
    report = folder / f"{module}.xml"
    scripts = Path(__file__).resolve().parent
    search = [str(scripts), str(scripts.parent), os.environ.get("PYTHONPATH", "")]
    environment = os.environ | {
        "ARRAY_API_TESTS_MODULE": module,
        "ARRAY_API_TESTS_VERSION": VERSION,
        "HOSTLER_DEVICE": options.device,
        "JAX_PLATFORMS": "cpu" if options.device == "cpu" else "cuda",
        "JAX_ENABLE_X64": "1",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "PYTHONPATH": os.pathsep.join(filter(None, search)),
    }
    command = [
        *(sys.executable, "-m", "pytest", "-p", Path(__file__).stem, "-q", "--tb=short"),
        *(f"--max-examples={options.examples}", "--derandomize", "--disable-deadline"),
        *([f"--numprocesses={options.workers}"] if options.workers > 1 else []),
        *(f"--junitxml={report}", "--ignore=meta_tests", *extra),
    ]
    output = None if options.verbose else subprocess.PIPE
    done = subprocess.run(command, cwd=folder, env=environment, stdout=output, text=True)
    if done.returncode not in (0, 1) or not report.exists():
        sys.exit(f"{done.stdout or ''}the suite did not run on {module}")
    return report


def summarize(module: str, report: Path) -> None:
    counts = {"passed": 0, "failed": 0, "skipped": 0}
    for case in ElementTree.parse(report).iter("testcase"):
        problem = next((x for x in case if x.tag in ("failure", "error", "skipped")), None)
        outcome = (
            "passed" if problem is None else "skipped" if problem.tag == "skipped" else "failed"
        )
        counts[outcome] += 1
        if problem is not None:
            name = (
                f"{case.get('classname', '').removeprefix('array_api_tests.')}::{case.get('name')}"
            )
            reason = problem.get("message", "").partition("\n")[0][:160]
            print(f"  {outcome} {name}: {reason}")
    total = sum(counts.values())
    print(
        f"{module}: {counts['passed']} of {total} tests pass ({counts['passed'] / total:.2%}), "
        f"{counts['failed']} fail, {counts['skipped']} are skipped",
        flush=True,
    )


def main() -> None:
    arguments = sys.argv[1:]
    cut = arguments.index("--") if "--" in arguments else len(arguments)
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("suite", type=Path, help="a checkout of data-apis/array-api-tests")
    parser.add_argument("--standard", type=Path, help="data-apis/array-api, if not its submodule")
    parser.add_argument("--module", nargs="+", default=["hostler"], help="the namespaces to test")
    parser.add_argument("--examples", type=int, default=20, help="examples per test")
    parser.add_argument("--workers", type=int, default=1, help="processes to run tests in")
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--verbose", action="store_true", help="show pytest's output")
    options = parser.parse_args(arguments[:cut])
    standard = options.standard or options.suite / "array-api"
    if not (options.suite / "array_api_tests").is_dir():
        parser.error(f"{options.suite} is not a checkout of array-api-tests")
    if not (standard / "spec" / VERSION).is_dir():
        parser.error(f"{standard} lacks revision {VERSION}: fetch the submodule, or use --standard")
    with tempfile.TemporaryDirectory() as scratch:
        # A copy, so that the run leaves nothing in the checkout.
        folder = Path(scratch) / "suite"
        shutil.copytree(options.suite, folder, ignore=shutil.ignore_patterns(".git", "array-api"))
        (folder / "array-api").symlink_to(standard.resolve())
        for module in options.module:
            summarize(module, run(module, folder, options, arguments[cut + 1 :]))


if __name__ == "__main__":
    main()
