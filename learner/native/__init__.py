"""The native engine: the built-in algorithms on the compiled kernels, without torch."""
