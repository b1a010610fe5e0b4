"""One walk from a graph to StableHLO, with a rule for each op that expansion leaves."""

from hostler.compiler.lowering import arithmetic, control, foreign, fourier, structure
from hostler.compiler.lowering.scope import LOWERINGS, lower

__all__ = ["LOWERINGS", "arithmetic", "control", "foreign", "fourier", "lower", "structure"]
