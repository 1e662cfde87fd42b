"""The dashboard, in a browser without internet."""

import json
import os
import re
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
from matplotlib.image import imread
from playwright.sync_api import expect
from redis import Redis

from rollmq.brokers.control.redis_keys import Keys
from rollmq.learner.events.event import Event
from rollmq.learner.events.event_file import EventFile
from support.forking import program_pid
from support.paths import FIXTURES
from support.processes import free_port, started, until
from support.training import metrics

pytestmark = pytest.mark.browser

MARKUP = "<img src=x onerror=alert(1)>"
PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True}
ANY_PORT = ("--listen", "127.0.0.1:0")
ENV = """
    import os, time, gymnasium as gym

    class Switched(gym.Wrapper):
        def step(self, action):
            time.sleep(0.05 if os.path.exists("slow") else 0.002)
            if os.path.exists("broken"):
                return None, float("nan"), False, False, {}
            return super().step(action)

    def make():
        return Switched(gym.make("CartPole-v1"))
"""
# Notes each text of a chart's last drawing, and whether all of it lies within the canvas.
NOTE_LABELS = """
    const { fillText, clearRect } = CanvasRenderingContext2D.prototype;
    CanvasRenderingContext2D.prototype.clearRect = function (...all) {
        this.canvas.labels = [];
        clearRect.apply(this, all);
    };
    CanvasRenderingContext2D.prototype.fillText = function (text, x, y) {
        const box = this.measureText(text), side = this.textAlign === "right" ? "y" : "x";
        const isWhole = x - box.actualBoundingBoxLeft >= 0 && x + box.actualBoundingBoxRight <= this.canvas.width;
        this.canvas.labels.push([side, text, isWhole]);
        fillText.call(this, text, x, y);
    };
"""


def save_run(folder, lines, **settings):
    Path(folder).mkdir(parents=True, exist_ok=True)
    stored = json.loads((FIXTURES / "run-2-native/settings.json").read_text())
    Path(folder, "settings.json").write_text(json.dumps(stored | {"iterations": None, "steps": 10**6} | settings))
    with Path(folder, "metrics.jsonl").open("a") as file:
        file.writelines(json.dumps(line) + "\n" for line in lines)


def numbered(values, name="mean_return", first=1):
    return [{"iteration": n, "steps": 100 * n, name: value} for n, value in enumerate(values, first)]


def figure(page, name):
    return page.locator(f'#figures [data-name="{name}"] dd')


def chart(page, name="mean_return"):
    return page.locator(f'figure[data-name="{name}"]')


def drawn(page, name="mean_return"):
    """The points of each line, as the chart library has them."""
    steps, *lines = chart(page, name).evaluate("figure => figure.chart.plot?.data ?? [[]]")
    return [{x: y for x, y in zip(steps, line, strict=True) if y is not None} for line in lines]


def test_a_live_run_from_before_its_start_to_each_of_its_ends(cli, visit, write):
    server = cli("dashboard", "run", *ANY_PORT)
    page = visit(server)
    expect(page.locator("#notice")).to_have_text("Waiting for a run in run, which does not exist yet.")
    small = ["--envs", 2, "--workers", 2, "--horizon", 8, "--set", "epochs=1", "--reseed-steps", 20, "--run", MARKUP]
    train = cli("train", f"{write('env.py', ENV)}:make", "--steps", 1_000_000, "--out", "run", *small)

    expect(page.locator("#state")).to_have_text("running")
    expect(figure(page, "steps")).to_have_text(re.compile(r"[1-9][\d,]* of 1,000,000"))
    expect(figure(page, "done")).to_have_text(re.compile(r"\d%"))
    expect(figure(page, "time left")).to_have_text(re.compile(r"\d+ (d|h|min)"))
    expect(page.locator("#limit")).to_contain_text(re.compile("simulators.* Each worker has one env.* more --envs"))
    expect(page.locator("#notice")).to_be_empty()

    pid = page.locator("#fleet tbody td:nth-child(4)").first.inner_text()
    next(worker for worker in started("rollmq.workers") if str(program_pid(worker.pid)) == pid).kill()
    expect(page.locator("[data-kind=died]")).to_contain_text(f"pid {pid}) died of SIGKILL")
    expect(page.locator("#warning")).to_contain_text("died of SIGKILL")
    expect(page.locator("[data-kind=joined]").first).to_contain_text("in place of one that died")
    expect(page.locator("[data-kind=restore]").first).to_contain_text("steps again")
    before = len(metrics("run"))
    until(lambda: len(metrics("run")) > before + 150)

    Path("slow").touch()  # two envs can now make 40 steps a second at most
    until(lambda: float(figure(page, "steps/s now").inner_text().replace(",", "")) <= 41)
    assert metrics("run")[-1]["steps_per_second"] > 41
    Path("slow").unlink()

    def ends_as(state, why):
        expect(page.locator("#state")).to_have_text(state)
        expect(page.locator("#reason")).to_contain_text(why)
        expect(page.locator("#when")).to_contain_text(re.compile(r"\d\d:\d\d:\d\d, (just now|\d min ago)"))
        expect(figure(page, "time left")).to_have_count(0)

    train.stop()
    ends_as("stopped", "Ctrl-C or a signal")
    resume = "train", "--resume", "--out", "run", "--workers", 1
    train = cli(*resume)
    expect(page.locator("#state")).to_have_text("running")
    os.kill(train.pid, 9)
    ends_as("killed", "SIGKILL")
    cli(*resume, "--iterations", len(metrics("run")) + 1).wait()
    ends_as("finished", "It reached --iterations")
    expect(figure(page, "done")).to_have_text("100%")
    Path("broken").touch()
    cli(*resume, "--steps", 1_000_000).wait(1)
    ends_as("failed", "the reward is nan")

    page.reload()
    for kind, count in {"died": 1, "stopped": 1, "killed": 1, "finished": 1, "failed": 1, "resumed": 3}.items():
        expect(page.locator(f"[data-kind={kind}]")).to_have_count(count)
    page.get_by_text("Settings", exact=True).click()
    expect(page.locator("#settings [data-name=run] dd")).to_have_text(MARKUP)
    server.stop()
    expect(page.locator("#notice")).to_contain_text("does not answer")


def test_history_holds_still_with_its_spikes_and_a_damaged_line_costs_no_other(cli, visit):
    values = np.random.default_rng(0).normal(size=3000)
    values[[776, 1234]] = 90, -90
    save_run("run", numbered(values))
    page = visit(cli("dashboard", "run", *ANY_PORT))
    (before,) = until(lambda: drawn(page))
    assert len(before) <= 1000 and (before[77_700], before[123_500]) == (90, -90)
    with open("run/metrics.jsonl", "a") as file:
        file.write('{"iteration": 3001, "ste\n')
    save_run("run", numbered([0.5] * 7, first=3002))
    expect(page.locator("#notice")).to_contain_text(re.compile(r"Line 3001 of \S+ is damaged"))
    expect(chart(page).locator("figcaption b")).to_have_text("0.5")
    (after,) = drawn(page)
    assert [point for point in after.items() if point[0] < 299_000] == [
        one for one in before.items() if one[0] < 299_000
    ]

    box = chart(page).locator(".u-over").bounding_box()
    page.mouse.move(box["x"] + 0.2 * box["width"], box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + 0.3 * box["width"], box["y"] + 50, steps=3)
    page.mouse.up()
    until(lambda: drawn(page)[0].keys() >= set(range(65_000, 85_000, 100)), what="every point of the chosen part")
    page.get_by_label("Smoothing").fill("3")
    raw, smooth = until(lambda: lines if len(lines := drawn(page)) == 2 else None)
    assert raw[77_700] == 90 and smooth[77_700] == pytest.approx(values[769:777].mean())
    chart(page).locator(".u-over").dblclick()
    until(lambda: max(drawn(page)[0]) == 300_800)


def test_a_metric_that_turns_nan_says_so_and_a_rate_has_no_tick_above_one(cli, visit):
    constant = {"success_rate": 1, "steps_per_second": 123456.7, "mean_length": None}
    save_run("run", [one | constant for one in numbered([None, 1, None, 2])])
    page = visit(cli("dashboard", "run", *ANY_PORT), script=NOTE_LABELS, viewport={"width": 1400, "height": 900})
    expect(chart(page).locator("figcaption b")).to_have_text("2")
    save_run("run", numbered([None], first=5))
    for name in ("mean_return", "mean_length"):
        expect(chart(page, name).locator("figcaption b")).to_have_text("NaN")
    for key, text in (("End", "NaNat 500"), ("ArrowLeft", "2at 400"), ("ArrowLeft", "NaNat 300")):
        chart(page).locator(".plot").press(key)
        expect(chart(page).locator(".tip")).to_have_text(text)

    def labels(name):
        return chart(page, name).locator("canvas").evaluate("canvas => canvas.labels")

    assert [text for _, text, _ in labels("mean_return")].count("\N{MULTIPLICATION SIGN}") == 2
    assert not [text for side, text, _ in labels("mean_length") if side == "y"]
    assert max(float(text) for side, text, _ in labels("success_rate") if side == "y") == 1
    assert len({plot.bounding_box()["y"] for plot in page.locator(".plot").all()}) == 1  # no caption takes two lines


def test_the_list_follows_folders_that_come_and_go_and_counts_the_rows_out_of_view(cli, visit):
    for number in range(12):
        save_run(f"runs/{number}", numbered([number]))
    page = visit(cli("dashboard", "runs", *ANY_PORT))
    expect(page.locator("#runs .table + p")).to_have_text("12 rows", use_inner_text=True)
    page.get_by_role("button", name="3", exact=True).click()
    expect(figure(page, "mean return")).to_have_text("3")
    os.rename("runs/3", "runs/moved")
    expect(page.locator("#runs tbody button")).to_have_text([*(str(n) for n in range(12) if n != 3), "moved"])
    expect(page.locator("#name")).not_to_have_text("3")
    shutil.rmtree("runs")
    expect(page.locator("#notice")).to_contain_text("Waiting for a run")
    expect(page.locator("main > :visible")).to_have_count(0)


def test_axis_labels_are_whole_and_tell_the_ticks_apart(cli, visit):
    ranges = {"a": (-0.000712, 0.0000493), "b": (1000.001, 1000.002), "c": (-3e300, 1e300), "d": (1e-40, 3e-40)}
    ranges |= {"e": (-123456789, -123456000), "f": (7, 7), "g": (0, 0), "__proto__": (1, 2), MARKUP: (1e30, 1e30)}
    ends = 123_456_789_000, 123_456_789_100
    save_run("run", [{"steps": ends[n], "mean_return": n} | {k: pair[n] for k, pair in ranges.items()} for n in (0, 1)])
    page = visit(cli("dashboard", "run", *ANY_PORT), script=NOTE_LABELS, **PHONE)
    page.get_by_text("All other metrics").click()
    for name, (low, high) in ranges.items():
        chart(page, name).scroll_into_view_if_needed()
        labels = until(lambda name=name: chart(page, name).locator("canvas").evaluate("canvas => canvas.labels"))
        assert all(is_whole for _, _, is_whole in labels) and any(side == "x" for side, _, _ in labels), labels
        ticks = [float(text.replace(",", "")) for side, text, _ in labels if side == "y"]
        margin = high / 8 - low / 8 or abs(high) / 8 or 1
        assert len(set(ticks)) == len(ticks) > 1 and low - margin <= min(ticks) < max(ticks) <= high + margin, labels


def test_runs_share_axes_and_give_their_values_to_pointer_and_keyboard(cli, visit):
    for name, seed in ((MARKUP, 1), ("b", 2)):
        lines = [one | {"success_rate": 0.5, "eval/mean_return": 1} for one in numbered([seed, 10 * seed, 100 * seed])]
        save_run(f"runs/{name}", lines, seed=seed)
    shutil.copytree(FIXTURES / "run-1", "old")
    page = visit(cli("dashboard", "runs", "old", *ANY_PORT))
    expect(page.locator("#runs tbody button")).to_have_text(["old", f"runs/{MARKUP}", "runs/b"])
    expect(page.locator("#runs tbody tr").last).to_contain_text("seed=2")
    expect(page.locator("#first figcaption :first-child")).to_contain_text(
        ["eval/mean_return", "success_rate", "mean_return"]
    )
    page.get_by_label("Draw old").press("Space")
    until(lambda: drawn(page) == [{100: 1, 200: 10, 300: 100}, {100: 2, 200: 20, 300: 200}])
    tip, over = chart(page).locator(".tip > div"), chart(page).locator(".u-over")
    over.hover(position={"x": 0.66 * over.bounding_box()["width"], "y": 20})
    expect(tip).to_have_text(["runs/b20at 200", f"runs/{MARKUP}10at 200"])
    page.mouse.move(0, 0)
    expect(tip).to_have_count(0)
    for key, text in (("Home", "2at 100"), ("ArrowRight", "20at 200"), ("End", "200at 300")):
        chart(page).locator(".plot").press(key)
        expect(tip.first).to_have_text(f"runs/b{text}")
    page.keyboard.press("+")
    for name in ("mean_return", "success_rate"):
        until(lambda name=name: chart(page, name).evaluate("figure => figure.chart.plot.scales.x.min") == 150)
    page.get_by_role("button", name="old", exact=True).press("Enter")
    expect(page.locator("#name")).to_have_text("old")
    expect(page.locator("#state")).to_have_text("finished")
    expect(page.get_by_role("button", name="old", exact=True)).to_be_focused()


def test_a_table_of_a_thousand_keeps_its_scrolling_focus_and_selection_on_a_phone(cli, visit, redis):
    def publish(steps, first=0):
        own = {"host": MARKUP, "version": 1, "steps_per_second": 2.5, "restarts": 0, "steps": steps}
        workers = [own | {"name": f"w{n}", "pid": 7000 + n, "slots": 1, "steps": steps + n} for n in range(first, 1000)]
        status = {"workers": workers, "gateways": [own | {"name": "g", "pid": 1, "ports": ["127.0.0.1:1"]}]}
        status |= {"clients": [{"name": MARKUP, "used": 5, "dropped": 9, "silent_seconds": 70, "reason": "it lags"}]}
        status |= {"brokers": [], "time_shares": {}, "limit_words": "", "version": 1, "slots": 1000, "steps": steps}
        with Redis.from_url(redis.url) as server:
            server.mset({Keys("big").key("learner"): "1", Keys("big").key("status"): json.dumps(status)})

    publish(100, first=1)
    page = visit(cli("dashboard", "--redis", redis.url, *ANY_PORT), **PHONE)
    table, rows = page.locator("#fleet .table"), page.locator("#fleet tbody tr")
    expect(rows).to_have_count(100)
    page.get_by_role("button", name="Show all").click()
    expect(rows).to_have_count(1001)
    table.evaluate("table => table.scrollTo(150, 9000)")
    table.focus()
    page.get_by_text("7345", exact=True).evaluate("cell => getSelection().selectAllChildren(cell)")
    top = rows.nth(344).bounding_box()["y"]
    publish(200)
    expect(figure(page, "steps")).to_have_text("200")
    expect(rows.nth(344)).to_contain_text("545")
    expect(table).to_be_focused()
    assert table.evaluate("table => [table.scrollLeft, `${getSelection()}`]") == [150, "7345"]
    assert rows.nth(344).bounding_box()["y"] == top and page.evaluate("document.documentElement.scrollWidth") == 390

    table.locator("th button", has_text="pid").press("Enter")
    expect(rows.first).to_contain_text("w999")
    page.locator("#fleet input").fill("client")
    expect(rows).to_have_text([f"{MARKUP}client591 min 10 sMost of its steps are dropped, because it lags"])
    page.locator("#fleet input").fill("7998")
    expect(rows).to_contain_text(["w998"])


def test_events_and_bars_are_readable_in_dark_mode_on_a_phone(cli, visit):
    save_run(name := "a_long_name_without_any_space_" * 5, numbered([1, 2]), steps=2000, env=MARKUP * 9)
    file, command = EventFile(Path(name)), f"rollmq replay '{name}/{MARKUP}.json'"
    crash = Event(
        "crash",
        f"{MARKUP}. To repeat it: {command}\nTraceback: {name}",
        warning=True,
        command=command,
        time=time.time(),
    )
    file.add([crash, Event("restore", "Restoring", key="0", share=0.25, time=time.time())])
    page = visit(cli("dashboard", name, *ANY_PORT), color_scheme="dark", **PHONE)
    expect(page.locator("[data-kind=restore] .bar")).to_have_attribute("aria-valuenow", "25")
    page.get_by_text("Settings", exact=True).click()
    expect(page.locator("[data-kind=crash] p")).to_have_text(f"{MARKUP}. To repeat it:")
    page.locator("[data-kind=crash] summary").click()
    page.locator("[data-kind=crash] code").click()
    file.add([Event("restore", "Restored", key="0", share=1, time=time.time()), Event("joined", "", time=time.time())])
    expect(page.locator("[data-kind=restore] p")).to_have_text("Restored")
    expect(page.locator("[data-kind=crash] pre")).to_be_visible()
    assert page.evaluate("`${getSelection()}`") == command
    assert page.evaluate("document.documentElement.scrollWidth") == 390

    page.locator("#progress .bar").screenshot(path="bar.png")  # which is a tenth full
    brightness = imread("bar.png")[4, :, :3].mean(1)
    assert brightness[20] > 0.6 > 0.3 > brightness[200]
    chart(page).locator(".u-over").tap(position={"x": 150, "y": 20})
    expect(chart(page).locator(".tip")).to_have_text("1at 100")


def test_any_token_is_accepted_and_the_page_asks_for_one_that_has_changed(cli, visit):
    def dashboard(token):
        return cli("dashboard", "run", "--listen", f"127.0.0.1:{port}", env=os.environ | {"ROLLMQ_TOKEN": token})

    save_run("run", numbered([1]))
    port = free_port()
    page = visit(server := dashboard("sésame ☃"), http_credentials={"username": "", "password": "sésame ☃"})
    expect(figure(page, "mean return")).to_have_text("1")
    server.stop()
    dashboard("größer")
    save_run("run", numbered([2], first=2))
    expect(page.get_by_label("Token")).to_be_focused()
    expect(page.locator("#notice")).to_contain_text("needs its token")
    page.keyboard.insert_text("größer")
    page.keyboard.press("Enter")
    expect(figure(page, "mean return")).to_have_text("2")
    expect(page.locator("#login")).to_be_hidden()
