"""The running episodes of external simulators, and the transitions that their events make. No I/O.

A transition opens with an action, gathers rewards, and closes with the same agent's next observation or its end.
Each event that a client keeps belongs to one transition or one `Settled`, with which it reaches the learner.
"""

import itertools
import secrets
from array import array
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from rollmq.schemas.errors import Error, UsageError
from rollmq.schemas.policy_file import Network
from rollmq.schemas.rows import policy_layouts
from rollmq.schemas.spaces.description import EnvSpaces
from rollmq.schemas.spaces.json_values import read_value, write_values
from rollmq.schemas.spaces.layout import Arrays
from rollmq.schemas.wire.client_protocol import Act, End, Event, Result, Reward, Start
from rollmq.schemas.wire.orders import Order
from rollmq.schemas.wire.run_spec import RunSpec
from rollmq.workers.envs.adapter import TERMINATED, TRUNCATED
from rollmq.workers.gateway.client_state import ClientState, Settled
from rollmq.workers.gateway.keep_text import Acted, Began, read_keep, write_keep
from rollmq.workers.gateway.row_queue import RowQueue
from rollmq.workers.gateway.transition import EarlierSteps, Transition
from rollmq.workers.inference.request_runner import RequestRunner

MAX_OPEN = 100_000  # episodes, and apart from them agents
MAX_OPEN_BYTES = 256 << 20  # of the agents' last observations
LINGER_SECONDS = 0.5  # how long the last step of an agent that has left waits for late rewards
OWN_SLOTS = 4096  # until there are so many, no client gets a slot that another has had

Key = tuple[ClientState, str]  # the client, and its name for the episode


@dataclass(eq=False, slots=True)
class AgentState:
    policy: int
    t: int = 0
    transition: Transition | None = None
    state: np.ndarray | None = None


@dataclass(eq=False, slots=True)
class Episode:
    client: ClientState
    slot: int  # slots are used again, so that the learner's sums by slot stay few
    number: int
    flush_epoch: int
    task: int
    training: bool
    heard_at: float
    start: tuple[int, int] | None = None  # the number and the size of that event, if the client keeps it
    agents: dict[str, AgentState] = field(default_factory=dict)
    lingering: dict[str, Transition] = field(default_factory=dict)


@dataclass(slots=True)
class PendingAction:
    """An open transition that lacks its action. `answer` fills in both it and `result`."""

    episode: Episode
    agent_state: AgentState
    transition: Transition
    result: Result


@dataclass(frozen=True, slots=True)
class LoggedAction:
    """An action that the client chose itself. The policy runs only for what the client has left out."""

    action: Arrays
    logp: float | None
    version: int | None
    state: np.ndarray | None = None
    earlier: EarlierSteps | None = None
    t: int | None = None  # of a replayed step, from which a new trajectory counts on
    void: bool = False


class EpisodeTracker:
    def __init__(self, spec: RunSpec, spaces: EnvSpaces, order: Order, networks: Mapping[str, Network]) -> None:
        self.learner = secrets.token_hex(4)  # a mark; gateways of one learner share it if that learner drops repeats
        self.spec, self.spaces, self.layouts = spec, spaces, policy_layouts(spaces, spec)
        self.order, self.row_queue, self.now = order, RowQueue(self.layouts), 0.0
        self._episodes: OrderedDict[Key, Episode] = OrderedDict()  # least recently heard of first
        self._lingering: OrderedDict[tuple[Episode, str], float] = OrderedDict()
        self._free_slots: dict[str, array[int]] = {}  # by the client that last had them
        self._slot_count = 0
        self._numbers, self._rng = itertools.count(), np.random.default_rng()
        self._task_counters = itertools.count(), itertools.count()  # for tasks: in evaluation, and in training
        self._agent_count = 0
        self._max_agents = min(MAX_OPEN, MAX_OPEN_BYTES // max(one.obs.nbytes for one in self.layouts))
        self.switch_order(order, networks)

    def switch_order(self, order: Order, networks: Mapping[str, Network]) -> None:
        if order.flush_epoch != self.order.flush_epoch:
            self.row_queue.drop_all()
        self.order = order
        self.runners = [
            [RequestRunner(layouts, networks.get(graph), self._rng) for graph in order.policies.get(name, ("",))]
            for name, layouts in zip(self.spec.policies.names, self.layouts, strict=True)
        ]

    def enter(
        self,
        client: ClientState,
        event: Event,
        all_pending: list[PendingAction],
        number: int | None = None,
        size: int = 0,
    ) -> Result:
        """An event that raises has changed nothing. It has a `number` and a `size` if its client can keep it."""
        key = client, event.episode
        if type(event) is Start:
            return self._enter_start(key, event, number, size)
        episode = self.find(key)
        result = Result(stale=episode.flush_epoch != self.order.flush_epoch)
        closes = type(event) is End and event.agent is None
        # An episode without training makes no rows, so a new gateway needs only its start and its end.
        events = [number] if number is not None and (episode.training or closes) else []
        if type(event) is Act:
            self._act(episode, event, result, all_pending, events)
        elif type(event) is Reward:
            self.reward(episode, event.agent, event.reward, events)
        elif type(event) is End:
            self._end(episode, event, events)
        if events and client.kept:
            result.keep = result.keep or ""
            client.kept.add(events[0], size)
        elif number is not None:
            self.row_queue.settle(client, Settled([number]), in_turn=False)
        if closes:
            self.close(key, events=events)
        return result

    def _enter_start(self, key: Key, event: Start, number: int | None, size: int) -> Result:
        episode = self._start(key, event)
        result = Result(began=(episode.flush_epoch, episode.task), stale=episode.flush_epoch != self.order.flush_epoch)
        result.task = self.order.tasks[episode.task] if self.order.tasks and not result.stale else None
        if number is not None:
            episode.start, result.keep = (number, size), write_keep(Began(episode.flush_epoch, episode.task))
        return result

    def replay(self, client: ClientState, event: Event, keep: str, number: int, size: int) -> None:
        """Enters an event that another gateway has answered, with what that one decided."""
        key = client, event.episode
        if isinstance(event, Start):
            began = read_keep(keep, Began)
            self.close(key, abandoned=True)  # one of this name that had expired
            self.enter(client, Start(key[1], event.training, (began.flush_epoch, began.task)), [], number, size)
        elif isinstance(event, Act):
            self._replay_act(self.find(key), event, read_keep(keep, Acted), number)
            assert client.kept
            client.kept.add(number, size)
        else:
            self.enter(client, event, [], number, size)

    def _replay_act(self, episode: Episode, event: Act, acted: Acted, number: int) -> None:
        runner = self._runner(episode, self._agent_state(episode, event.agent))
        obs = read_value(runner.layouts.obs, event.obs)
        mask = runner.mask(obs, event.mask)
        if acted.action and acted.learner == self.learner:
            action, state = acted.arrays(runner.layouts.action)
            logged = LoggedAction(action, acted.logp, acted.version, state, t=acted.t)
        else:
            logged = LoggedAction([], 0.0, 0, t=acted.t, void=True)
        transition = self.log(episode, event.agent, obs, mask, logged, [number])
        if runner.state_width and event.action is None and not logged.void:  # for the agent's next state
            self._run(runner, [PendingAction(episode, episode.agents[event.agent], transition, Result())], True)

    def find(self, key: Key) -> Episode:
        if not (episode := self._episodes.get(key)):
            raise UsageError(
                f"unknown episode {key[1]!r}: it was never started, has ended, or was silent for "
                f"{self.spec.episode_timeout:g} s (--episode-timeout)"
            )
        episode.heard_at = self.now
        self._episodes.move_to_end(key)
        return episode

    def _start(self, key: Key, event: Start) -> Episode:
        if key in self._episodes:
            raise UsageError(f"episode {key[1]!r} is already running. End it first, or choose another id")
        if len(self._episodes) >= MAX_OPEN:
            raise UsageError(f"{MAX_OPEN:,} episodes are running, which is a gateway's limit. End some, or add one")
        number, tasks = next(self._numbers), len(self.order.tasks) or 1
        flush_epoch, task = event.began or (self.order.flush_epoch, next(self._task_counters[event.training]))
        slot = self._take_slot(key[0].name)
        self._episodes[key] = Episode(key[0], slot, number, flush_epoch, task % tasks, event.training, self.now)
        return self._episodes[key]

    def _take_slot(self, client: str) -> int:
        """The learner keeps each client's rows in order, but not those of two, so it is best if they share no slot."""
        if client not in self._free_slots:
            if self._slot_count < OWN_SLOTS or not self._free_slots:
                self._slot_count += 1
                return self._slot_count - 1
            client = next(iter(self._free_slots))
        slot = self._free_slots[client].pop()
        if not self._free_slots[client]:
            del self._free_slots[client]
        return slot

    def _act(
        self, episode: Episode, event: Act, result: Result, all_pending: list[PendingAction], events: list[int]
    ) -> None:
        agent_state = self._agent_state(episode, event.agent)
        runner = self._runner(episode, agent_state)
        obs = read_value(runner.layouts.obs, event.obs)
        mask = runner.mask(obs, event.mask)
        if event.action is None:
            transition = self._open(episode, event.agent, agent_state, obs, mask, events)
            all_pending.append(PendingAction(episode, agent_state, transition, result))
            return
        action = read_value(runner.layouts.action, event.action)
        runner.check_logged(action, mask, event.logp)
        state = None if event.state is None else np.array(event.state, np.float32)
        if state is not None and len(state) != runner.state_width:
            raise UsageError(f"the state has {len(state)} entries, and the policy's has {runner.state_width}")
        void = bool(events) and events[0] < episode.client.first_own_event
        logged = LoggedAction(action, event.logp, event.version, state, void=void)
        result.keep = self._keep_of(self.log(episode, event.agent, obs, mask, logged, events))

    def _keep_of(self, transition: Transition) -> str | None:
        if not transition.events:
            return None
        if transition.void or transition.action is None:
            return write_keep(Acted("", transition.t))
        action = tuple([leaf.tobytes() for leaf in transition.action])
        state = b"" if transition.state is None else transition.state.astype(np.float32).tobytes()
        return write_keep(Acted(self.learner, transition.t, float(transition.logp), transition.version, action, state))

    def log(
        self,
        episode: Episode,
        agent: str,
        obs: Arrays,
        mask: np.ndarray | None,
        logged: LoggedAction,
        events: list[int] | None = None,
    ) -> Transition:
        agent_state = self._agent_state(episode, agent)
        if logged.t is not None:
            agent_state.t = logged.t
        runner = self._runner(episode, agent_state)
        transition = self._open(episode, agent, agent_state, obs, mask, events)
        transition.action, transition.state, transition.earlier = logged.action, logged.state, logged.earlier
        transition.logp = logged.logp or 0.0
        transition.version = self.order.version if logged.version is None else logged.version
        transition.t += transition.steps - 1
        agent_state.t = transition.t + 1
        if logged.void:
            transition.void = True
            return transition
        if episode.training:
            self.row_queue.expect(episode.client, transition)
        if logged.logp is None or (logged.state is None and runner.state_width):
            params, _ = self._run(runner, [PendingAction(episode, agent_state, transition, Result())], True)
            if logged.logp is None:
                transition.logp = runner.logp(params, [leaf[None] for leaf in logged.action])[0]
        return transition

    def _agent_state(self, episode: Episode, agent: str) -> AgentState:
        """A new one is kept only once it acts."""
        if agent_state := episode.agents.get(agent):
            if agent_state.transition and agent_state.transition.action is None:
                raise UsageError("the last observation has not had its action yet. Wait for that first")
            return agent_state
        if self._agent_count + len(self._lingering) >= self._max_agents:
            raise UsageError(f"{self._max_agents:,} agents are alive, which is a gateway's limit. End some, or add one")
        return AgentState(self.spec.policies.policy_of(agent, self.spaces.multi_agent))

    def _runner(self, episode: Episode, agent_state: AgentState) -> RequestRunner:
        runners = self.runners[agent_state.policy]
        return runners[episode.task % len(runners)]

    def _open(
        self,
        episode: Episode,
        agent: str,
        agent_state: AgentState,
        obs: Arrays,
        mask: np.ndarray | None,
        events: list[int] | None,
    ) -> Transition:
        if agent not in episode.agents:
            self._release(episode, agent)  # the name is used again, for a new trajectory
            episode.agents[agent], self._agent_count = agent_state, self._agent_count + 1
        self.see(episode, agent, obs, mask)
        agent_state.transition = Transition(
            agent_state.policy,
            episode.slot,
            episode.number,
            agent,
            agent_state.t,
            episode.task,
            obs,
            mask,
            events=events,
        )
        agent_state.t += 1
        return agent_state.transition

    def see(self, episode: Episode, agent: str, obs: Arrays, mask: np.ndarray | None) -> None:
        """Closes the agent's open transition, if it has one."""
        agent_state = episode.agents[agent]
        if transition := agent_state.transition:
            transition.next_obs, transition.next_mask, agent_state.transition = obs, mask, None
            self._deliver(episode, transition)

    def reward(self, episode: Episode, agent: str, reward: float, events: Sequence[int] = ()) -> None:
        if not (agent_state := episode.agents.get(agent)):
            self.spec.policies.policy_of(agent, self.spaces.multi_agent)
        if transition := agent_state.transition if agent_state else episode.lingering.get(agent):
            if not abs(transition.reward + reward) <= 3e38:
                raise UsageError("the step's rewards add up to more than a float32 holds")
            transition.reward += reward
            if transition.events:
                transition.events += events
        else:
            self.row_queue.settle(episode.client, Settled(events, "late" if reward and episode.training else None))

    def _end(self, episode: Episode, event: End, events: list[int]) -> None:
        whole = event.agent is None
        if whole and event.obs is not None and self.spaces.multi_agent:
            raise UsageError("a last observation belongs to an agent. End each agent with its own, then the episode")
        names = list(episode.agents) if event.agent is None else [event.agent]
        agents = [self._agent_state(episode, name) for name in names]
        obs = None
        if event.obs is not None:
            obs = read_value(self.layouts[agents[0].policy if agents else 0].obs, event.obs)
        for name in names:
            self.finish(episode, name, obs, event.truncated)
        if event.agent is not None:
            if (last := episode.lingering.get(event.agent)) and last.events:
                last.events += events
            else:
                self.row_queue.settle(episode.client, Settled(events))

    def finish(self, episode: Episode, agent: str, obs: Arrays | None, truncated: bool) -> None:
        if not (agent_state := episode.agents.pop(agent, None)):
            return
        self._agent_count -= 1
        if transition := agent_state.transition:
            transition.next_obs, transition.end = obs or transition.obs, TRUNCATED if truncated else TERMINATED
            episode.lingering[agent], self._lingering[episode, agent] = transition, self.now

    def close(self, key: Key, abandoned: bool = False, events: Sequence[int] = ()) -> None:
        if not (episode := self._episodes.pop(key, None)):
            return
        for agent in list(episode.lingering):
            self._release(episode, agent)
        client = episode.client
        if not client.replaced:  # or else its next session has been told of the episode
            for agent_state in episode.agents.values():
                if agent_state.transition and episode.training:
                    self.row_queue.drop(client, agent_state.transition)
            if episode.start and client.kept:
                client.kept.add(*episode.start)  # only now, so that it is the last of its episode to be forgotten
                events = [episode.start[0], *events]
            self.row_queue.settle(client, Settled(events, "expired" if abandoned else None))
        self._agent_count -= len(episode.agents)
        self._free_slots.setdefault(client.name, array("i")).append(episode.slot)
        if not self._episodes:
            self._episodes = OrderedDict()  # an emptied dict keeps its size

    def abandon_session(self, client: ClientState) -> None:
        """For a client that is about to replay its events."""
        client.replaced = True
        for key in [key for key in self._episodes if key[0] is client]:
            self.close(key)
        client.versions.clear()

    def _release(self, episode: Episode, agent: str) -> None:
        if transition := episode.lingering.pop(agent, None):
            del self._lingering[episode, agent]
            self._deliver(episode, transition)

    def _deliver(self, episode: Episode, transition: Transition) -> None:
        if not episode.training:
            return
        known = transition.version <= self.order.version
        if episode.flush_epoch == self.order.flush_epoch and known and not transition.void:
            self.row_queue.add(episode.client, transition)
        else:
            self.row_queue.drop(episode.client, transition)

    def advance(self, seconds: float) -> None:
        self.now += seconds
        while self._lingering and self.now - (first := next(iter(self._lingering.items())))[1] >= LINGER_SECONDS:
            self._release(*first[0])
        while self._episodes:
            key, episode = next(iter(self._episodes.items()))
            if self.now - episode.heard_at < self.spec.episode_timeout:
                break
            self.close(key, abandoned=True)

    def answer(self, all_pending: Sequence[PendingAction]) -> None:
        """One run of each network for all who wait."""
        groups: dict[tuple[RequestRunner, bool], list[PendingAction]] = {}
        for pending in all_pending:
            deterministic = self.order.deterministic or not pending.episode.training
            groups.setdefault((self._runner(pending.episode, pending.agent_state), deterministic), []).append(pending)
        for (runner, deterministic), group in groups.items():
            self._answer(runner, group, deterministic)

    def _answer(self, runner: RequestRunner, all_pending: list[PendingAction], deterministic: bool) -> None:
        try:
            params, actions = self._run(runner, all_pending, deterministic)
        except Error as error:
            for pending in all_pending:
                if len(all_pending) > 1:  # one client's huge observation must not fail the others
                    self._answer(runner, [pending], deterministic)
                else:
                    pending.result.error, pending.agent_state.transition = f"got no action: {error}", None
                    pending.result.keep = self._keep_of(pending.transition)  # the step before it ended there
                    self.row_queue.settle(pending.episode.client, Settled(pending.transition.events or ()))
            return
        layout, order = runner.layouts.env_action, self.order
        answers = write_values(layout, layout.for_env(actions))
        logps, samples = runner.logp(params, actions).tolist(), zip(*actions, strict=True)
        for pending, answer, logp, sample in zip(all_pending, answers, logps, samples, strict=True):
            episode, transition, result = pending.episode, pending.transition, pending.result
            transition.action, transition.logp, transition.version = list(sample), logp, order.version
            result.action, result.stale = answer, episode.flush_epoch != order.flush_epoch
            if episode.training:
                self.row_queue.expect(episode.client, transition)
                result.keep = self._keep_of(transition)

    @staticmethod
    def _run(runner: RequestRunner, all_pending: list[PendingAction], deterministic: bool) -> tuple[np.ndarray, Arrays]:
        transitions = [pending.transition for pending in all_pending]
        states = [
            pending.agent_state.state if pending.transition.state is None else pending.transition.state
            for pending in all_pending
        ]
        choice = runner.choose_each(
            [transition.obs for transition in transitions],
            [transition.mask for transition in transitions],
            states,
            deterministic,
        )
        if choice.next_state is not None:
            for pending, before, after in zip(all_pending, states, choice.next_state, strict=True):
                pending.transition.state, pending.agent_state.state = runner.state(before), after
        return choice.params, choice.actions
