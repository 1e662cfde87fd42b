"""The native engine: the updates of built-in algorithms, made with the compiled kernels."""
