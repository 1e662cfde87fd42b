"""The functions and classes of the Python API, which wire the other packages together."""
