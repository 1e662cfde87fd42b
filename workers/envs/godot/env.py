"""The batched simulator that steps a game. Each of the game's agents is a sub-env."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rollmq.schemas.batched_steps import Steps
from rollmq.schemas.errors import UsageError
from rollmq.schemas.rows import MASK
from rollmq.schemas.wire.run_spec import RunSpec
from rollmq.workers.envs.godot.command import game_arguments, program, read_options
from rollmq.workers.envs.godot.game import Game
from rollmq.workers.envs.godot.messages import HANDSHAKE, EnvInfo, GameSpaces, ResetReply, StepReply, decode
from rollmq.workers.inference.noise import episode_seed
from rollmq.workers.supervision.process_tree import new_tag

log = logging.getLogger("rollmq")

# Stable-Baselines3's names, with which a game's `get_info` can say what the protocol cannot.
FINAL_OBS, TRUNCATED = "terminal_observation", "TimeLimit.truncated"
_SEEDS = 1 << 31
_START_SHARE = 0.9  # of --step-timeout, so that the cause is named before the supervisor sees a hang


class GodotEnv:
    resets_itself, seedable = True, False
    inexact_cause = "a Godot game takes its seed only when it starts, and cannot be replayed"

    def __init__(self, game: Game) -> None:
        self._game = game
        game.send(HANDSHAKE)
        game.send({"type": "env_info"})
        info = decode(game.receive(by_deadline=True), EnvInfo)
        self.spaces, self.num_envs = GameSpaces(info), info.n_agents
        self.single_observation_space, self.single_action_space = self.spaces.observation, self.spaces.action
        self.policy_names = sorted(set(info.agent_policy_names))
        self._all = np.arange(self.num_envs)

    def reset_envs(self, ids: np.ndarray, seeds: list[int] | None, tasks: list[Any] | None) -> Steps:
        if tasks:
            raise UsageError("Godot RL Agents' protocol cannot give a game tasks. Use --env-arg game_args instead")
        # The plugin ignores the seed, which is there for games that read it themselves.
        self._game.send({"type": "reset"} | ({"seed": seeds[0] % _SEEDS} if seeds else {}))
        reply = decode(self._game.receive(), ResetReply, self.num_envs)
        return Steps(self._all, self.spaces.observations(reply.obs), info=_by_key(reply.info))

    def step_envs(self, ids: np.ndarray, actions: Any) -> list[Steps]:
        given = self.spaces.actions(actions)
        self._game.send({"type": "action", "action": [given[row] for row in np.argsort(ids)]})
        reply = decode(self._game.receive(), StepReply, self.num_envs)
        infos, done = reply.info or [{}] * self.num_envs, np.array(reply.done)
        last, truncated, ended = list(reply.obs), np.zeros_like(done), np.flatnonzero(done)
        for agent in ended:
            # Without its last observation, a truncated episode would take its value from the next episode's first.
            if isinstance(final := infos[agent].get(FINAL_OBS), dict):
                last[agent], truncated[agent] = final, bool(infos[agent].get(TRUNCATED))
        obs = self.spaces.observations(last)
        steps = Steps(self._all, obs, reply.reward, done & ~truncated, truncated, _by_key(infos))
        if not len(ended):
            return [steps]
        # The game has reset these agents itself, and their next actions answer the observations that it has sent.
        masks = _by_key([{MASK: infos[agent][MASK]} if MASK in infos[agent] else {} for agent in ended])
        return [steps, Steps(ended, self.spaces.observations([reply.obs[agent] for agent in ended]), info=masks)]

    def close(self) -> None:
        self._game.close()


def _by_key(infos: list[dict[str, Any]]) -> dict[str, Any]:
    return {key: [info.get(key) for info in infos] for key in set().union(*infos)}


@dataclass(frozen=True)
class GameSource:
    """What `godot:PATH` or `godot:PORT` resolves to."""

    place: Path | int

    def __post_init__(self) -> None:
        if isinstance(self.place, Path):
            program(self.place)  # a missing game is reported before any env is built
        elif not 0 < self.place < 1 << 16:
            raise UsageError(f"{self.place} is not a port. A game in Godot's editor connects to godot:11008.")

    def build(self, slot: int, spec: RunSpec, arguments: Mapping[str, Any]) -> GodotEnv:
        if spec.max_episode_steps and spec.instance_size > 1:
            raise UsageError(
                "Godot RL Agents' protocol cannot reset one agent of several. Leave out --max-episode-steps, and let "
                "the game set `done` at its own time limit"
            )
        if isinstance(self.place, int) and spec.first_slot + slot:
            raise UsageError(
                "only one game can connect from the editor. Give --envs the value of --envs-per-instance, and leave "
                "out --eval-every"
            )
        seed = episode_seed(spec.seed, spec.first_slot + slot, 0) % _SEEDS
        env = self.open(arguments, seed, new_tag("envs"), spec.step_timeout)
        if env.num_envs != spec.instance_size:
            env.close()
            raise UsageError(f"the game has {env.num_envs} agents, so pass --envs-per-instance {env.num_envs}")
        if not spec.first_slot + slot:
            _warn_of_limits(env, headless=isinstance(self.place, Path) and not arguments.get("show_window"))
        return env

    def open(self, arguments: Mapping[str, Any], seed: int, tag: str, step_timeout: float) -> GodotEnv:
        game, seconds = Game(), _START_SHARE * step_timeout
        try:
            if isinstance(self.place, Path):
                words, options = program(self.place), read_options(arguments)
                game.start(lambda port: words + game_arguments(options, port, seed), tag, seconds)
            elif arguments:
                raise UsageError("rollmq does not start a game in the editor, so no --env-arg can reach it")
            else:
                game.wait_for_editor(self.place, seconds)
            return GodotEnv(game)
        except BaseException:
            game.close()
            raise


def _warn_of_limits(env: GodotEnv, headless: bool) -> None:
    if len(env.policy_names) > 1:
        log.warning("The game names the policies %s, and one policy acts for them all", " and ".join(env.policy_names))
    if headless and env.spaces.has_images:
        log.warning("Godot draws nothing without a window. If the game has cameras, pass --env-arg show_window=true")
