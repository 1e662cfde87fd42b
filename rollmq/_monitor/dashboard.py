"""`rollmq dashboard`: one page, which asks each second for the state of its runs, and for curves when they change."""

import base64
import hmac
import json
import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import msgspec
import uvicorn
from fastapi import Depends, FastAPI, HTTPException, Query, Request, Response

from rollmq._config.per_command_settings import DashboardSettings
from rollmq._monitor import live_run
from rollmq._monitor.dashboard_data import DashboardData
from rollmq._pages import page
from rollmq.brokers.security.listeners import parse_address, token
from rollmq.brokers.security.tls import open_http_port
from rollmq.schemas.errors import UsageError

log = logging.getLogger("rollmq")

MAX_SMOOTHING = 1 << 16


def serve(folders: Sequence[Path], keywords: dict[str, Any]) -> None:
    folders = [folder.expanduser() for folder in folders]
    given = live_run.address_given(DashboardSettings, folders[0] if len(folders) == 1 else None, keywords)
    settings = DashboardSettings(**given)
    if not folders and not settings.redis:
        raise UsageError("Name the run's folder, or its Redis with --redis URL.")
    for file in filter(Path.is_file, folders):
        raise UsageError(f"{file} is a file. Give the folder that is --out in training, or a folder of such folders.")
    address: dict[str, Any] = {name: given[name] for name in ("redis", "run", "keys") if name in given}
    listener, url, tls = open_http_port(settings.listen, settings.tls_cert, settings.tls_key, settings.insecure)
    with listener:
        names = None if settings.insecure else ("localhost", parse_address(settings.listen, "--listen")[0])
        config = uvicorn.Config(
            application(folders, address, names), lifespan="off", log_level="error", timeout_graceful_shutdown=2, **tls
        )
        log.info("The dashboard is at %s", url)
        uvicorn.Server(config).run([listener])


def application(folders: Sequence[Path], address: dict[str, Any], hosts: tuple[str, ...] | None) -> FastAPI:
    data, html = DashboardData(folders, address), page("dashboard")

    async def admit(request: Request) -> None:
        if token():
            if not _has_token(request.headers.get("authorization", "")):
                # The open page asks for a new token itself. The browser's own dialog would hold up its request.
                challenge = (
                    "Bearer" if "x-requested-with" in request.headers else 'Basic realm="rollmq", charset="UTF-8"'
                )
                raise HTTPException(401, "Give the token as the password.", {"WWW-Authenticate": challenge})
        elif hosts and request.url.hostname not in hosts:  # or any web page could point its own name here
            raise HTTPException(400, f"Open it as {' or '.join(hosts)}.")

    app = FastAPI(openapi_url=None, dependencies=[Depends(admit)])

    @app.get("/")
    async def index() -> Response:
        return html

    @app.get("/state")
    def state() -> Response:
        return _json(data.state())

    # The page's own, which may change with it.

    @app.get("/overview")
    def overview() -> Response:
        return _json(data.overview())

    @app.get("/details")
    def details(run: str, events_stamp: str = "") -> Response:
        return _json(data.details(run, events_stamp))

    @app.get("/curves")
    def curves(
        runs: str,
        metric: Annotated[list[str] | None, Query()] = None,
        start: float = -math.inf,
        stop: float = math.inf,
        smoothing: Annotated[int, Query(ge=1, le=MAX_SMOOTHING)] = 1,
    ) -> Response:
        return _json(data.curves(runs.split(), metric or [], start, stop, smoothing))

    return app


def _has_token(header: str) -> bool:
    """As a bearer's, or as a login's password. Browsers send that in UTF-8, and some libraries in Latin-1."""
    scheme, _, rest = header.partition(" ")
    given, wanted = rest.encode("latin-1"), token().encode(errors="surrogateescape")
    if scheme.lower() == "basic":
        try:
            given = base64.b64decode(given).partition(b":")[2]
        except ValueError:
            return False
    elif scheme.lower() != "bearer":
        return False
    return hmac.compare_digest(given, wanted) or hmac.compare_digest(given.decode("latin-1").encode(), wanted)


def _json(value: Any) -> Response:
    try:
        body = msgspec.json.encode(value)
    except UnicodeError:  # a folder's name need not be UTF-8
        body = json.dumps(value, default=msgspec.to_builtins).encode()
    return Response(body, media_type="application/json", headers={"Cache-Control": "no-store"})
