"""Keeps Python's cycle collector out of work that makes many objects and drops few."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def no_collection() -> Iterator[None]:
    """Also a decorator. The collector would walk a growing graph again and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """What an import makes lives on, so it goes to the oldest generation without a walk."""
    with no_collection():
        yield
        if not gc.get_freeze_count():  # Else this would undo the user's own `gc.freeze`.
            gc.freeze()
            gc.unfreeze()
