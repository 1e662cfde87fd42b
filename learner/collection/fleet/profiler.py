"""Where a run's time goes, and so what limits it."""

from collections import Counter, deque

WINDOW_SECONDS = 10.0
ADVICE = {
    "simulators": "Add workers, or make the envs faster; where their speeds differ, try --stream.",
    "inference": "Add workers, or use a smaller network.",
    "network": "Raise --horizon or --lag, use --compress zstd, or add brokers.",
    "learner": "Take fewer gradient steps, or use --device cuda. With --lag 1, envs can step during the update.",
}
_ONE_ENV = "Each worker has one env, so a further one would have nothing to do."
ADVICE_WITH_ONE_ENV_EACH = {
    "simulators": f"{_ONE_ENV} Make the env faster, or start a run with more --envs and as many more workers.",
    "inference": f"{_ONE_ENV} Use a smaller network, or start a run with more --envs.",
}
ADVICE_WITHOUT_ENVS = {
    "simulators": "Connect more simulators, or make them faster.",
    "inference": "Add gateways, or use a smaller network.",
}


class Profiler:
    """Each batch is as slow as its busiest worker. The part of the learner's wait beyond that was spent in transit."""

    def __init__(self) -> None:
        self._work: dict[str, tuple[float, float]] = {}  # of each worker since the last batch: all, and inference
        self._rounds: deque[tuple[float, dict[str, float]]] = deque()
        self._elapsed = 0.0
        self._last: float | None = None

    def note_work(self, worker: str, seconds: float, inference: float) -> None:
        before = self._work.get(worker, (0.0, 0.0))
        self._work[worker] = before[0] + seconds, before[1] + min(inference, seconds)

    def note_batch(self, asked: float, now: float) -> None:
        """The first is left out, because it includes the start-up."""
        (busy, inference), last = max(self._work.values(), default=(0.0, 0.0)), self._last
        self._work, self._last = {}, now
        if last is None:
            return
        spent = {"simulators": busy - inference, "inference": inference, "network": max(now - asked - busy, 0.0)}
        self._rounds.append((now - last, spent | {"learner": asked - last}))
        self._elapsed += now - last
        while len(self._rounds) > 1 and (
            self._elapsed - self._rounds[0][0] > WINDOW_SECONDS or len(self._rounds) > 200
        ):
            self._elapsed -= self._rounds.popleft()[0]

    def shares(self) -> dict[str, float]:
        """Of the wall time. Where sampling and learning overlap, they add up to more than 1."""
        totals: Counter = Counter()
        for _, spent in self._rounds:
            totals.update(spent)
        return {part: round(min(totals[part] / self._elapsed, 1.0), 3) for part in totals if self._elapsed > 0}


def bottleneck(shares: dict[str, float], most_envs: int) -> dict[str, object]:
    """`most_envs` counts the env objects of the worker that has the most. One such object cannot be split."""
    if not shares:
        return {"time_shares": {}, "limit": "", "limit_words": ""}
    part = max(shares, key=shares.__getitem__)
    advice = (ADVICE | {0: ADVICE_WITHOUT_ENVS, 1: ADVICE_WITH_ONE_ENV_EACH}.get(most_envs, {}))[part]
    words = f"Limited by {'' if part == 'inference' else 'the '}{part}: {shares[part]:.0%} of the time. {advice}"
    return {"time_shares": shares, "limit": part, "limit_words": words}
