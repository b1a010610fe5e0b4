"""Functions from graph to graph: derivatives, batching, simplification and expansion."""
