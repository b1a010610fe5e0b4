"""From Python to a graph: the tracer, eager calls, `jit`, `export`, `grad`, `vmap` and loops."""
