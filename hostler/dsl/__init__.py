"""What users write with: arrays, tracing, the array API, control flow and transforms."""
