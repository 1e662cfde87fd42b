"""The compiled kernels: arithmetic on arrays, with no protocol and no I/O. `_kernels` is missing without a compiler."""
