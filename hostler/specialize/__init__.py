"""From an artifact, a target and sizes to the module that XLA gets. It needs no device."""
