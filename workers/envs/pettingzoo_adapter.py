"""Adapters for PettingZoo's parallel and turn-based (AEC) envs."""

import contextlib
import copy
from collections.abc import Sequence
from typing import Any

from rollmq.schemas.errors import SpaceError
from rollmq.schemas.rows import MASK
from rollmq.schemas.spaces.description import EnvSpaces, Spaces
from rollmq.schemas.spaces.gymnasium_spaces import describe_both
from rollmq.schemas.wire.orders import Task
from rollmq.schemas.wire.run_spec import RunSpec
from rollmq.workers.envs.adapter import TRUNCATED, EnvSpec, as_reward, end_code, find_attribute, reset_with, select_info

MAX_KNOWN = 10_000


class PettingZooAdapter:
    """`reset` and `step` return a list of agent steps, and a count of rewards for agents that had left.

    An agent step is (agent, policy, obs, reward, end, info). It closes the agent's open row, if it has one.
    """

    def __init__(self, env: Any, spec: RunSpec) -> None:
        self._env, self._spec, self._keys = env, spec, (MASK, *spec.info_keys)
        self._turn_based = hasattr(env, "agent_iter")
        self._spaces: dict[str, Spaces] = {}
        self._known: dict[str, tuple[Any, int]] = {}  # name: the env's own id, and the policy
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
        spaces = EnvSpaces(dict(sorted(self._spaces.items())), multi_agent=True)
        self.env_spec = EnvSpec(
            "agents", spaces, bool(find_attribute(env, "replayable", True)), agents=tuple(self._known)
        )

    def _register(self, agent: Any) -> int:
        if (name := str(agent)) not in self._known:
            policy = self._spec.policies.names[self._spec.policies.policy_of(name)]
            spaces = describe_both(self._env.observation_space(agent), self._env.action_space(agent), f"{name}'s ")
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
        alive = dict.fromkeys(self._env.agents)
        late = self._add_rewards(rewards, alive)
        for agent in self._last | alive:
            end = end_code(terminated.get(agent), truncated.get(agent))
            if not end and (agent not in alive or self._out_of_time()):
                end = TRUNCATED
            if end or agent in obs:
                self._emit(agent, obs.get(agent, self._last.get(agent)), end, infos.get(agent))
        return self._agent_steps, late

    def _next_turn(self) -> Any:
        env = self._env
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
            self._agent_steps.append(
                (str(agent), self._register(agent), obs, reward, end, select_info(info, self._keys))
            )
        if end:
            self._last.pop(agent, None)
            self._owed.pop(agent, None)
            self._finished.add(agent)
        else:
            self._finished.discard(agent)
