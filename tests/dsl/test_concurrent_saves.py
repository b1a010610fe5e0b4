"""Saves that overlap, fail or are killed, and readers that come in between."""

import errno
import fcntl
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hostler as hl
from hostler.artifact import files

# For each kind of file: its name in the folder, how to save a number, and how to read that back.
KINDS = {
    "checkpoint": (
        "",
        lambda path, n: hl.save_checkpoint(path, {"a": np.full(999, n), "b": np.full(9, n)}),
        lambda path: np.concatenate(hl.tree.leaves(hl.load_checkpoint(path))),
    ),
    "weights": (
        "w.safetensors",
        lambda path, n: hl.nn.save_weights(path, {"a": np.full(999, n), "b": np.full(9, n)}),
        lambda path: np.concatenate(hl.tree.leaves(hl.nn.load_weights(path))),
    ),
    "bundle": (
        "m.hostler",
        lambda path, n: hl.export(lambda: hl.asarray(np.full(999, n))).save(path),
        lambda path: np.concatenate(list(hl.Artifact.read(path).weights.values())),
    ),
}
PRELUDE = f"""
import os, runpy, sys
_, save, _ = runpy.run_path({__file__!r})["KINDS"][sys.argv[1]]
"""
PAUSED = """
fsync, left = os.fsync, iter(range(int(sys.argv[3]), -99, -1))
os.fsync = lambda file: fsync(file) if next(left) else (print(flush=True), input())
save(sys.argv[2], 7)
"""
REPEATING = """
print(flush=True), input()
for n in range(40):
    save(sys.argv[2], int(sys.argv[3]) + n)
"""


class Kind:
    def __init__(self, name, folder):
        self.name, self.folder, self.children = name, folder, []
        file, self._save, self._read = KINDS[name]
        self.path, self.file_count = folder / file, 1 if file else 2

    def save(self, number):
        self._save(self.path, number)

    def read(self):
        (number,) = set(self._read(self.path).tolist())
        return number

    def start(self, program, argument):
        """A child that has come to its first pause."""
        command = [sys.executable, "-c", PRELUDE + program, self.name, self.path, str(argument)]
        environment = os.environ | {"HOSTLER_DEVICE": "cpu"}
        child = subprocess.Popen(command, stdin=-1, stdout=-1, env=environment, bufsize=0)
        self.children.append(child)
        assert child.stdout.readline() == b"\n"
        return child

    def extra_files(self):
        return len(os.listdir(self.folder)) - self.file_count


@pytest.fixture(params=["checkpoint", "weights", "bundle"])
def kind(request, tmp_path):
    yield (made := Kind(request.param, tmp_path))
    for child in made.children:
        with child:
            child.kill()


def test_a_reader_among_saving_threads_always_gets_one_whole_save(kind):
    kind.save(0)
    with ThreadPoolExecutor(3) as pool:
        savers = [pool.submit(kind.save, number) for number in range(1, 61)]
        while not all(saver.done() for saver in savers):
            assert 0 <= kind.read() <= 60
    assert [saver.result() for saver in savers] and kind.read() > 0
    kind.save(99)
    assert (kind.read(), kind.extra_files()) == (99, 0)


@pytest.mark.slow
def test_two_processes_leave_one_whole_checkpoint(tmp_path):
    kind = Kind("checkpoint", tmp_path)
    kind.save(0)
    with kind.start(REPEATING, 100) as first, kind.start(REPEATING, 200) as second:
        first.stdin.write(b"\n"), second.stdin.write(b"\n")
        while first.poll() is None or second.poll() is None:
            kind.read()
    assert (first.returncode, second.returncode) == (0, 0) and kind.read() in (139, 239)


@pytest.mark.slow
def test_a_later_save_clears_a_killed_saver_s_files_and_not_a_live_one_s(kind):
    # A checkpoint pauses with its part written and its index in progress.
    live, killed = (kind.start(PAUSED, kind.file_count - 1) for _ in range(2))
    mine = [".hostler-notes.partial", "shards-mine.safetensors", "m.hostler.partial"]
    for name in mine:
        (kind.folder / name).touch()
    killed.kill(), killed.wait()
    kind.save(1)
    assert (kind.read(), kind.extra_files()) == (1, len(mine) + kind.file_count)
    live.communicate(b"\n")
    assert (live.returncode, kind.read(), kind.extra_files()) == (0, 7, len(mine))


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space"), KeyboardInterrupt()])
def test_a_failed_write_leaves_nothing_behind(kind, error, monkeypatch):
    def fail(_):
        raise error

    kind.save(1)
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises((hl.ArtifactError, KeyboardInterrupt)):
        kind.save(2)
    assert (kind.read(), kind.extra_files()) == (1, 0)


@pytest.mark.parametrize("has_locks", [True, False])
def test_a_save_within_another_harms_neither(kind, has_locks, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "no locks on this file system")

    def sync_after_another_save(file):
        monkeypatch.setattr(files, "sync", sync)
        other = threading.Thread(target=kind.save, args=[1])
        other.start(), other.join()
        seen.append(kind.read())

    sync, seen = files.sync, []
    if not has_locks:
        monkeypatch.setattr(fcntl, "flock", refuse)
    monkeypatch.setattr(files, "sync", sync_after_another_save)
    kind.save(2)
    assert (seen, kind.read(), kind.extra_files()) == ([1], 2, 0)


def test_a_reader_whose_parts_are_replaced_reads_the_new_ones(tmp_path, monkeypatch):
    def reading_after_a_save(path):
        if path.suffix == ".safetensors" and (number := next(numbers, None)):
            kind.save(number)
        return reading(path)

    kind, reading, numbers = Kind("checkpoint", tmp_path), files.reading, iter([2, 3, 4])
    kind.save(1)
    monkeypatch.setattr(files, "reading", reading_after_a_save)
    assert kind.read() == 4


def test_a_failed_save_keeps_the_parts_of_an_index_that_it_cannot_read(tmp_path):
    hl.save_checkpoint(tmp_path, 1)
    (tmp_path / "checkpoint.json").unlink()
    (tmp_path / "checkpoint.json").mkdir()
    before = sorted(tmp_path.iterdir())
    with pytest.raises(hl.ArtifactError, match="not a regular file"):
        hl.save_checkpoint(tmp_path, 2)
    assert sorted(tmp_path.iterdir()) == before


def test_a_private_file_is_private_while_it_is_written(tmp_path):
    (path := tmp_path / "secret").touch(0o600)
    with files.replacing(path) as file:
        assert os.stat(file.name).st_mode & 0o077 == 0


def test_a_private_checkpoint_stays_private(tmp_path):
    hl.save_checkpoint(tmp_path, {"w": np.ones(2)})
    for path in tmp_path.iterdir():
        path.chmod(0o600)
    hl.save_checkpoint(tmp_path, {"w": np.zeros(2)})
    assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o600}
