"""A game in memory, through the real rollout loop."""

import json
import logging

import numpy as np
import pytest
from gymnasium import spaces

import rollmq
from rollmq.schemas.errors import ProtocolError, SpaceError
from rollmq.workers.envs.godot import env as godot_env
from rollmq.workers.envs.godot.messages import EnvInfo, GameSpaces, StepReply, decode
from support.godot.stand_in import StandIn
from support.memory_fleet import MemorySampler

EDITOR = "godot:11008"
BOX, MOVE = {"size": [2], "space": "box"}, {"size": 2, "action_type": "continuous"}


@pytest.fixture
def game(monkeypatch):
    """Set its `agents`, or its `change`, which edits each reply."""

    class GameInMemory:
        agents, received = 3, list[dict]()

        @staticmethod
        def change(reply):
            pass

        def wait_for_editor(self, port, seconds):
            self._game = StandIn(self.agents)

        def send(self, message):
            self.received.append(json.loads(json.dumps(message)))
            self._reply = self._game.answer(self.received[-1])

        def receive(self, by_deadline=False):
            GameInMemory.change(self._reply)
            return json.dumps(self._reply).encode()

        def close(self):
            pass

    monkeypatch.setattr(godot_env, "Game", GameInMemory)
    return GameInMemory


def collect(steps=18, agents=3, **settings):
    sampler = MemorySampler(EDITOR, envs_per_instance=agents, watch=True, **{"envs": agents} | settings)
    return sampler.collect(steps), sampler.inexact_reasons


def test_each_agent_is_a_slot_whose_episodes_end_by_themselves(game):
    batch, reasons = collect()
    assert batch["t"].tolist() == [0, 1] * 3 + [0, 1, 2] * 2 + [0, 1, 2, 3, 0, 1]
    assert batch["obs"].tolist() == np.column_stack([batch["slot"], batch["t"]]).tolist()
    assert np.array_equal(batch["terminated"], batch["t"] == batch["slot"] + 1) and not batch["truncated"].any()
    assert batch["reward"].tolist() == batch["action"].tolist() and len(set(batch["reward"])) > 2
    assert [message["type"] for message in game.received] == ["handshake", "env_info", "reset"] + ["action"] * 6
    assert game.received[0] == {"type": "handshake", "major_version": "0", "minor_version": "7"}
    assert any("cannot be replayed" in reason for reason in reasons)


def test_a_games_info_gives_truncation_final_observations_masks_and_columns(game):
    def change(reply):
        for agent, info in enumerate(reply.get("info", ())):
            info |= {"action_mask": [int(move == agent) for move in range(5)], "ball": {"speed": 7}}
            if reply.get("done", [False] * 3)[agent]:
                info["TimeLimit.truncated"] = agent != 1
                info["terminal_observation"] = {"obs": [9, 9]} if agent < 2 else None

    game.change = change
    batch, _ = collect(info_keys=["ball.speed"])
    assert batch["action"].tolist() == batch["slot"].tolist() and set(batch["ball.speed"]) == {7}
    assert set(batch["slot"][batch["truncated"]]) == {0} and set(batch["slot"][batch["terminated"]]) == {1, 2}
    ended = batch["t"] == batch["slot"] + 1
    assert batch["next_obs"][ended].tolist() == [[9, 9]] * 5 + [[2, 0]]
    assert batch["obs"][:, 1].tolist() == batch["t"].tolist()


def test_protocol_0_3_has_one_space_for_all_agents_and_no_info(game):
    def change(reply):
        reply.pop("info", None), reply.pop("agent_policy_names", None)
        reply.update({key: value[0] for key, value in reply.items() if key.endswith("_space")})

    game.change = change
    assert collect()[0]["terminated"].sum() == 6


def test_a_game_of_one_agent_can_be_truncated(game):
    game.agents = 1
    assert collect(4, agents=1, max_episode_steps=1)[0]["truncated"].all()


def test_policy_names_that_are_not_followed_are_reported(game, caplog):
    game.change = lambda reply: reply.update(agent_policy_names=["hunter", "prey", "prey"])
    with caplog.at_level(logging.WARNING):
        collect()
    assert "hunter and prey, and one policy acts" in caplog.text


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"agents": 2}, "has 3 agents, so pass --envs-per-instance 3"),
        ({"envs": 6}, "only one game can connect"),
        ({"max_episode_steps": 5}, "cannot reset one agent of several"),
        ({"env_args": {"speedup": 2}}, "no --env-arg can reach it"),
    ],
)
def test_what_the_protocol_cannot_do_is_refused(game, settings, error):
    with pytest.raises(rollmq.Error, match=error):
        collect(**settings)


def test_tasks_are_refused(game):
    sampler = MemorySampler(EDITOR, envs=3, envs_per_instance=3)
    sampler.publish(tasks=[{"level": 2}])
    with pytest.raises(rollmq.Error, match="give a game tasks"):
        sampler.collect(3)


def spaces_of(observation=None, action=None):
    info = {"observation_space": observation or {"obs": BOX}, "action_space": action or {"move": MOVE}}
    return GameSpaces(decode(json.dumps(info | {"type": "env_info", "n_agents": 2.0}).encode(), EnvInfo))


def test_continuous_actions_become_one_box_in_the_games_order():
    found = spaces_of(action={"turn": MOVE | {"size": 1}, "move": MOVE})
    assert found.action == spaces.Box(-1, 1, (3,))
    assert found.actions(np.array([[0.5, 0, 1]])) == [{"turn": [0.5], "move": [0, 1]}]


def test_mixed_actions_and_several_observations_become_dicts():
    sensors = {"eye_2d": {"size": [1, 1, 2], "space": "box"}, "gear": {"size": 4, "space": "discrete"}}
    jump = {"size": 2, "action_type": "discrete"}
    found = spaces_of(sensors | {"obs": BOX | {"low": 0, "high": [1, 2]}}, {"move": MOVE, "jump": jump})
    expected = {"eye_2d": spaces.Box(0, 255, (1, 1, 2), np.uint8), "gear": spaces.Discrete(4)}
    assert found.observation == spaces.Dict(expected | {"obs": spaces.Box(np.zeros(2, "f"), np.array([1, 2], "f"))})
    batch = found.observations([{"eye_2d": "0aff", "gear": 3, "obs": [True, 0.5]}])
    assert {key: value.tolist() for key, value in batch.items()} == {
        "eye_2d": [[[[10, 255]]]],
        "gear": [3],
        "obs": [[1, 0.5]],
    }
    assert found.actions({"jump": np.array([1]), "move": np.array([[0.0, 1]])}) == [{"move": [0, 1], "jump": 1}]


@pytest.mark.parametrize("value", [None, [1], [1, 2, 3], [1, "(0, 1)"], ["1", "2"], [1, None], [[1], 2], {}])
def test_an_observation_that_is_not_as_declared_names_its_key_and_agent(value):
    with pytest.raises(SpaceError, match=r"'obs' of agent 1 is .*declared 2 numbers"):
        spaces_of().observations([{"obs": [0, 0]}, {"obs": value}])


@pytest.mark.parametrize(
    ("observation", "error"),
    [
        ([{"obs": BOX}, {"obs": BOX | {"size": [3]}}], "agents 0 and 1 have different observation spaces"),
        ([{}], "empty observation space"),
        ({"obs": BOX | {"space": "repeated"}}, r"'repeated' - at `\$.observation_space"),
        ({"obs": BOX | {"size": [0]}}, ">= 1"),
        ({"obs": BOX | {"size": [1 << 20, 1 << 20]}}, "cannot be a box"),
        ({"obs": BOX | {"low": [0, 0, 0]}}, "bounds of the game's observation 'obs'"),
    ],
)
def test_spaces_that_cannot_be_used_are_refused(observation, error):
    with pytest.raises(rollmq.Error, match=error):
        spaces_of(observation)


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ('"obs":[{"obs":[0.5,-nan]}],"reward":[0],"done":[false]', "has -nan in it"),
        ('"obs":[{}],"reward":[inf],"done":[false]', r'has inf in it, at `.*"reward":\[inf\]`'),
        ('"obs":[{}],"reward":[null],"done":[false]', r"got `null` - at `\$.reward\[0\]`"),
        ('"obs":[{}],"reward":[0,0],"done":[false]', "2 entries in `reward`, and the game has 1 agents"),
        ('"obs":[{}],"reward":[0]', "missing required field `done`"),
    ],
)
def test_a_bad_reply_is_explained(text, error):
    with pytest.raises((ProtocolError, SpaceError), match=error):
        decode(f'{{"type":"step",{text}}}'.encode(), StepReply, 1)
