"""The array library: NumPy's functions, `linalg`, `random`, `nn`, `optim` and `ops`."""
