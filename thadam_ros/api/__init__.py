"""The Python functions. The package exports these names, and the commands call them."""
