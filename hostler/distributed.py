"""Joins several processes into one program."""

from hostler.runtime.distributed import *  # noqa: F403
from hostler.runtime.distributed import __all__ as __all__
