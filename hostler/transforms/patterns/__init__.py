"""Finds, in the plain code that users write, the ops that a device has a faster kernel for.

It runs after the last derivative. A pattern never leaves work to be done twice.
"""

from hostler.transforms.patterns import linear
from hostler.transforms.patterns.core import PATTERNS, optimize

__all__ = ["PATTERNS", "linear", "optimize"]
