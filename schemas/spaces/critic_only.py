"""The keys of a Dict observation that only the critic sees. Rows have them all, and a policy's graph has the others."""

import functools
from collections.abc import Collection, Iterable

from rollmq.schemas.errors import SpaceError, UsageError, suggest
from rollmq.schemas.spaces.description import Space, Spaces
from rollmq.schemas.spaces.layout import layout

STATE = "state"  # the key of a PettingZoo env's state()
OWN_OBSERVATION = "own_observation"  # beside it, the key of an agent's observation that is not a Dict itself


def key_names(obs: Space) -> list[str]:
    return [str(key) for key in obs.keys] if obs.kind == "dict" else []


def with_state(obs: Space, state: Space) -> Space:
    keys, children = (obs.keys, obs.children) if obs.kind == "dict" else ((OWN_OBSERVATION,), (obs,))
    return Space("dict", keys=(*keys, STATE), children=(*children, state))


def hidden_keys(obs: Space, keys: Collection[str]) -> tuple[str, ...]:
    """Those of a run's keys that this policy's observation has."""
    return tuple(name for name in key_names(obs) if name in keys)


def check_keys(observations: Iterable[Space], keys: Collection[str]) -> None:
    """`observations` has one for each policy."""
    names = [key_names(obs) for obs in observations]
    known = list(dict.fromkeys(name for own in names for name in own))
    for key in keys:
        if not known:
            raise UsageError(
                f"--critic-only {key} names a key of a Dict observation, and this env's observation is no Dict. "
                f"Make it one, or use `{STATE}` with a PettingZoo env."
            )
        if key not in known:
            raise UsageError(f"--critic-only {key}: the observation has no such key. {suggest(key, known)}")
    if any(own and set(own) <= set(keys) for own in names):
        raise UsageError("--critic-only names every key of the observation, so the actor would see nothing. Keep one.")


def split(obs: Space, keys: Collection[str]) -> tuple[Space, Space | None]:
    """A Dict of what the actor sees, and a Dict of the rest if there is any."""
    if not hidden_keys(obs, keys):
        return obs, None

    def part(hidden: bool) -> Space:
        places = [place for place, key in enumerate(obs.keys) if (str(key) in keys) == hidden]
        return Space("dict", keys=tuple(obs.keys[i] for i in places), children=tuple(obs.children[i] for i in places))

    return part(hidden=False), part(hidden=True)


def critic_space(obs: Space, keys: Collection[str]) -> Space:
    """The whole observation, in the order of a critic's features: the actor's come first."""
    seen, hidden = split(obs, keys)
    return Space("dict", keys=seen.keys + hidden.keys, children=seen.children + hidden.children) if hidden else obs


def actor_spaces(spaces: Spaces, keys: Collection[str]) -> Spaces:
    """Those of the policy's graph. An observation that became a Dict only to take in a state is itself again."""
    seen, hidden = split(spaces.observation, keys)
    wrapped = hidden and seen.keys == (OWN_OBSERVATION,) and seen.children[0].kind != "dict"
    return Spaces(seen.children[0] if wrapped else seen, spaces.action)


@functools.lru_cache(64)
def leaf_indices(whole: Space, part: Space) -> tuple[int, ...]:
    """Where each leaf of an actor's or a critic's observation is among those of the whole."""
    places = {(leaf.path, leaf.shape, leaf.dtype): index for index, leaf in enumerate(layout(whole, "obs").leaves)}
    prefix = (OWN_OBSERVATION,) if whole.kind == "dict" and part.kind != "dict" else ()
    try:
        return tuple(places[prefix + leaf.path, leaf.shape, leaf.dtype] for leaf in layout(part, "obs").leaves)
    except KeyError:
        raise SpaceError("the policy was made for another observation space than the env's") from None
