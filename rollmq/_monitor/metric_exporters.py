"""A run's figures for TensorBoard and Prometheus, each through its own library."""

import contextlib
import functools
import logging
import math
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from rollmq._imports import import_late
from rollmq._monitor.curves import scalars
from rollmq.brokers.security.listeners import cause_of, format_address, is_loopback, parse_address
from rollmq.schemas.errors import Error, UsageError

log = logging.getLogger("rollmq")

_COUNTERS = ("steps", "episodes", "dropped_rows", "restarts")
# Not a name that the fleet's figures or a counter's samples have, which a user may give to `iteration.log`.
_OWN_FAMILY = re.compile(r"(?!(workers|worker_.*|brokers|slots_without_worker|metric|time_share|.*_total)$)[a-z_]+")


@contextlib.contextmanager
def tensorboard(folder: Path, steps: int) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """What an earlier start wrote beyond `steps` is purged, as it is from metrics.jsonl."""
    import_late("tensorboard")
    from torch.utils.tensorboard import SummaryWriter

    with contextlib.ExitStack() as stack:
        purge_step = steps + 1

        @functools.cache
        def writer() -> SummaryWriter:  # made late, so that a run that fails to start leaves nothing behind
            return stack.enter_context(SummaryWriter(str(folder / "tensorboard"), purge_step=purge_step, flush_secs=10))

        def write(metrics: Mapping[str, Any]) -> None:
            nonlocal steps
            is_addition, steps = metrics["steps"] <= steps, max(steps, metrics["steps"])
            for name, value in scalars(metrics).items():
                if not (is_addition and name in ("iteration", "steps")):
                    writer().add_scalar(name, value, metrics["steps"])

        yield write


class _PrometheusCollector:
    def __init__(self, run: str, status: Callable[[], Mapping[str, Any]]) -> None:
        self.run, self.status, self.metrics = run, status, dict[str, float]()
        self._line, self._kept = dict[str, float](), dict[str, float]()

    def note(self, metrics: Mapping[str, Any]) -> None:
        """Evaluations, and values that are added to an iteration, come only now and then, so their newest stay."""
        found = scalars(metrics)
        if found["iteration"] > self._line.get("iteration", 0):
            self._line = found
            self._kept |= {name: value for name, value in found.items() if name.startswith("eval/")}
        else:
            self._kept |= {name: value for name, value in found.items() if name not in ("iteration", "steps")}
        self.metrics = self._kept | self._line

    def collect(self) -> Iterator[Any]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        def family(name: str, labels: list[str], samples: Mapping[Any, float]) -> Any:
            kind = CounterMetricFamily if name.removeprefix("worker_") in _COUNTERS else GaugeMetricFamily
            result = kind(f"rollmq_{name}", name.replace("_", " "), labels=["run", *labels])
            for values, sample in samples.items():
                result.add_metric([self.run, *values], sample)
            return result

        status, metrics = self.status(), self.metrics
        workers = status.get("workers", ())
        figures = {name: value for name, value in metrics.items() if _OWN_FAMILY.fullmatch(name)}
        others = {(name,): metrics[name] for name in metrics.keys() - figures.keys()}
        figures |= {"workers": len(workers), "brokers": len(status.get("brokers", ()))}
        figures |= {"slots_without_worker": status.get("slots_without_worker", math.nan)}
        yield from (family(name, [], {(): value}) for name, value in figures.items())
        yield family("metric", ["name"], others)
        yield family("time_share", ["part"], {(part,): x for part, x in status.get("time_shares", {}).items()})
        for name in ("slots", "version", "steps", "steps_per_second", "restarts"):
            yield family(f"worker_{name}", ["worker", "host"], {(w["name"], w["host"]): w[name] for w in workers})


def prometheus_address(address: str, insecure: bool) -> tuple[str, int]:
    host, port = parse_address(address, "--prometheus")
    if not insecure and not is_loopback(host, "--prometheus"):
        raise UsageError("--prometheus has no key, so anybody who reaches it sees the run. Add --insecure if so.")
    return host, port


@contextlib.contextmanager
def prometheus(
    address: str, insecure: bool, run: str, status: Callable[[], Mapping[str, Any]]
) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    host, port = prometheus_address(address, insecure)
    client, figures = import_late("prometheus_client"), _PrometheusCollector(run, status)
    registry = client.CollectorRegistry()
    registry.register(figures)
    try:
        server, _ = client.start_http_server(port, host, registry)
    except OSError as error:
        raise Error(f"Cannot listen on {address}: {cause_of(error)}. Choose another --prometheus.") from None
    log.info("Prometheus's metrics are at http://%s/metrics", format_address(host, server.server_port))
    try:
        yield figures.note
    finally:
        server.shutdown()
        server.server_close()
