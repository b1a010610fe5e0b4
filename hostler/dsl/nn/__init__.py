"""The neural network functions. `hostler.nn` lists what is public."""
