"""Runs Python code in a process of its own."""

import os
import subprocess
import sys


def start_python(*arguments, **environment):
    return subprocess.Popen(
        [sys.executable, *arguments],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process, seconds=120):
    """The exit code, the lines of stdout, and stderr. A process that hangs is killed."""
    try:
        printed, logged = process.communicate(timeout=seconds)
    finally:
        process.kill()
    return process.returncode, printed.splitlines(), logged


def run_python(code, **environment):
    """The lines that it prints. It must end well, and log nothing."""
    status, lines, logged = finish(start_python("-c", code, **environment))
    assert (status, logged) == (0, ""), logged
    return lines
