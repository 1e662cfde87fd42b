"""The page of `rollmq serve`, in a browser without internet."""

import hashlib
import json
import os
import subprocess
from pathlib import Path

import pytest
from gymnasium import spaces
from playwright.sync_api import expect

import rollmq
from support.policies import save_policy
from support.processes import until

pytestmark = pytest.mark.browser


@pytest.mark.parametrize(("path", "token"), [("", ""), ("/docs", "sésame ☃")])
def test_the_page_sends_a_request_and_shows_the_answer(cli, visit, path, token):
    pair = spaces.Dict({"<b>it's": spaces.Box(-1, 1, (2,))}), spaces.Box(-1, 1, (3,))
    save_policy("run", *pair)
    environment = os.environ | {"ROLLMQ_TOKEN": token}
    page = visit(
        cli("serve", "run", "--follow", "--listen", "127.0.0.1:0", env=environment),
        path,
        viewport={"width": 390, "height": 800},
    )
    if token:
        page.get_by_label("Token").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("does not take that token")
        assert "it's" not in page.content()
        page.get_by_label("Token").fill(token)
        page.keyboard.press("Enter")
    expect(page.locator("#description")).to_contain_text("<b>it's")
    page.get_by_role("button", name="Send").click()
    expect(page.locator("#outcome")).to_contain_text("200 OK")

    obs = {"<b>it's": [0.5, -0.25]}
    page.locator("#body").fill(json.dumps({"obs": obs}))
    page.get_by_role("button", name="Send").click()
    expect(page.locator("#outcome")).to_contain_text("200 OK")
    answer = page.locator("#answer").inner_text()
    assert json.loads(answer)["action"] == rollmq.load("run").act(obs).tolist()
    command = f"{page.locator('#curl').inner_text()} --noproxy '*'"
    assert subprocess.run(command, shell=True, env=environment, capture_output=True, text=True).stdout == answer
    assert page.evaluate("document.documentElement.scrollWidth") == 390

    def sha256_of_an_answer():
        page.get_by_role("button", name="Send").click()
        expect(page.locator("#outcome")).to_contain_text("200 OK")
        return json.loads(page.locator("#answer").inner_text())["sha256"]

    save_policy("run", *pair, seed=1)
    newer = hashlib.sha256(Path("run/policy.onnx").read_bytes()).hexdigest()
    until(lambda: sha256_of_an_answer() == newer != json.loads(answer)["sha256"])
    expect(page.locator("#description")).to_contain_text(newer)

    page.locator("#body").fill('{"obs": 1}')
    page.get_by_role("button", name="Send").click()
    expect(page.locator("#outcome")).to_contain_text("422")
