"""With this folder on PYTHONPATH, `spawn` is the default start method, as it is on macOS and Windows."""

import multiprocessing.context

# `set_start_method` would forbid a program to call it again.
multiprocessing.context._default_context._default_context = multiprocessing.get_context("spawn")
