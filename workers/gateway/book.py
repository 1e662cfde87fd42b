"""The running episodes of outside simulators, and the rows that their events make. No I/O.

A row opens with an action, gathers rewards, and closes with the same agent's next observation or its end.
"""

import itertools
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from rollmq.schemas.errors import Error, UsageError
from rollmq.schemas.events import Act, End, Event, Result, Reward, Start
from rollmq.schemas.graphs import Network
from rollmq.schemas.messages import EnvSpaces, Order, RunSpec
from rollmq.schemas.rows import policy_layouts
from rollmq.schemas.spaces import Arrays
from rollmq.schemas.values import read_action, read_value, write_value
from rollmq.workers.choosing import Chooser
from rollmq.workers.gateway.tray import Lead, Row, Tray

MAX_OPEN = 100_000  # episodes, and apart from them agents
MAX_OPEN_BYTES = 256 << 20  # of the agents' last observations
LINGER_SECONDS = 0.5  # how long the last row of an agent that has left waits for late rewards

Key = tuple[str, str]  # the client, and its name for the episode


@dataclass(eq=False, slots=True)
class Life:
    policy: int
    t: int = 0
    row: Row | None = None
    state: np.ndarray | None = None


@dataclass(eq=False, slots=True)
class Episode:
    seat: int  # becomes the rows' slot. Seats are used again, so that the learner's sums by slot stay few
    number: int
    era: int
    task: int
    training: bool
    heard: float
    lives: dict[str, Life] = field(default_factory=dict)
    lingering: dict[str, Row] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Ask:
    """An open row that lacks its action. `answer` fills in both it and `result`."""

    episode: Episode
    life: Life
    row: Row
    result: Result


class Book:
    def __init__(self, spec: RunSpec, spaces: EnvSpaces, order: Order, networks: Mapping[str, Network]) -> None:
        self.spec, self.spaces, self.layouts = spec, spaces, policy_layouts(spaces, spec)
        self.order, self.tray, self.now = order, Tray(self.layouts), 0.0
        self._episodes: OrderedDict[Key, Episode] = OrderedDict()  # the one longest unheard of first
        self._lingering: OrderedDict[tuple[Episode, str], float] = OrderedDict()
        self._seats: list[int] = []
        self._numbers, self._rng = itertools.count(), np.random.default_rng()
        self._turns = itertools.count(), itertools.count()  # for tasks: in evaluation, and in training
        self._lives = 0
        self._most_lives = min(MAX_OPEN, MAX_OPEN_BYTES // max(one.obs.nbytes for one in self.layouts))
        self.follow(order, networks)

    def follow(self, order: Order, networks: Mapping[str, Network]) -> None:
        if order.era != self.order.era:
            self.tray.drop_all()
        self.order = order
        self.choosers = [
            [Chooser(layouts, networks.get(graph), self._rng) for graph in order.policies.get(name, ("",))]
            for name, layouts in zip(self.spec.policy_names, self.layouts, strict=True)
        ]

    def enter(self, client: str, event: Event, asks: list[Ask]) -> Result:
        """An event that raises has changed nothing."""
        key = client, event.episode
        episode = self._start(key, event) if isinstance(event, Start) else self.find(key)
        result = Result(stale=episode.era != self.order.era)
        if isinstance(event, Start):
            result.began = episode.era, episode.task
            result.task = self.order.tasks[episode.task] if self.order.tasks and not result.stale else None
        elif isinstance(event, Reward):
            self.reward(episode, event.agent, event.reward)
        elif isinstance(event, End):
            self._end(key, episode, event)
        elif ask := self._act(episode, event, result):
            asks.append(ask)
        return result

    def find(self, key: Key) -> Episode:
        if not (episode := self._episodes.get(key)):
            raise UsageError(
                f"unknown episode {key[1]!r}: it was never started, has ended, or was silent for "
                f"{self.spec.episode_timeout:g} s (--episode-timeout)"
            )
        episode.heard = self.now
        self._episodes.move_to_end(key)
        return episode

    def _start(self, key: Key, event: Start) -> Episode:
        if key in self._episodes:
            raise UsageError(f"episode {key[1]!r} is already running. End it first, or choose another id")
        if len(self._episodes) >= MAX_OPEN:
            raise UsageError(f"{MAX_OPEN:,} episodes are running, which is a gateway's limit. End some, or add one")
        number, tasks = next(self._numbers), len(self.order.tasks) or 1
        era, task = event.began or (self.order.era, next(self._turns[event.training]))
        seat = self._seats.pop() if self._seats else len(self._episodes)
        episode = self._episodes[key] = Episode(seat, number, era, task % tasks, event.training, self.now)
        return episode

    def _act(self, episode: Episode, event: Act, result: Result) -> Ask | None:
        life = self._life(episode, event.agent)
        chooser = self._chooser(episode, life)
        obs = read_value(chooser.layouts.obs, event.obs)
        mask = chooser.mask(obs, event.mask)
        if event.action is None:
            return Ask(episode, life, self._open(episode, event.agent, life, obs, mask), result)
        action = read_action(chooser.layouts.action, event.action)
        chooser.check_logged(action, mask, event.logp)
        state = None if event.state is None else np.array(event.state, np.float32)
        if state is not None and len(state) != chooser.state_width:
            raise UsageError(f"the state has {len(state)} entries, and the policy's has {chooser.state_width}")
        self.log(episode, event.agent, obs, mask, action, event.logp, event.version, state)
        return None

    def log(
        self,
        episode: Episode,
        agent: str,
        obs: Arrays,
        mask: np.ndarray | None,
        action: Arrays,
        logp: float | None,
        version: int | None,
        state: np.ndarray | None = None,
        lead: Lead | None = None,
    ) -> None:
        """An action from elsewhere. The policy runs only for what the client has left out."""
        life = self._life(episode, agent)
        chooser, row = self._chooser(episode, life), self._open(episode, agent, life, obs, mask)
        row.action, row.state, row.logp, row.lead = action, state, logp or 0.0, lead
        row.t += row.steps - 1
        life.t = row.t + 1
        row.version = self.order.version if version is None else version
        if logp is None or (state is None and chooser.state_width):
            params, _ = self._run(chooser, [Ask(episode, life, row, Result())], True)
            row.logp = chooser.logp(params, [array[None] for array in action])[0] if logp is None else logp

    def _life(self, episode: Episode, agent: str) -> Life:
        """A new one is kept only once it acts."""
        if life := episode.lives.get(agent):
            if life.row and life.row.action is None:
                raise UsageError("the last observation has not had its action yet. Wait for that first")
            return life
        if self._lives + len(self._lingering) >= self._most_lives:
            raise UsageError(f"{self._most_lives:,} agents are alive, which is a gateway's limit. End some, or add one")
        return Life(self.spec.policy_of(agent, self.spaces.multi_agent))

    def _chooser(self, episode: Episode, life: Life) -> Chooser:
        choosers = self.choosers[life.policy]
        return choosers[episode.task % len(choosers)]

    def _open(self, episode: Episode, agent: str, life: Life, obs: Arrays, mask: np.ndarray | None) -> Row:
        if agent not in episode.lives:
            self._release(episode, agent)  # the name is used again, for a new trajectory
            episode.lives[agent], self._lives = life, self._lives + 1
        self.see(episode, agent, obs, mask)
        life.row = Row(life.policy, episode.seat, episode.number, agent, life.t, episode.task, obs, mask)
        life.t += 1
        return life.row

    def see(self, episode: Episode, agent: str, obs: Arrays, mask: np.ndarray | None) -> None:
        """Closes the agent's row, if it has one."""
        life = episode.lives[agent]
        if row := life.row:
            row.next_obs, row.next_mask, life.row = obs, mask, None
            self._deliver(episode, row)

    def reward(self, episode: Episode, agent: str, reward: float) -> None:
        if not (life := episode.lives.get(agent)):
            self.spec.policy_of(agent, self.spaces.multi_agent)
        if row := life.row if life else episode.lingering.get(agent):
            if not abs(row.reward + reward) <= 3e38:
                raise UsageError("the step's rewards add up to more than a float32 holds")
            row.reward += reward
        elif reward and episode.training:
            self.tray.counts["late"] += 1

    def _end(self, key: Key, episode: Episode, event: End) -> None:
        whole = event.agent is None
        if whole and event.obs is not None and self.spaces.multi_agent:
            raise UsageError("a last observation belongs to an agent. End each agent with its own, then the episode")
        names = list(episode.lives) if event.agent is None else [event.agent]
        lives = [self._life(episode, name) for name in names]
        obs = None
        if event.obs is not None:
            obs = read_value(self.layouts[lives[0].policy if lives else 0].obs, event.obs)
        for name in names:
            self.finish(episode, name, obs, event.truncated)
        if whole:
            self.close(key)

    def finish(self, episode: Episode, agent: str, obs: Arrays | None, truncated: bool) -> None:
        if not (life := episode.lives.pop(agent, None)):
            return
        self._lives -= 1
        if row := life.row:
            row.next_obs, row.terminated, row.truncated = obs or row.obs, not truncated, truncated
            episode.lingering[agent], self._lingering[episode, agent] = row, self.now

    def close(self, key: Key, abandoned: bool = False) -> None:
        if not (episode := self._episodes.pop(key, None)):
            return
        for agent in list(episode.lingering):
            self._release(episode, agent)
        self.tray.counts["dropped"] += episode.training * sum(
            one.row.steps for one in episode.lives.values() if one.row
        )
        self.tray.counts["expired"] += abandoned
        self._lives -= len(episode.lives)
        self._seats.append(episode.seat)
        if not self._episodes:
            self._episodes, self._seats = OrderedDict(), []  # an emptied dict keeps its size

    def _release(self, episode: Episode, agent: str) -> None:
        if row := episode.lingering.pop(agent, None):
            del self._lingering[episode, agent]
            self._deliver(episode, row)

    def _deliver(self, episode: Episode, row: Row) -> None:
        if episode.training:
            self.tray.add(row, wanted=episode.era == self.order.era and 0 <= row.version <= self.order.version)

    def advance(self, seconds: float) -> None:
        self.now += seconds
        while self._lingering and self.now - (first := next(iter(self._lingering.items())))[1] >= LINGER_SECONDS:
            self._release(*first[0])
        while self._episodes:
            key, episode = next(iter(self._episodes.items()))
            if self.now - episode.heard < self.spec.episode_timeout:
                break
            self.close(key, abandoned=True)

    def answer(self, asks: Sequence[Ask]) -> None:
        """One run of each network for all who wait."""
        groups: dict[tuple[Chooser, bool], list[Ask]] = {}
        for ask in asks:
            deterministic = self.order.deterministic or not ask.episode.training
            groups.setdefault((self._chooser(ask.episode, ask.life), deterministic), []).append(ask)
        for (chooser, deterministic), group in groups.items():
            self._answer(chooser, group, deterministic)

    def _answer(self, chooser: Chooser, asks: list[Ask], deterministic: bool) -> None:
        try:
            params, actions = self._run(chooser, asks, deterministic)
        except Error as error:
            for ask in asks:
                if len(asks) > 1:  # one client's huge observation must not fail the others
                    self._answer(chooser, [ask], deterministic)
                else:
                    ask.result.error, ask.life.row = f"got no action: {error}", None
            return
        copies = chooser.actions.for_env(actions)
        for index, (ask, logp) in enumerate(zip(asks, chooser.logp(params, actions).tolist(), strict=True)):
            row = ask.row
            row.action, row.logp, row.version = [array[index] for array in actions], logp, self.order.version
            ask.result.action = write_value(chooser.layouts.env_action, [array[index] for array in copies])
            ask.result.stale = ask.episode.era != self.order.era

    @staticmethod
    def _run(chooser: Chooser, asks: list[Ask], deterministic: bool) -> tuple[np.ndarray, Arrays]:
        rows = [ask.row for ask in asks]
        states = [ask.life.state if ask.row.state is None else ask.row.state for ask in asks]
        choice = chooser.choose_each([row.obs for row in rows], [row.mask for row in rows], states, deterministic)
        for ask, before, after in zip(asks if chooser.state_width else (), states, choice.state, strict=False):
            ask.row.state, ask.life.state = chooser.state(before), after
        return choice.params, choice.actions
