"""The entry point of a worker process, which a supervisor starts."""

import gc
import logging
import os
import sys

import msgspec

from rollmq.brokers import system
from rollmq.schemas.errors import Error
from rollmq.workers.service import Service
from rollmq.workers.supervision.fork_start import fork_and_wait
from rollmq.workers.supervision.launch_spec import FATAL, Launch, crash_report


def main() -> int:
    launch = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=Launch | list[int])
    if isinstance(launch, list):  # a socket for each worker that it is to fork
        launch = msgspec.msgpack.decode(fork_and_wait(launch), type=Launch)
    logging.getLogger("rollmq").addHandler(logging.StreamHandler())
    logging.getLogger("rollmq").setLevel(logging.WARNING if launch.parent else logging.INFO)
    logging.getLogger("rollmq").propagate = False
    watchdog_fd, crash_report_fd = map(system.inherited_file, (launch.watchdog_fd, launch.crash_report_fd))
    launch = msgspec.structs.replace(launch, watchdog_fd=watchdog_fd, crash_report_fd=crash_report_fd)
    system.serve_parent(crash_report_fd)
    try:
        service = Service(launch)
        if launch.low_priority:
            system.lower_priority()
        gc.freeze()  # what has been imported stays, so collections need not walk it
        return service.serve()
    except Error as error:
        os.write(launch.crash_report_fd, crash_report(error))
        return FATAL


if __name__ == "__main__":
    sys.exit(main())
