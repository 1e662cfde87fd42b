"""Settings from keywords and from config files."""

import json
from pathlib import Path

import pytest

import rollmq
from rollmq._config.loading import gather
from rollmq.schemas.settings import TrainSettings


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"stepz": 5}, "Unknown setting 'stepz'. Did you mean 'steps'"),
        ({"set": {"epoch": 5}}, "Did you mean 'epochs'"),
        ({"lr": 0.1}, "--set lr="),
        ({"set": {"gamma": 2}}, "gamma cannot be 2"),
        ({"algo": "dqqn"}, "Did you mean 'dqn'"),
        ({"envs": 0}, "envs cannot be 0"),
        ({"workers": 0}, "needs the --redis URL"),
        ({"lag": 65}, "lag cannot be 65"),
        ({"device": "cuda:99"}, "Cannot use --device cuda:99"),
        ({"env_args": {"x": json.loads("[" * 40 + "]" * 40)}}, "nested more than 32 deep"),
        ({"resume": True}, "needs --out"),
        ({"config": "missing.toml"}, "Cannot read missing.toml"),
    ],
)
def test_wrong_settings_are_refused_before_anything_starts(settings, message):
    with pytest.raises(rollmq.UsageError, match=message):
        rollmq.iterate("CartPole-v1", **settings)


def test_a_config_file_as_people_save_it():
    path, text = Path("a.toml"), 'steps = 1e5\nmax-episode-steps = "7"\n[env_args]\nname = "é"\n'
    for data in (text.encode(), text.replace("\n", "\r\n").encode("utf-8-sig")):
        path.write_bytes(data)
        assert gather(TrainSettings, {"config": path}) == {
            "steps": 100_000,
            "max_episode_steps": 7,
            "env_args": {"name": "é"},
        }
    for data, message in [
        (text.encode("utf-16"), "Save it as UTF-8"),
        (b"steps = \n", "line 1"),
        (b"no-replay = true\nno_replay = false", "given twice"),
        (b"#" * (2 << 20), "over the limit"),
        (b"a = " + b"[" * 9999, "not valid TOML"),
    ]:
        path.write_bytes(data)
        with pytest.raises(rollmq.UsageError, match=message):
            gather(TrainSettings, {"config": path})
