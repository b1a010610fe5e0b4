"""hostler, JAX and PyTorch side by side. docs/performance.md gives the method."""
