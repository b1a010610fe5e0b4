"""The plain form of each `CompositeOp`, which any StableHLO consumer can run."""

from hostler.transforms.decompose import eig, factorizations, selection
from hostler.transforms.decompose.core import DECOMPOSITIONS, as_composite

__all__ = ["DECOMPOSITIONS", "as_composite", "eig", "factorizations", "selection"]
