"""All that differs between operating systems. `posix.py` says what each name is for, and `windows.py` has the same."""

import sys

if sys.platform == "win32":
    from rollmq.brokers.system.windows import *  # noqa: F403
else:
    from rollmq.brokers.system.posix import *  # noqa: F403
