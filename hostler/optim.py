"""Optimizers: pure functions over trees of weights, with PyTorch's updates."""

from hostler.dsl.optim import *  # noqa: F403
from hostler.dsl.optim import __all__ as __all__
