"""NumPy and the array API standard, written on the IR. `dsl.namespace` lists what is public."""
