"""The random number functions. `hostler.random` lists what is public."""
