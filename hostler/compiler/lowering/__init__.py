"""One walk from a graph to StableHLO, with a rule for each op that expansion leaves."""

from hostler.compiler.lowering import (
    arithmetic,
    control,
    corrections,
    fourier,
    structure,
    windows,
)
from hostler.compiler.lowering.scope import LOWERINGS, lower
