"""Draws the recorded learning curves into docs/images/learning.png. Needs the extra "bench"."""

import json

from learning import CURVES, RESULTS, ROOT
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

TITLES = {
    "impala": "IMPALA, CartPole",
    "dqn": "DQN, CartPole",
    "sac": "SAC, Pendulum",
    "acrobot": "PPO, Acrobot",
    "lander": "PPO, LunarLander",
    "cheetah": "PPO, HalfCheetah",
    "hopper": "PPO, Hopper",
}


def main():
    curves, results = json.loads(CURVES.read_text()), json.loads(RESULTS.read_text())
    figure = Figure(figsize=(12, 5.5), layout="constrained")
    for place, (name, title) in enumerate(TITLES.items(), 1):
        axes = figure.add_subplot(2, 4, place, title=title)
        for colour, (label, seeds) in enumerate(curves[name].items()):
            for index, points in enumerate(seeds):
                axes.plot(*zip(*points, strict=True), color=f"C{colour}", linewidth=1, label=None if index else label)
        target = next(one["at_least"] for one in results[name]["figures"] if "at_least" in one)
        axes.axhline(target, color="grey", linestyle=":", label="eval's target")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.legend(frameon=False, fontsize=8, loc="lower right")
    figure.supxlabel("env steps")
    figure.supylabel("mean_return in training")
    figure.savefig(ROOT / "docs/images/learning.png", dpi=90)


if __name__ == "__main__":
    main()
