"""Status, the dashboard, plots, TensorBoard, Prometheus and videos."""

import base64
import contextlib
import json
import os
import re
import shutil
import urllib.error
import urllib.request
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import imageio.v2 as imageio
import numpy as np
import pytest
import torch
from conftest import ROOT, children, free_port, metrics, until
from envs import Counter, costly
from playwright.sync_api import expect, sync_playwright
from prometheus_client.parser import text_string_to_metric_families
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import rollmq
from rollmq._monitor import plot
from rollmq._monitor.curves import Curves
from rollmq.learner.collection.fleet.profiler import Profiler, bottleneck
from rollmq.workers.envs.video_recorder import record_video

SMALL = {"envs": 2, "horizon": 32, "workers": 1, "set": {"epochs": 1}}
fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open


@pytest.mark.parametrize(
    ("update", "wait", "work", "limit", "share"),
    [
        (1, 4, (3, 1), "simulators", 0.4),
        (1, 4, (4, 3), "inference", 0.6),
        (1, 4, (1, 0), "network", 0.6),
        (3, 2, (2, 0), "learner", 0.6),
        (3, 2, (5, 0), "simulators", 1.0),  # they work during the update, and still keep the learner waiting
    ],
)
def test_the_limit_is_the_part_that_takes_longest(update, wait, work, limit, share):
    profiler = Profiler()
    profiler.note_batch(-100, 0)
    assert not bottleneck(profiler.shares())["limit"]
    for start in (0, 5, 10):
        profiler.note_work("quick", 0.5, 0.5)
        for _ in range(2):
            profiler.note_work("slow", work[0] / 2, work[1] / 2)
        profiler.note_batch(start + update, start + update + wait)
    assert (bottleneck(profiler.shares())["limit"], profiler.shares()[limit]) == (limit, share)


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


@pytest.mark.skipif(not (shutil.which("chromium") or os.environ.get("CI")), reason="install chromium")
def test_status_and_the_dashboard_follow_a_live_run(cli):
    name, slow = "<img src=x onerror=alert(1)>", f"{ROOT}/tests/envs.py:costly"
    train = cli(
        "train", slow, "--envs", 4, "--workers", 2, "--steps", 10**8, "--set", "epochs=1", "--out", "run", "--run", name
    )
    until(lambda: len(metrics("run")) > 3)
    text = cli("status", "run").wait().out
    assert "Limited by the simulators" in text
    assert re.search(
        r"worker +host +pid +slots +version +steps +steps/s +restarts\n +\S+ +\S+ +\d+ +2 +[1-9]\d* +[\d,]+ +[1-9]",
        text,
    )
    server, url = dashboard(cli, "run")
    with sync_playwright() as playwright:
        quiet = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--no-proxy-server"]
        quiet.append("--host-resolver-rules=MAP * ~NOTFOUND , EXCLUDE 127.0.0.1")
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)
        page, asked, errors = browser.new_page(), [], []
        page.on("request", lambda request: asked.append(request.url))
        page.on("console", lambda message: errors.append(message.text))
        page.on("pageerror", errors.append)
        expect.set_options(timeout=60_000)
        page.goto(url)
        expect(page.locator("h2")).to_have_text(f"run {name}")
        expect(page.locator(".limit")).to_contain_text("Limited by the simulators")
        line = page.locator("[data-name=mean_return] polyline")
        expect(line).not_to_have_attribute("points", line.get_attribute("points"))
        expect(page.locator("figure[data-name=mean_return] figcaption")).to_have_text("mean_return: 4")
        children(train.pid, "rollmq.workers")[0].kill()
        expect(page.locator("tbody td:last-child", has_text="1")).to_have_count(1)
        train.stop()
        expect(page.locator("#notice")).to_contain_text("No learner is running")
        assert page.locator("#curves figure").count() == 3 and not errors
        assert set(asked) == {f"{url}/", f"{url}/state"}
        server.stop()
        expect(page.locator("#notice")).to_contain_text("does not answer")
        browser.close()


def test_the_dashboard_answers_only_to_its_own_name_or_to_the_token(cli, monkeypatch):
    shutil.copytree(ROOT / "tests/fixtures/run-1", "run")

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


def test_curves_follow_a_file_that_grows_and_is_trimmed():
    curves, file = Curves(Path()), Path("metrics.jsonl")
    assert curves.read() == {}
    lines = [json.dumps({"steps": n, "a": 2 * n, "b": None, "task_returns": [n]}) + "\n" for n in (1, 2, 3)]
    file.write_text("".join(lines)[:-5])
    assert curves.read() == {"a": [(1, 2), (2, 4)], "task_returns/0": [(1, 1), (2, 2)]}
    file.write_text(lines[0] + lines[1].replace("4", "5") + lines[2])
    assert curves.read()["a"] == [(1, 2), (2, 5), (3, 6)]
    file.write_text(lines[0] + "torn\n")
    with pytest.raises(rollmq.Error, match=r"Line 2 of metrics\.jsonl is damaged"):
        curves.read()


def test_a_band_is_over_the_runs_that_reach_each_step():
    steps, mean, low, high = plot.band([[(0, 0), (2, 4)], [(1, 0), (3, 8)]])
    assert [x.tolist() for x in (steps, mean, low, high)] == [[0, 1, 2, 3], [0, 1, 4, 8], [0, 0, 4, 8], [0, 2, 4, 8]]


def test_plot_joins_seeds_and_names_what_else_differs(cli):
    for name, seed, change in (("a", 0, {}), ("b", 1, {}), ("c", 0, {"lag": 1}), ("d", 0, {"env": "_$x^$<b>"})):
        file = shutil.copytree(ROOT / "tests/fixtures/run-1", Path(name)) / "settings.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"seed": seed, "lag": 0} | change))
    cli("plot", *"abcd", "--out", "new/p.svg", "--metric", "mean_q", "--metric", "value_loss").wait()
    texts = {node.text for node in ElementTree.parse("new/p.svg").iter()}
    assert {
        "CartPole-v1, dqn, lag=0 (2 runs)",
        "CartPole-v1, dqn, lag=1",
        "_$x^$<b>, dqn",
        "mean_q",
        "value_loss",
    } <= texts
    assert imageio.imread(plot.plot([Path("a")], ["mean_q"], Path("p.PNG"))).shape[:2] == (540, 960)
    for folder, metric, out, message in (
        ("a", "mean_p", "p.png", "mean_q"),
        ("a", "lr", "p.doc", "svg"),
        ("new", "lr", "p.png", "no run"),
    ):
        with pytest.raises(rollmq.UsageError, match=message):
            plot.plot([Path(folder)], [metric], Path(out))


def test_tensorboard_and_prometheus_get_the_runs_figures():
    address = f"127.0.0.1:{free_port()}"
    for iteration in rollmq.iterate("CartPole-v1", out="run", tensorboard=True, prometheus=address, run='a"b', **SMALL):
        if iteration.metrics["iteration"] == 3:
            until(lambda: b"rollmq_worker_slots{" in fetch(f"http://{address}/metrics").read())
            families = text_string_to_metric_families(fetch(f"http://{address}/metrics").read().decode())
            samples = {sample.name: sample for family in families for sample in family.samples}
            assert samples["rollmq_mean_return"].value == iteration.metrics["mean_return"]
            assert (samples["rollmq_steps_total"].value, samples["rollmq_worker_slots"].value) == (192, 2)
            assert samples["rollmq_workers"].labels == {"run": 'a"b'}
            break
    rollmq.train(resume=True, out="run", iterations=5, workers=1, prometheus=address)
    events = EventAccumulator("run/tensorboard").Reload().Scalars("value_loss")
    assert [(e.step, e.value) for e in events] == [(m["steps"], pytest.approx(m["value_loss"])) for m in metrics("run")]


@pytest.mark.parametrize("name", ["new/-a b.mp4", "a.gif"])
def test_a_video_has_a_frame_for_each_step(cli, name):
    folder = ROOT / "tests/fixtures/run-1"
    Path("one.json").write_text("[{}]")
    summary = cli(
        "eval", folder, "--episodes", 1, "--tasks", "one.json", "--max-episode-steps", 7, "--json", "--video", name
    ).summary()
    frames = np.array(imageio.mimread(name), int)
    assert summary["mean_length"] == 7 and frames.shape[1:3] == (400, 600) and np.abs(frames[0] - frames[-1]).max() > 50
    assert len(frames) == 8


def test_a_gif_is_written_as_it_goes_and_not_under_the_deadline_of_close():
    rng = np.random.default_rng(0)
    env = SimpleNamespace(reset=list, step=list, render=lambda: rng.integers(256, size=(128, 128, 3), dtype=np.uint8))
    record_video(env, "a.gif")
    with contextlib.closing(env):
        until(lambda: env.step() or (Path("a.gif").exists() and Path("a.gif").stat().st_size), 20)


def test_an_env_that_does_not_render_is_named(cli):
    rollmq.train(env := f"{ROOT}/tests/envs.py:Counter", out="run", iterations=1, **SMALL)
    assert "`render` returns an RGB array" in cli("eval", "run", env, "--video", "a.mp4").wait(1).err
    assert "ends in .mp4 or .gif" in cli("eval", "run", "--video", "a.txt").wait(2).err
