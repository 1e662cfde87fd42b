"""Adapters for PettingZoo's parallel and turn-based (AEC) envs."""

import contextlib
import copy
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from rollmq.schemas.errors import SpaceError
from rollmq.schemas.rows import MASK
from rollmq.schemas.spaces.critic_only import OWN_OBSERVATION, STATE, key_names, with_state
from rollmq.schemas.spaces.description import EnvSpaces, Space, Spaces
from rollmq.schemas.spaces.gymnasium_spaces import describe, describe_both
from rollmq.schemas.wire.orders import Task
from rollmq.schemas.wire.run_spec import RunSpec
from rollmq.workers.envs.adapter import TRUNCATED, EnvSpec, as_reward, end_code, find_attribute, reset_with, select_info
from rollmq.workers.envs.wrapping.observations import kept_space
from rollmq.workers.info_values import named_keys

MAX_KNOWN = 10_000


class PettingZooAdapter:
    """`reset` and `step` return a list of agent steps, and a count of rewards for agents that had left.

    An agent step is (agent, policy, obs, reward, end, info). It closes the agent's open row, if it has one.
    """

    def __init__(self, env: Any, spec: RunSpec) -> None:
        self._env, self._spec, self._keys = env, spec, (MASK, *named_keys(spec))
        self._turn_based = hasattr(env, "agent_iter")
        self._spaces: dict[str, Spaces] = {}
        self._known: dict[str, tuple[Any, int]] = {}  # name: the env's own id, and the policy
        self._gets_state: dict[int, bool] = {}  # for each policy that does: whether its own observation is a Dict
        if not (listed := getattr(env, "possible_agents", None)):
            env.reset(seed=0)  # nothing else tells which agents, and so which spaces, it has
        for agent in listed or env.agents:
            self._register(agent)
        for name, policy in spec.agent_policies.items():
            if not listed and policy not in self._spaces and not set(name) & set("*?["):
                with contextlib.suppress(LookupError):  # it may know an agent that has not appeared yet
                    self._register(name)
        if missing := [name for name in spec.policies.names if name not in self._spaces]:
            raise SpaceError(f"no agent maps to the policy {missing[0]!r}. The agents are: {', '.join(self._known)}")
        spaces = EnvSpaces({name: self._with_any_state(name) for name in sorted(self._spaces)}, multi_agent=True)
        self.env_spec = EnvSpec(
            "agents", spaces, bool(find_attribute(env, "replayable", True)), agents=tuple(self._known)
        )

    def _with_any_state(self, policy: str) -> Spaces:
        own = self._spaces[policy]
        if STATE not in self._spec.critic_only or STATE in key_names(own.observation):
            return own
        self._gets_state[self._spec.policies.names.index(policy)] = own.observation.kind == "dict"
        return Spaces(with_state(own.observation, self._state_space), own.action)

    @functools.cached_property
    def _state_space(self) -> Space:
        if (space := find_attribute(self._env, "state_space")) is None:
            self._env.reset(seed=0)  # nothing else tells the state's shape
            example = np.asarray(state := self._state())
            if example.dtype.kind not in "biuf":
                raise SpaceError(f"`state()` returned {state!r:.80}. Return an array, or give the env a `state_space`")
            space = gymnasium.spaces.Box(-np.inf, np.inf, example.shape, np.float32)
        return describe(space, "state_space", self._spec.max_items)

    def _state(self) -> Any:
        state = getattr(self._env, "state", None)
        if callable(state) and getattr(state, "__qualname__", "") not in ("AECEnv.state", "ParallelEnv.state"):
            with contextlib.suppress(NotImplementedError):  # as those two raise from behind a wrapper
                return copy.deepcopy(state())
        raise SpaceError(
            f"--critic-only {STATE} needs the env's method `state()`, which it does not implement. "
            "Add it, or name a key of a Dict observation"
        )

    def _register(self, agent: Any) -> int:
        if (name := str(agent)) not in self._known:
            policy = self._spec.policies.names[self._spec.policies.policy_of(name)]
            obs = kept_space(self._env.observation_space(agent), self._spec)
            spaces = describe_both(obs, self._env.action_space(agent), self._spec.max_items, f"{name}'s ")
            if self._spaces.setdefault(policy, spaces) != spaces:
                raise SpaceError(
                    f"agent {name!r} has other spaces than the agents with which it shares a policy. "
                    "Give each kind of agent its own with --agent-policy 'PATTERN=POLICY'"
                )
            self._known[name] = agent, self._spec.policies.names.index(policy)
        return self._known[name][1]

    def reset(self, sub_envs: Sequence[int], seeds: Sequence[int] | None, tasks: Sequence[Task | None]) -> Any:
        if len(self._known) > MAX_KNOWN:  # envs that invent names would fill it
            self._known.clear()
        self._last: dict[Any, Any] = {}  # the observation of each agent that has acted and is not finished
        self._owed: dict[Any, float] = {}  # rewards that wait for a row to close
        self._finished: set[Any] = set()
        self._agent_steps: list[tuple] = []
        self._present_state: Any = None  # read once for all the agents that observe after a step
        self._steps = 0
        result = reset_with(self._env, seeds[0] if seeds else None, tasks[0])
        return self._next_turn() if self._turn_based else self._parallel_step(result[0], {}, {}, {}, result[1])

    def step(self, action: dict[str, Any]) -> Any:
        self._steps, self._agent_steps = self._steps + 1, []
        if not self._turn_based:
            return self._parallel_step(*self._env.step({self._known[name][0]: a for name, a in action.items()}))
        (only,) = action.values()
        self._env.step(only)
        return self._next_turn()

    def _parallel_step(self, obs: Any, rewards: Any, terminated: Any, truncated: Any, infos: Any) -> Any:
        alive, self._present_state = dict.fromkeys(self._env.agents), None
        late = self._add_rewards(rewards, alive)
        for agent in self._last | alive:
            end = end_code(terminated.get(agent), truncated.get(agent))
            if not end and (agent not in alive or self._out_of_time()):
                end = TRUNCATED
            if end or agent in obs:
                self._emit(agent, obs.get(agent, self._last.get(agent)), end, infos.get(agent))
        return self._agent_steps, late

    def _next_turn(self) -> Any:
        env, self._present_state = self._env, None
        # `last` is not used for rewards: it is right only if the env remembers to clear its own sums.
        late = self._add_rewards(env.rewards, env.agents) if self._steps else 0
        while env.agents:
            agent = env.agent_selection
            end = end_code(env.terminations[agent], env.truncations[agent])
            if not end and self._out_of_time():
                break
            self._emit(agent, env.observe(agent), end, env.infos.get(agent))
            if not end:
                break
            env.step(None)
            self._present_state = None
        for agent in list(self._last):
            if agent not in env.agents:
                self._emit(agent, self._last[agent], TRUNCATED, None)
            elif self._out_of_time():
                end = end_code(env.terminations[agent], env.truncations[agent]) or TRUNCATED
                self._emit(agent, env.observe(agent), end, env.infos.get(agent))
        return self._agent_steps, late

    def _out_of_time(self) -> bool:
        return self._steps == self._spec.max_episode_steps

    def _add_rewards(self, rewards: Any, alive: Any) -> int:
        late = 0
        for agent, value in rewards.items():
            if agent in self._finished and agent not in alive:
                late += as_reward(value) != 0
            else:
                self._owed[agent] = self._owed.get(agent, 0.0) + as_reward(value)
        return late

    def _emit(self, agent: Any, obs: Any, end: int, info: Any) -> None:
        if agent in self._last or not end:
            # What an agent earns before it first acts stays owed, and so lands on its first row.
            reward = self._owed.pop(agent, 0.0) if agent in self._last else 0.0
            obs = self._last[agent] = copy.deepcopy(obs)
            if (policy := self._register(agent)) in self._gets_state:
                if self._present_state is None:
                    self._present_state = self._state()
                own = obs if self._gets_state[policy] and isinstance(obs, Mapping) else {OWN_OBSERVATION: obs}
                obs = {**own, STATE: self._present_state}
            self._agent_steps.append((str(agent), policy, obs, reward, end, select_info(info, self._keys)))
        if end:
            self._last.pop(agent, None)
            self._owed.pop(agent, None)
            self._finished.add(agent)
        else:
            self._finished.discard(agent)
