"""The plain form of each `CompositeOp`, which any StableHLO consumer can run."""

from hostler.transforms.decompose import attention, eig, factorizations, linear, selection, sharding
from hostler.transforms.decompose.core import DECOMPOSITIONS, as_composite

__all__ = [
    "DECOMPOSITIONS",
    "as_composite",
    "attention",
    "eig",
    "factorizations",
    "linear",
    "selection",
    "sharding",
]
