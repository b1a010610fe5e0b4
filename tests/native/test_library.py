"""The C API, from programs in C, under the sanitizers."""

import re
import subprocess
from pathlib import Path

import pytest

import hostler as hl
from tests.native.runner import ROOT, execute, platform

MUTATIONS = 10_000


@pytest.mark.parametrize(
    "scenario", ["listing", "bad_calls", "chaining", "donation", "closing", "threads"]
)
def test_a_scenario_holds(scenario, built, service):
    execute(built / "scenarios", scenario, service)


def test_a_program_may_end_while_a_run_goes_on(built, prepared):
    def churn(steps):
        start = hl.eye(256) * steps
        return hl.fori_loop(0, steps, lambda _, x: hl.tanh(x @ x), start)

    folder = prepared(churn, "i32[]")
    for _ in range(4):
        execute(built / "scenarios", "leaving", folder)


def test_a_process_that_is_short_of_mappings_gets_an_error(built, service, cpu_only):
    if int(Path("/proc/sys/vm/max_map_count").read_text()) > 2**20:
        pytest.skip("the limit is out of reach")
    execute(built / "scenarios", "crowding", service)


@pytest.mark.slow
def test_ten_thousand_calls_leak_nothing(built, service):
    # A leak at each call would be at least the smallest allocation, 10,000 times.
    assert int(execute(built / "scenarios", "growth", service)) < 10_000


@pytest.mark.slow
def test_a_damaged_folder_is_refused_and_a_damaged_cache_is_compiled_again(built, own_service):
    files, cached = (
        sorted(path.relative_to(own_service) for path in own_service.glob(pattern))
        for pattern in ("*.*", "cache/*")
    )
    assert platform() == "gpu" or any(path.suffix == ".so" for path in files)
    # A damaged executable costs a compile, so those get a small share.
    weighted = [*files * 20, *["manifest.bin"] * 100, *cached]
    refused, right = map(int, execute(built / "mutate", MUTATIONS, own_service, *weighted).split())
    assert refused + right == MUTATIONS and refused > 9000 and right > 100


@pytest.mark.slow
def test_a_manifest_that_is_wrong_under_a_right_checksum_never_crashes(
    built, own_service, cpu_only
):
    refused, right = map(int, execute(built / "mutate", 1000, own_service).split())
    assert refused > 200 and right > 50 and refused + right < 1000


def test_no_program_links_python_and_the_library_exports_only_its_header(built):
    linked = subprocess.check_output(["ldd", built / "hostler-run"], text=True)
    assert "libhostler" in linked and not re.search(r"\blibpython", linked)
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", built / "libhostler.so"])
    header = (ROOT / "native/include/hostler.h").read_text()
    declared = re.findall(r"^\w.* (hostler_\w+)\(", header, re.MULTILINE)
    assert sorted(re.findall(r" T (\w+)", symbols.decode())) == sorted(declared)
