"""Devices, buffers and executables: everything between a portable artifact and its results."""
