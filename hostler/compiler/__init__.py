"""From a graph to StableHLO, and through MLIR's pass manager."""
