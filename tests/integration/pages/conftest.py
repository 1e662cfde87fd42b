"""A real browser, which can reach this machine alone."""

import os
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from support.processes import until

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--no-proxy-server"]
OFFLINE = "--host-resolver-rules=MAP * ~NOTFOUND , EXCLUDE 127.0.0.1"


@pytest.fixture(scope="module")
def browser():
    if not (shutil.which("chromium") or os.environ.get("CI")):
        pytest.skip("install chromium")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=[*QUIET, OFFLINE])
        yield browser
        browser.close()


@pytest.fixture
def visit(browser):
    """`visit(command)` opens the address that a server has printed. No page may fail, or ask any other address."""
    pages, faults = [], []

    def open_page(command, path="", script="", **options):
        url = until(lambda: re.search(r"http://[\d.]+:\d+", command.err))[0]
        pages.append(page := browser.new_page(**options))
        page.on("pageerror", faults.append)
        page.on("dialog", faults.append)
        page.on("console", lambda message: "Failed to load resource" in message.text or faults.append(message.text))
        page.on("request", lambda request: request.url.startswith(url) or faults.append(request.url))
        page.add_init_script(script)
        page.goto(url + path, timeout=60_000)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert not faults
