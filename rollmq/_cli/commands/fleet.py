"""`rollmq worker`, `rollmq gateway` and `rollmq broker`: the parts of a fleet, each started on its own."""

import contextlib
import logging
import time
from typing import Any

from rollmq._cli.interrupts import allow_longer_stop
from rollmq._config.external import open_listeners
from rollmq._config.loading import gather, gather_asked
from rollmq._config.per_command_settings import BrokerSettings, GatewaySettings, WorkerSettings
from rollmq._config.redis_access import redis_access
from rollmq._config.unused_settings import warn_of_unused
from rollmq._sweep.fleet.worker_lanes import serve_runs_and_sweeps
from rollmq.brokers.control.redis_connection import reach
from rollmq.brokers.data import proxy
from rollmq.brokers.security.listeners import is_loopback
from rollmq.schemas.errors import UsageError
from rollmq.workers.supervision.launch_spec import Launch, named_env_source, policy_source
from rollmq.workers.supervision.liveness_file import liveness_probe
from rollmq.workers.supervision.supervisor import Supervisor

log = logging.getLogger("rollmq")


def run_workers(env: str, keywords: dict[str, Any]) -> None:
    settings = WorkerSettings(**gather(WorkerSettings, keywords))
    source = named_env_source(env, settings.env_args, settings.wrappers)
    probe = liveness_probe(settings.heartbeat)
    url, keys = redis_access(settings, "worker")
    reach(url, settings.connect_timeout)
    policy = policy_source(settings.policy)
    launch = Launch(
        env=source,
        redis=url,
        run=settings.run,
        max_slots=settings.max_slots,
        wait=settings.wait,
        keys=keys,
        policy=policy,
        drain=settings.drain,
    )
    allow_longer_stop(settings.drain)
    serve_runs_and_sweeps(launch, settings.procs, probe)


def run_gateway(keywords: dict[str, Any]) -> None:
    settings = GatewaySettings(**gather(GatewaySettings, keywords))
    with contextlib.ExitStack() as stack:
        (url, keys), gateway_ports = redis_access(settings, "worker"), open_listeners(settings, stack)
        reach(url, settings.connect_timeout)
        launch = Launch(
            env=None, redis=url, run=settings.run, wait=settings.wait, gateway_ports=gateway_ports, keys=keys
        )
        supervisor = stack.enter_context(contextlib.closing(Supervisor()))
        supervisor.add_workers(launch, 1)
        while supervisor.alive:
            time.sleep(0.1)
        if supervisor.error:
            raise supervisor.error


def run_broker(keywords: dict[str, Any]) -> None:
    given, asked = gather_asked(BrokerSettings, keywords)
    settings = BrokerSettings(**given)
    warn_of_unused(settings, asked)
    (host, port), (url, keys) = proxy.parse_bind(settings.bind), redis_access(settings, "broker")
    if not (keys or settings.insecure or is_loopback(host, "--bind")):
        raise UsageError(
            f"--bind {settings.bind} faces the network. Make keys with `rollmq keygen DIR` and add --keys, or, on a "
            "network that you trust, add --insecure."
        )
    if settings.advertise and not (port and proxy.parse_bind(settings.advertise, "--advertise")[1]):
        raise UsageError("--advertise needs fixed ports. Give it and --bind a port other than 0.")
    reach(url, settings.connect_timeout)
    relay_port = settings.relay_port or (None if port else 0)  # fixed ports are planned, so none is added unasked
    proxy.serve(url, settings.run, settings.bind, settings.advertise or "", keys, relay_port)
