"""The files: bundles, signatures, safetensors, StableHLO versions, and reading them safely."""
