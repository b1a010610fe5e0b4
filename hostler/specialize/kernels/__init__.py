"""Swaps a device's own kernels into a portable program, as it is loaded."""
