"""Which worker gets which instances."""

import heapq
from collections.abc import Callable, Mapping, Sequence


def place(free: Sequence[int], loads: Mapping[str, int], limits: Mapping[str, float]) -> dict[int, str]:
    """Each goes to the worker that has the fewest. Neighbouring slots stay together, so batches join cheaply."""
    heap = sorted((load, name) for name, load in loads.items() if load < limits[name])
    takers: list[str] = []
    while heap and len(takers) < len(free):
        load, name = heapq.heappop(heap)
        takers.append(name)
        if load + 1 < limits[name]:
            heapq.heappush(heap, (load + 1, name))
    return dict(zip(sorted(free), sorted(takers), strict=False))


def rebalance(
    loads: Mapping[str, int], limits: Mapping[str, float], movable: Callable[[str], list[int]]
) -> dict[int, str]:
    """Moves that even out the loads. `movable` lists a worker's instances that may go, the best one last."""
    takers = sorted((load, name) for name, load in loads.items() if load < limits[name])
    givers = sorted((-load, name) for name, load in loads.items())
    offers: dict[str, list[int]] = {}
    moves = {}
    while takers and givers and -givers[0][0] - takers[0][0] >= 2:
        negative, giver = heapq.heappop(givers)
        if giver not in offers:
            offers[giver] = movable(giver)
        if offers[giver]:
            load, taker = heapq.heappop(takers)
            moves[offers[giver].pop()] = taker
            heapq.heappush(givers, (negative + 1, giver))
            if load + 1 < limits[taker]:
                heapq.heappush(takers, (load + 1, taker))
    return moves
