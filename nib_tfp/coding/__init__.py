"""The code that stores a model in a given number of bytes, its file, and training under that size."""
