"""The client for simulators that own their loop."""

import base64
import contextlib
import itertools
import math
import os
import secrets
import socket
import threading
import time
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from rollmq._client.connection import GatewayConnection
from rollmq._client.request_queue import Posted, RequestQueue
from rollmq.brokers.security import listeners
from rollmq.schemas.errors import Error, SpaceError, Timeout, UsageError, sentence
from rollmq.schemas.rows import PolicyLayouts
from rollmq.schemas.settings import DEFAULT_ADDRESS
from rollmq.schemas.spaces.gymnasium_spaces import to_gym
from rollmq.schemas.spaces.json_values import plain_leaf, read_value, write_value
from rollmq.schemas.spaces.layout import Arrays
from rollmq.schemas.spaces.spaces_file import read_spaces
from rollmq.schemas.wire import client_protocol
from rollmq.schemas.wire.client_protocol import Act, End, Event, Result, Reward, Start
from rollmq.schemas.wire.orders import Task
from rollmq.schemas.wire.run_spec import PolicyMapping
from rollmq.workers.inference.onnx_network import OnnxNetwork
from rollmq.workers.inference.request_runner import RequestRunner

SEND_EVENTS, SEND_SECONDS = 128, 0.1  # what needs no answer is sent when there is this much, or it is this old
CLOSE_SECONDS = 2.0

_client_numbers = itertools.count(1)


@dataclass(eq=False, slots=True)
class _Episode:
    training: bool
    used_at: float
    began: tuple[int, int] | None = None
    task: Task | None = None
    lost: str = ""  # why the gateway no longer knows it
    states: dict[str, np.ndarray] = field(default_factory=dict)
    unanswered: dict[str | None, Posted] = field(default_factory=dict)  # asks that timed out, by agent


class _Policies(NamedTuple):
    """Those of one version from one gateway."""

    session: str
    version: int
    runners: list[list[RequestRunner]]  # by policy, and then by task


class Client:
    """Gets actions from a run's gateway, and gives it the steps. It is thread-safe; use it in a `with` block.

    With `inference="client"` the policy is fetched as it changes, and runs here. `timeout` bounds each call, which
    meanwhile connects again as often as need be. `token` defaults to the environment variable ROLLMQ_TOKEN.
    `name` is what `rollmq status` calls this client, by default its host, process id and number in the process.
    """

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        inference: str = "server",
        timeout: float = 60.0,
        token: str | None = None,
        name: str | None = None,
    ) -> None:
        if inference not in ("server", "client"):
            raise UsageError(f'`inference` is "server" or "client", not {inference!r}.')
        _check_timeout(timeout)
        name = f"{socket.gethostname():.70}/{os.getpid()}/{next(_client_numbers)}" if name is None else name
        if not (isinstance(name, str) and len(name) <= client_protocol.MAX_NAME and name.isprintable()):
            raise UsageError(f"`name` is at most {client_protocol.MAX_NAME} printable characters, not {name!r:.60}.")
        self._episodes: OrderedDict[str, _Episode] = OrderedDict()  # the one longest unused first
        self._lock, self._ids, self._rng = threading.RLock(), itertools.count(), np.random.default_rng()
        self._local, self._closed, self._paused_seconds = inference == "client", False, 0.0
        self._chose_at = math.inf
        token = listeners.token() if token is None else token
        hello = client_protocol.Hello(client_protocol.PROTOCOL, secrets.token_hex(16), name=name)
        self._requests = RequestQueue(GatewayConnection(address, token), hello, timeout)
        self._requests.on_result = self._note
        welcome = self._requests.welcome
        self._spaces = read_spaces(welcome["spaces"])
        self._mapping, self._episode_timeout = PolicyMapping(welcome["agent_policies"]), welcome["episode_timeout"]
        self._layouts = [
            PolicyLayouts(self._spaces.policies[name], self._spaces.multi_agent) for name in self._mapping.names
        ]
        self._policies = _Policies("", -1, [[RequestRunner(layouts, None, self._rng)] for layouts in self._layouts])

    @property
    def observation_space(self) -> Any:
        """Where agents are mapped to policies, a dict with one for each policy."""
        return self._mapping.per_policy([to_gym(layouts.spaces.observation) for layouts in self._layouts])

    @property
    def action_space(self) -> Any:
        return self._mapping.per_policy([to_gym(layouts.spaces.action) for layouts in self._layouts])

    @property
    def version(self) -> int:
        """Of the run's policy, when the gateway last answered."""
        return self._requests.version

    def start_episode(self, episode: str | None = None, *, training: bool = True) -> str:
        """Returns its id. Without `training` it gets the most likely actions, and makes no rows."""
        self._check_open()
        episode = f"episode-{next(self._ids)}" if episode is None else episode
        if not (isinstance(episode, str) and 0 < len(episode) <= client_protocol.MAX_ID and episode.isprintable()):
            raise UsageError(
                f"An episode's id is text of 1 to {client_protocol.MAX_ID} characters, not {episode!r:.60}."
            )
        with self._lock:
            self._forget_abandoned()
            if (old := self._episodes.get(episode)) and old.began and not old.lost:
                raise UsageError(f"Episode {episode!r} is already running. End it first, or choose another id.")
            if not old or old.lost:
                self._episodes[episode] = _Episode(bool(training), self._now)
            state = self._episodes[episode]
        try:
            self._ask(state, {"": Start(episode, state.training)})
        except UsageError:
            self._episodes.pop(episode, None)
            raise
        return episode

    def task(self, episode: str) -> Task | None:
        """The one that the episode was given at its start, if the run has tasks."""
        return self._find(episode).task

    def is_stale(self, episode: str) -> bool:
        """Whether the tasks have changed since it began. It still gets actions, but its rows are dropped."""
        return (self._find(episode).began or (-1,))[0] != self._requests.flush_epoch

    def get_action(self, episode: str, obs: Any, *, agent: str = "", mask: Any = None) -> Any:
        if self._local:
            return self.get_actions(episode, {agent: obs}, masks={agent: mask})[agent]
        state = self._find(episode)
        policy, leaves, mask = self._read_obs(agent, obs, mask)
        (result,) = self._ask(state, {agent: self._act(episode, agent, policy, leaves, mask)})
        return self._action(policy, result.action)

    def get_actions(
        self, episode: str, observations: Mapping[str, Any], *, masks: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """For all agents that act in this tick. An agent joins the episode with its first observation."""
        if not isinstance(observations, Mapping):
            raise UsageError("get_actions takes a dict from agents' names to their observations.")
        for agent in (masks or {}).keys() - observations.keys():
            raise UsageError(f"There is a mask for {agent!r:.60} and no observation. Give both the same name.")
        state = self._find(episode)
        seen = {agent: self._read_obs(agent, obs, (masks or {}).get(agent)) for agent, obs in observations.items()}
        if self._local:
            self._send_if_due()
            is_slow = time.monotonic() - self._chose_at >= SEND_SECONDS
            chosen = self._choose(episode, state, seen)
            if is_slow:  # the learner waits only for steps of which it has heard
                with contextlib.suppress(Timeout):
                    self._requests.wait(seconds=SEND_SECONDS)
            self._chose_at = time.monotonic()
            return chosen
        results = self._ask(state, {agent: self._act(episode, agent, *parts) for agent, parts in seen.items()})
        return {agent: self._action(seen[agent][0], one.action) for agent, one in zip(seen, results, strict=True)}

    def log_action(
        self, episode: str, obs: Any, action: Any, *, agent: str = "", mask: Any = None, logp: float | None = None
    ) -> None:
        """Records an action chosen elsewhere. Without `logp`, its log-probability under the run's policy is used."""
        self._find(episode)
        policy, leaves, mask = self._read_obs(agent, obs, mask)
        event, layout = self._act(episode, agent, policy, leaves, mask), self._layouts[policy].action
        event.logp = None if logp is None else _number(logp, "logp")
        with _as_usage_error(agent):
            self._policies.runners[policy][0].check_logged(chosen := read_value(layout, action), mask, event.logp)
        event.action = write_value(layout, chosen, packed=True)
        self._send_if_due()
        self._requests.post([event], awaited=False)

    def add_reward(self, episode: str, reward: float | Mapping[str, float], *, agent: str = "") -> None:
        """Adds to the reward of the agent's last action. A dict has rewards for several agents."""
        self._find(episode)
        if type(reward) is float and abs(reward) <= 3e38:
            self._policy_of(agent)
            self._requests.post([Reward(episode, reward, agent)], False)
            return
        rewards = reward if isinstance(reward, Mapping) else {agent: reward}
        for name in rewards:
            self._policy_of(name)
        self._requests.post([Reward(episode, _number(v, "A reward"), name) for name, v in rewards.items()], False)

    def end_agent(self, episode: str, agent: str, obs: Any = None, *, truncated: bool = False) -> None:
        """Its name may be used again, for a new trajectory. `obs` is its last, which matters if it is `truncated`."""
        state, event = self._find(episode), self._end(episode, agent, obs, truncated)
        state.states.pop(agent, None)
        self._requests.post([event], awaited=False)

    def end_episode(self, episode: str, obs: Any = None, *, truncated: bool = False) -> None:
        """Ends all agents that are left. With agents, `obs` is a dict of their last observations."""
        state = self._find(episode)
        if obs is not None and self._spaces.multi_agent and not isinstance(obs, Mapping):
            raise UsageError("This run has agents, so the last observations are a dict from their names.")
        last = {} if obs is None else obs if self._spaces.multi_agent else {"": obs}
        ends = [self._end(episode, agent, one, truncated) for agent, one in last.items()]
        if None not in state.unanswered:
            self._requests.post(ends, awaited=False)
        self._ask(state, {None: End(episode, truncated=bool(truncated))})

    def flush(self) -> None:
        """Sends what is queued, and takes up the newest policy."""
        self._check_open()
        self._wait()
        self._update_policy()

    def close(self, *, timeout: float = CLOSE_SECONDS) -> None:
        """Waits up to `timeout` s for the learner to have its finished steps. Episodes that still run expire."""
        _check_timeout(timeout)
        if not self._closed:
            self._closed = True
            with contextlib.closing(self._requests):
                self._requests.drain(timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if self._closed:
            raise Error("This Client is closed. Make a new one.")

    # Episodes.

    @property
    def _now(self) -> float:
        return time.monotonic() - self._paused_seconds

    def _find(self, episode: str) -> _Episode:
        self._check_open()
        with self._lock:
            state = self._episodes.get(episode) if isinstance(episode, str) else None
            if not state or state.lost:
                why = state.lost if state else f"unknown episode {episode!r:.80}: it was never started, or is over"
                raise UsageError(f"{why[0].upper()}{why[1:]}. Call start_episode.")
            state.used_at = self._now
            self._episodes.move_to_end(episode)
            return state

    def _forget_abandoned(self) -> None:
        """Well after the gateway has."""
        while self._episodes and self._now - next(iter(self._episodes.values())).used_at > 2 * self._episode_timeout:
            self._episodes.popitem(last=False)

    def _note(self, event: Event, result: Result) -> None:
        """For a start, an end or a refusal."""
        with self._lock:
            if not (state := self._episodes.get(event.episode)):
                return
            if result.error.startswith("unknown episode"):
                state.lost = result.error
            elif isinstance(event, Start) and result.began:
                state.began, state.task = (result.began[0], result.began[1]), result.task
            elif isinstance(event, End) and event.agent is None and not result.error:
                del self._episodes[event.episode]

    # Events.

    def _policy_of(self, agent: str) -> int:
        if agent == "" and not self._mapping.patterns:
            return 0
        with _as_usage_error(""):
            return self._mapping.policy_of(agent, self._spaces.multi_agent)

    def _read_obs(self, agent: str, obs: Any, mask: Any) -> tuple[int, Arrays, np.ndarray | None]:
        runner = self._policies.runners[policy := self._policy_of(agent)][0]
        try:
            leaves = read_value(runner.layouts.obs, obs)
            return policy, leaves, runner.mask(leaves, mask)
        except SpaceError as error:
            raise _usage_error(agent, error) from None

    def _act(self, episode: str, agent: str, policy: int, obs: Arrays, mask: np.ndarray | None) -> Act:
        packed = write_value(self._layouts[policy].obs, obs, packed=True)
        return Act(episode, packed, agent, None if mask is None else mask.tolist())

    def _action(self, policy: int, value: Any) -> Any:
        layout = self._layouts[policy].env_action
        if leaf := plain_leaf(layout):  # the gateway has clipped it
            return leaf.dtype.type(value) if layout.space.kind == "discrete" else np.array(value, leaf.dtype)
        return layout.each_for_env([array[None] for array in read_value(layout, value)])[0]

    def _end(self, episode: str, agent: str, obs: Any, truncated: bool) -> End:
        layout = self._layouts[self._policy_of(agent)].obs
        with _as_usage_error(agent):
            packed = None if obs is None else write_value(layout, read_value(layout, obs), packed=True)
        return End(episode, agent, packed, bool(truncated))

    def _ask(self, state: _Episode, asked: Mapping[Any, Event]) -> list[Result]:
        """A call that repeats one which timed out waits for that one's answer, so that it makes no second row."""
        earlier, state.unanswered = state.unanswered, {}
        posted: list[Posted] = []
        try:
            posted = self._post_again(asked, earlier) if earlier else self._requests.post(asked.values())
            if posted:
                self._wait(posted)
        except BaseException:
            state.unanswered |= earlier | dict(zip(asked, posted, strict=False))
            raise
        results = []
        for one in posted:
            results.append(result := one.result or Result())
            if result.error:
                raise UsageError(sentence(result.error[0].upper() + result.error[1:]))
        return results

    def _post_again(self, asked: Mapping[Any, Event], earlier: Mapping[Any, Posted]) -> list[Posted]:
        same = {key: old for key, old in earlier.items() if asked.get(key) == old.event}
        if others := [old for key, old in earlier.items() if key not in same]:
            self._wait(others)  # the gateway takes no second observation before it has answered the first
        return [same.get(key) or self._requests.post([event])[0] for key, event in asked.items()]

    def _wait(self, posted: Sequence[Posted] = ()) -> None:
        started = time.monotonic()
        try:
            self._requests.wait(posted)
        finally:
            if (waited := time.monotonic() - started) > 1:  # the gateway was away or paused, so its clock stood too
                self._paused_seconds += waited

    def _send_if_due(self) -> None:
        requests = self._requests
        if requests.queued >= SEND_EVENTS or time.monotonic() - requests.sent_at >= SEND_SECONDS:
            self._wait()
        self._update_policy()

    # Inference here.

    def _update_policy(self) -> None:
        if self._local and (self._policies.session, self._policies.version) != (
            self._requests.session,
            self._requests.version,
        ):
            reply = self._requests.policy()
            runners = [
                [
                    RequestRunner(layouts, OnnxNetwork(base64.b64decode(graph)), self._rng)
                    for graph in reply["policies"][name]
                ]
                or [RequestRunner(layouts, None, self._rng)]
                for name, layouts in zip(self._mapping.names, self._layouts, strict=True)
            ]
            self._policies = _Policies(self._requests.session, reply["version"], runners)
            self._requests.version = reply["version"]

    def _choose(self, episode: str, state: _Episode, seen: Mapping[str, Any]) -> dict[str, Any]:
        (_, version, runners), actions, logged = self._policies, {}, []
        for policy in {policy for policy, *_ in seen.values()}:
            agents = [agent for agent in seen if seen[agent][0] == policy]
            runner = runners[policy][(state.began or (0, 0))[1] % len(runners[policy])]
            obs, masks = zip(*(seen[agent][1:] for agent in agents), strict=True)
            before = [state.states.get(agent) for agent in agents]
            choice = runner.choose_each(obs, masks, before, not state.training)
            each = runner.layouts.env_action.each_for_env(choice.actions)
            for index, logp in enumerate(runner.logp(choice.params, choice.actions).tolist()):
                agent, sample = agents[index], [array[index] for array in choice.actions]
                event = self._act(episode, agent, *seen[agent])
                event.action, event.logp = write_value(runner.layouts.action, sample, packed=True), logp
                event.version, actions[agent] = version, each[index]
                if choice.next_state is not None:
                    event.state, state.states[agent] = runner.state(before[index]).tolist(), choice.next_state[index]
                logged.append(event)
        self._requests.post(logged, awaited=False)
        return {agent: actions[agent] for agent in seen}


@contextlib.contextmanager
def _as_usage_error(agent: str) -> Any:
    try:
        yield
    except SpaceError as error:
        raise _usage_error(agent, error) from None


def _usage_error(agent: str, error: SpaceError) -> UsageError:
    return UsageError(sentence(f"Agent {agent!r}: {error}" if agent else str(error)))


def _check_timeout(timeout: float) -> None:
    if not (isinstance(timeout, int | float) and 0 < timeout <= 1e9):
        raise UsageError(f"`timeout` is a number of seconds above 0, not {timeout!r}.")


def _number(value: Any, what: str) -> float:
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, str) and math.fabs(number := float(value)) <= 3e38:
            return number
    raise UsageError(f"{what} must be one finite number, not {value!r:.60}.")
