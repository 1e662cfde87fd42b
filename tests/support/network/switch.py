"""A switch that delays and loses Ethernet frames, for kernels without netem. TCP's own recovery is then at work."""

import collections
import random
import select
import signal
import socket
import sys
import time

SOL_PACKET, PACKET_VNET_HDR, PACKET_IGNORE_OUTGOING, ALL_PROTOCOLS, VNET_BYTES = 263, 15, 23, 3, 10


def port(name):
    end = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(ALL_PROTOCOLS))
    end.setsockopt(SOL_PACKET, PACKET_VNET_HDR, 1)  # veth leaves checksums and segments to whoever is next
    end.setsockopt(SOL_PACKET, PACKET_IGNORE_OUTGOING, 1)
    end.bind((name, ALL_PROTOCOLS))
    return end


def main(delay, loss, *names):
    ports, queue, rng = list(map(port, names)), collections.deque(), random.Random(0)
    places, unplugged, counts = {}, set(), collections.Counter()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(print(counts["passed"], counts["lost"], counts["cut"])))
    print("ready", flush=True)
    while True:
        wait = max(queue[0][0] - time.monotonic(), 0) if queue else None
        for end in select.select([sys.stdin, *ports], [], [], wait)[0]:
            if end is sys.stdin:  # a line lists the ports that are cut off from now on
                unplugged = {ports[names.index(name)] for name in input().split()}
                continue
            frame = end.recv(1 << 17)
            places[frame[VNET_BYTES + 6 : VNET_BYTES + 12]] = end
            known = places.get(frame[VNET_BYTES : VNET_BYTES + 6])
            for target in [known] if known else set(ports) - {end}:
                fate = "cut" if unplugged & {end, target} else "lost" if rng.random() < float(loss) else "passed"
                counts[fate] += 1
                if fate == "passed":
                    queue.append((time.monotonic() + float(delay), target, frame))
        while queue and queue[0][0] <= time.monotonic():
            _, target, frame = queue.popleft()
            target.send(frame)


if __name__ == "__main__":
    main(*sys.argv[1:])
