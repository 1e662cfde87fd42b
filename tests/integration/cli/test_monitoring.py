"""`rollmq status`, the dashboard, TensorBoard and Prometheus, beside a live run."""

import base64
import json
import re
import shutil
import urllib.error
import urllib.request
from functools import partial

import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import rollmq
from support.envs.single_agent import Counter, costly
from support.paths import ENVS, FIXTURES
from support.processes import free_port, until
from support.training import metrics

SMALL = {"envs": 2, "horizon": 32, "workers": 1, "set": {"epochs": 1}}
fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open


class Deep(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1024, 1024)

    def forward(self, obs):
        x = obs.expand(-1, 1024)
        for _ in range(60):
            x = self.layer(x).tanh()
        return x[:, :2]


@pytest.mark.parametrize(("env", "limit"), [(partial(costly, 0.02), "simulators"), (Counter, "inference")])
def test_real_workers_say_where_their_time_goes(env, limit):
    with rollmq.Sampler(env, envs=4, workers=1) as sampler:
        sampler.publish(Deep() if limit == "inference" else None)
        for _ in range(4):
            sampler.collect(4 * (60 if limit == "inference" else 5))
        shares = sampler._sampler.collector.coordinator.profiler.shares()
    assert shares[limit] > 3 * shares["inference" if limit == "simulators" else "simulators"]


def dashboard(cli, *words):
    command = cli("dashboard", *words, "--listen", "127.0.0.1:0")
    return command, until(lambda: re.search(r"http://\S+", command.err))[0]


@pytest.mark.slow
def test_status_follows_a_live_run(cli):
    cli("train", f"{ENVS}:costly", "--envs", 4, "--workers", 2, "--steps", 10**8, "--set", "epochs=1", "--out", "run")
    until(lambda: len(metrics("run")) > 3)
    text = cli("status", "run").wait().out
    assert "Limited by the simulators" in text
    assert re.search(
        r"worker +host +pid +slots +version +steps +steps/s +restarts +memory\n"
        r" +\S+ +\S+ +\d+ +2 +[1-9]\d* +[\d,]+ +[1-9]",
        text,
    )
    assert re.search(r"0% done, [\d.]+ steps/s at present, \d+:\d\d:\d\d left", text)


def test_the_dashboard_answers_only_to_its_own_name_or_to_the_token(cli, monkeypatch):
    shutil.copytree(FIXTURES / "run-1", "run")

    def status(url, **headers):
        try:
            return json.load(fetch(urllib.request.Request(f"{url}/state", headers=headers)))["curves"] and 200
        except urllib.error.HTTPError as error:
            return error.code

    url = dashboard(cli, "run")[1]
    assert (status(url), status(url, Host="rebound.test")) == (200, 400)
    monkeypatch.setenv("ROLLMQ_TOKEN", "sesame")
    url = dashboard(cli, "run")[1]
    logins = [f"Basic {base64.b64encode(text).decode()}" for text in (b"any:sesame", b"sesame:other")]
    assert [status(url), *(status(url, Authorization=login) for login in logins)] == [401, 200, 401]
    monkeypatch.setenv("ROLLMQ_TOKEN", "sésame")
    url = dashboard(cli, "run")[1]
    logins = [f"Basic {base64.b64encode(':sésame'.encode(code)).decode()}" for code in ("utf-8", "latin-1", "utf-16")]
    assert [status(url, Authorization=login) for login in [*logins, "Basic é", "Bearer"]] == [200, 200, 401, 401, 401]


def test_tensorboard_and_prometheus_get_the_runs_figures():
    address = f"127.0.0.1:{free_port()}"
    for iteration in rollmq.iterate("CartPole-v1", out="run", tensorboard=True, prometheus=address, run='a"b', **SMALL):
        if iteration.metrics["iteration"] == 3:
            until(lambda: b"rollmq_worker_slots{" in fetch(f"http://{address}/metrics").read())
            families = text_string_to_metric_families(fetch(f"http://{address}/metrics").read().decode())
            samples = {sample.name: sample for processes in families for sample in processes.samples}
            assert samples["rollmq_mean_return"].value == iteration.metrics["mean_return"]
            assert (samples["rollmq_steps_total"].value, samples["rollmq_worker_slots"].value) == (192, 2)
            assert samples["rollmq_workers"].labels == {"run": 'a"b'}
            break
    rollmq.train(resume=True, out="run", iterations=5, workers=1, prometheus=address)
    events = EventAccumulator("run/tensorboard").Reload().Scalars("value_loss")
    assert [(e.step, e.value) for e in events] == [(m["steps"], pytest.approx(m["value_loss"])) for m in metrics("run")]
