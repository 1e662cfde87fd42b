"""A Twisted service that keeps shops in stock, and learns how much to order while it runs.

Each connection is a shop's month. The shop sends a line a day, with its demand and its forecast for tomorrow, and is
told what it gets. Such an env cannot be pickled, stepped or replayed: it holds a socket and a database, and waits for
callbacks.
"""

import argparse
import contextlib
import itertools
import json
import random
import socket
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

from twisted.internet import defer, endpoints, protocol, task, threads
from twisted.protocols.basic import LineReceiver

import rollmq

SPACES = {"observation": {"type": "box", "shape": [2]}, "action": {"type": "discrete", "n": 10}}
DAYS, SHOPS, STORAGE_COST = 30, 8, 0.5
# The key would refuse a step that was made twice.
LEDGER = "create table days (month, day, stock, forecast, ordered, profit, primary key (month, day))"


class Stockroom(LineReceiver):
    """The env. Calls that may wait for the run go to a thread, so that the reactor never does."""

    def __init__(self, client, ledger, month):
        self.client, self.ledger, self.month = client, ledger, month
        self.day = self.stock = 0
        self.work = threads.deferToThread(client.start_episode, f"month-{month}")

    def then(self, step, *arguments):
        """Steps keep their order, even if a shop sends ahead."""
        self.work.addCallback(
            lambda episode: defer.maybeDeferred(step, episode, *arguments).addCallback(lambda _: episode)
        )
        self.work.addErrback(lambda failure: self.transport.loseConnection() or failure)

    def lineReceived(self, line):
        self.then(self.sell, *json.loads(line))

    def connectionLost(self, reason):
        self.then(lambda episode: threads.deferToThread(self.client.end_episode, episode, truncated=True))

    def sell(self, episode, demand, forecast):
        sold = min(demand, self.stock)
        self.stock -= sold
        if self.day:
            self.client.add_reward(episode, profit := sold - STORAGE_COST * self.stock)
            self.ledger.execute(
                "update days set profit = ? where month = ? and day = ?", (profit, self.month, self.day)
            )
        if self.day == DAYS:
            return self.transport.loseConnection()
        asked = threads.deferToThread(self.client.get_action, episode, [self.stock, forecast])
        return asked.addCallback(lambda action: self.order(int(action), forecast))

    def order(self, amount, forecast):
        self.day += 1
        self.ledger.execute(
            "insert into days values (?, ?, ?, ?, ?, null)", (self.month, self.day, self.stock, forecast, amount)
        )
        self.stock += amount
        self.sendLine(b"%d" % amount)


class Shop(LineReceiver):
    """Stands in for the service's customers."""

    def __init__(self):
        self.closed, self.forecast = defer.Deferred(), 0.0

    def connectionMade(self):
        self.lineReceived(b"")

    def lineReceived(self, line):
        demand, self.forecast = max(round(random.gauss(self.forecast, 1)), 0), random.uniform(0, 8)
        self.sendLine(json.dumps([demand, self.forecast]).encode())

    def connectionLost(self, reason):
        self.closed.callback(None)


async def serve(reactor, client, ledger, months):
    numbers, rooms, left = itertools.count(), [], iter(range(months))

    def stockroom():
        rooms.append(Stockroom(client, ledger, next(numbers)))
        return rooms[-1]

    async def shops():
        for _ in left:
            endpoint = endpoints.TCP4ClientEndpoint(reactor, "127.0.0.1", port.getHost().port)
            await (await endpoints.connectProtocol(endpoint, Shop())).closed

    port = reactor.listenTCP(0, protocol.Factory.forProtocol(stockroom), interface="127.0.0.1")
    await defer.gatherResults([defer.ensureDeferred(shops()) for _ in range(SHOPS)])
    await defer.gatherResults([room.work for room in rooms])
    for name, first in (("first", 0), ("last", months - 24)):
        (profit,) = ledger.execute("select avg(profit) from days where month - ? between 0 and 23", [first]).fetchone()
        print(f"profit a day in the {name} 24 months: {profit:.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="a new folder in which to keep the ledger and the run")
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args()
    months = 100 if options.quick else 2000
    with contextlib.ExitStack() as stack:
        folder = options.out or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.mkdir(exist_ok=not options.out)
        (folder / "spaces.json").write_text(json.dumps(SPACES))
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        train = [sys.executable, "-m", "rollmq", "train", "--external", "--spaces-from", "spaces.json", "--record"]
        train += [
            "--listen",
            address,
            "--batch-steps",
            "512",
            "--steps",
            "100000",
            "--set",
            "gamma=0.5",
            "--out",
            "run",
        ]
        stack.callback(stack.enter_context(subprocess.Popen(train, cwd=folder)).terminate)
        client, ledger = stack.enter_context(rollmq.Client(address)), sqlite3.connect(folder / "ledger.db")
        stack.callback(ledger.commit)
        ledger.execute(LEDGER)
        task.react(serve, (client, ledger, months))


if __name__ == "__main__":
    main()
