"""SBX, which is Stable-Baselines3 on JAX. A setup is one of that library's, and the cores to use: inline-cores1.

With -tuned added, XLA uses fast maths, and JAX computes in the calling thread.
"""

import os
import sys

import work

options = work.arguments()
# XLA sizes its thread pools by the cores that it may use, and small networks can be quicker on one.
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: work.number(options, "cores")])
# `solve` is timed from the launch, so the venv keeps what JAX has compiled, as it keeps Python's bytecode.
os.environ["JAX_COMPILATION_CACHE_DIR"] = os.path.join(sys.prefix, "jax_cache")
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
if options.setup.endswith("tuned"):
    os.environ |= {"XLA_FLAGS": "--xla_cpu_enable_fast_math=true", "JAX_CPU_ENABLE_ASYNC_DISPATCH": "0"}

import sbx  # noqa: E402
import with_sb3  # noqa: E402

with_sb3.run(sbx, options)
