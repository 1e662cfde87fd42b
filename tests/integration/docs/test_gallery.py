"""The gallery's simulators are too heavy for the tests, so its page is held to what benchmarks/gallery.py recorded."""

import json
import re

from support.paths import ROOT


def test_the_gallery_shows_the_commands_and_the_results_that_were_recorded():
    page = (ROOT / "docs/how-to/simulators/gallery.md").read_text()
    recorded = json.loads((ROOT / "benchmarks/results/gallery.json").read_text())["simulators"].values()
    assert re.findall(r"^pip install .*", page, re.M) == [one["install"] for one in recorded]
    assert re.findall(r"^rollmq train .*", page, re.M) == [one["command"] for one in recorded]
    for row, one in zip(re.findall(r"^\| \[.*", page, re.M), recorded, strict=True):
        versions, verdict = row.split(" | ")[2:]
        assert re.findall(r"\d[\d.]+", versions) == list(one["versions"].values())
        assert verdict.startswith("Yes") == one["recovers_exactly"]
