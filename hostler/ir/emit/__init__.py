"""The helpers that rules, decompositions and the array library add nodes with."""
