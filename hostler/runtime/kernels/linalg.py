"""LAPACK and cuSOLVER."""
