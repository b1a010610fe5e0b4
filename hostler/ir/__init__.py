"""The typed IR: types, sizes, ops, graphs, and the means to build, check and print them."""
