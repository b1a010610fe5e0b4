"""One function for each op of the IR, with StableHLO's meaning and no promotion."""

from hostler.dsl.ops import *  # noqa: F403
from hostler.dsl.ops import __all__ as __all__
