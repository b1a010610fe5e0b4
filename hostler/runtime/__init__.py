"""Devices, buffers, `Array`, the dispatcher, the caches of executables, and `Model`."""
