import os
import subprocess
import sys

import pytest

from hostler.runtime import disk_cache

# Prints a result, and how many programs XLA had to compile for it.
PROGRAM = """
import hostler as hl
from hostler.runtime import pjrt
compiles, real = [], pjrt.compile
pjrt.compile = lambda *args: compiles.append(1) or real(*args)
print(float((hl.arange(5) * 2.0).sum()), len(compiles))
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOSTLER_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("HOSTLER_CACHE_MB", "1")
    return tmp_path / "executables"


def run_at_once(count):
    command = [sys.executable, "-c", PROGRAM]
    started = [
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        for _ in range(count)
    ]
    return [process.communicate()[0].split() for process in started]


def test_processes_share_entries_and_a_damaged_one_is_compiled_again(folder):
    assert [total for total, _ in run_at_once(3)] == ["20.0"] * 3
    assert run_at_once(1) == [["20.0", "0"]]
    flipped, cut, _ = sorted(folder.glob("*.bin"))
    data = bytearray(flipped.read_bytes())
    data[len(data) // 2] ^= 1
    flipped.write_bytes(data)
    cut.write_bytes(cut.read_bytes()[:10])
    assert run_at_once(1) == [["20.0", "2"]]


def test_the_least_recently_used_entries_go_when_it_is_full(folder):
    for number in range(40):
        disk_cache.write(f"entry{number}", bytes([number]) * 100_000)
        os.utime(folder / f"entry{number}.bin", (number, number))
        assert disk_cache.read("entry0") == bytes(100_000)
        assert sum(path.stat().st_size for path in folder.glob("*.bin")) <= 2**20
    assert disk_cache.read("entry1") is None
    assert disk_cache.read("entry39") == bytes([39]) * 100_000


def test_a_folder_that_cannot_be_made_only_costs_the_compile(folder):
    folder.write_text("a file is in the way")
    assert run_at_once(1) == [["20.0", "3"]]
