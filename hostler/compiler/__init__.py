"""From a graph to StableHLO, through the pass pipeline, to a portable artifact and its files."""
