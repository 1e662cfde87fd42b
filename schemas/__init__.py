"""The data that the other packages exchange: settings, spaces, rows, messages and errors. It does no I/O."""
