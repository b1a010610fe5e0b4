"""The linear algebra functions. `hostler.linalg` lists what is public."""
