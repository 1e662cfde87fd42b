"""The compiled kernels, and the layouts of the arrays that they take. `_kernels` is missing without a compiler."""

import logging
import os

if os.environ.get("ROLLMQ_CPU", "") not in ("", "portable", "avx2"):
    logging.getLogger("rollmq").warning(
        "Ignoring ROLLMQ_CPU=%.40s: it may be portable or avx2", os.environ["ROLLMQ_CPU"]
    )


def kernels_version() -> int:
    """0 if they were not built. The other modules here can be imported only if they were."""
    try:
        from rollmq.native._kernels import VERSION
    except ImportError:
        return 0
    return VERSION
