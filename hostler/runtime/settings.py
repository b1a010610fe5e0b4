"""Reads the sizes that users set in the environment."""

import os

from hostler.errors import ArgumentError


def megabytes(variable: str, default: int) -> int:
    """In bytes."""
    text = os.environ.get(variable, "").strip() or str(default)
    if not text.isdecimal():
        raise ArgumentError(f"{variable} is a whole number of megabytes, not {text!r}")
    return int(text) << 20
