"""A local run's broker. Its arguments come on stdin, where a password shows in no process list."""

import json
import sys

from rollmq.brokers.data.proxy import serve

if __name__ == "__main__":
    serve(**json.load(sys.stdin))
