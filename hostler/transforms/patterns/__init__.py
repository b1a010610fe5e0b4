"""Finds, in the plain code that users write, the ops that a device has a faster kernel for.

A pattern never leaves work to be done twice.
"""

from hostler.transforms.patterns import attention, linear, sorting
from hostler.transforms.patterns.core import PATTERNS, optimize
