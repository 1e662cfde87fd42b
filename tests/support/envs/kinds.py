"""One env of each kind that the rollout loop steps, with the settings that it needs."""

from functools import partial

from support.envs.batched import Counter, Entangled
from support.envs.multi_agent import Play, Turns

ENV_KINDS = {
    "plain": (partial(Counter, 0), {}),
    "batched": (partial(Entangled, lazy=True), {"envs_per_instance": 2}),
    "parallel": (partial(Play, (("a", 0, 6), ("b", 0, 2), ("b", 3, 6))), {}),
    "turns": (partial(Turns, (5, 12)), {}),
}
