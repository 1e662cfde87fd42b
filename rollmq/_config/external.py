"""From the settings for external simulators to a gateway's launch."""

import contextlib
import importlib.util
import logging
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from rollmq.brokers.security.listeners import address_of, is_loopback, open_listener, parse_address
from rollmq.brokers.security.tls import client_address, find_certificate
from rollmq.learner.storage.file_io import read_bytes
from rollmq.schemas.errors import SpaceError, UsageError, sentence
from rollmq.schemas.settings import DEFAULT_ADDRESS, ListenerSettings
from rollmq.schemas.spaces.description import EnvSpaces
from rollmq.schemas.spaces.spaces_file import read_spaces
from rollmq.schemas.wire.run_spec import RunSpec
from rollmq.workers.supervision.launch_spec import EnvSource, GatewayPorts, env_source

log = logging.getLogger("rollmq")

MAX_FILE_BYTES = 4 << 20


def listeners_of(settings: ListenerSettings) -> dict[str, str]:
    """The addresses that a gateway listens at, by the names of their flags."""
    addresses = {"listen": settings.listen or (None if settings.rllink else DEFAULT_ADDRESS), "rllink": settings.rllink}
    return {name: address for name, address in addresses.items() if address}


def check_listeners(settings: ListenerSettings, is_local: Callable[[str], bool]) -> None:
    """`is_local` says whether only the gateway's own machine can reach a host."""
    host = parse_address(settings.rllink, "--rllink")[0] if settings.rllink else ""
    if host and not settings.insecure and not is_local(host):
        raise UsageError("RLlink has no token, so anybody who reaches it can feed the run. Add --insecure if so.")
    if find_certificate(settings.tls_cert, settings.tls_key) and "listen" not in listeners_of(settings):
        raise UsageError("RLlink's clients cannot speak TLS, so --tls-cert is for --listen. Add that, or leave it out.")


def open_listeners(
    settings: ListenerSettings, stack: contextlib.ExitStack, spaces: EnvSpaces | None = None
) -> GatewayPorts:
    check_listeners(settings, lambda host: is_loopback(host, "--rllink"))
    if settings.rllink and not importlib.util.find_spec("onnx"):
        raise UsageError("--rllink needs onnx, which the slim install leaves out. Run `pip install onnx`.")
    fds, ports, certificate = [-1, -1], [], find_certificate(settings.tls_cert, settings.tls_key)
    for index, name in enumerate(("listen", "rllink")):
        if address := listeners_of(settings).get(name):
            guarded = not index and not settings.insecure
            listener = stack.enter_context(open_listener(address, f"--{name}", guarded))
            fds[index] = listener.fileno()
            ports.append(client_address(address_of(listener), None if index else certificate))
            log.info("%s connect to %s", ("Clients", "RLlink's clients")[index], ports[-1])
    return GatewayPorts((fds[0], fds[1]), tuple(ports), spaces, certificate, settings.insecure)


def spaces_source(given: Any, spec: RunSpec, env_args: dict[str, Any]) -> tuple[EnvSource | None, EnvSpaces | None]:
    """An env for the gateway to build once; or the spaces, from a file or from the dict that one would hold."""
    if given is None:
        return None, None
    given = os.fspath(given) if isinstance(given, os.PathLike) else given
    if not isinstance(given, dict) and not (isinstance(given, str) and given.lower().endswith(".json")):
        return env_source(given, env_args), None
    where = "spaces_from" if isinstance(given, dict) else given
    try:
        if isinstance(given, str):
            given = read_bytes(Path(given), MAX_FILE_BYTES).decode("utf-8-sig")
        spaces = read_spaces(msgspec.json.decode(given) if isinstance(given, str) else given, spec.max_items)
    except UnicodeError:
        raise UsageError(f"{where} is not UTF-8 text, which JSON requires. Save it as UTF-8.") from None
    except (msgspec.DecodeError, RecursionError) as error:
        hint = " For a missing bound, write null." * bool(re.search(r"(?i)[:,\[]\s*-?inf", given))
        raise UsageError(f"{where} is not valid JSON: {error}.{hint}") from None
    except SpaceError as error:
        raise UsageError(sentence(f"{where}: {error}")) from None
    if sorted(spaces.policies) != spec.policies.names:
        raise UsageError(
            f"{where} has spaces for {sorted(spaces.policies)}, but the run's policies are {spec.policies.names}. "
            "Map agents to each with --agent-policy 'PATTERN=NAME'."
        )
    return None, msgspec.structs.replace(spaces, multi_agent=spaces.multi_agent or bool(spec.agent_policies))
