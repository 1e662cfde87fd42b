"""`rollmq dashboard`: one page, which asks each second for a run's status and curves."""

import base64
import hashlib
import hmac
import logging
import re
import threading
from importlib import resources
from pathlib import Path
from typing import Annotated, Any

import msgspec
import uvicorn
from fastapi import Depends, FastAPI, HTTPException, Request, Response
from fastapi.security import HTTPBasic, HTTPBasicCredentials

from rollmq._config.per_command_settings import DashboardSettings
from rollmq._config.saved import read_settings
from rollmq._monitor import live_run
from rollmq._monitor.curves import Curves, thinned
from rollmq.brokers.security.listeners import address_of, open_listener, parse_address, token
from rollmq.schemas.errors import Error, UsageError
from rollmq.schemas.run_file_names import LOCK

log = logging.getLogger("rollmq")

POINTS = 300
_basic = HTTPBasic(auto_error=False, realm="rollmq")


def serve(folder: Path | None, keywords: dict[str, Any]) -> None:
    given = live_run.address_given(DashboardSettings, folder, keywords)
    settings = DashboardSettings(**given)
    if not folder and not settings.redis:
        raise UsageError("Name the run's folder, or its Redis with --redis URL.")
    if folder and not (folder / LOCK).exists():
        read_settings(folder)  # which says that it is no run's
    address: dict[str, Any] = {name: given[name] for name in ("redis", "run", "keys") if name in given}
    with open_listener(settings.listen, "--listen", guarded=not settings.insecure) as listener:
        names = None if settings.insecure else ("localhost", parse_address(settings.listen, "--listen")[0])
        config = uvicorn.Config(
            application(folder, address, names), lifespan="off", log_level="error", timeout_graceful_shutdown=2
        )
        log.info("The dashboard is at http://%s", address_of(listener))
        uvicorn.Server(config).run([listener])


def application(folder: Path | None, address: dict[str, Any], hosts: tuple[str, ...] | None) -> FastAPI:
    page = resources.files(__package__).joinpath("dashboard.html").read_text("utf-8")
    curves, turn = Curves(folder) if folder else None, threading.Lock()

    def admit(request: Request, login: Annotated[HTTPBasicCredentials | None, Depends(_basic)]) -> None:
        if token():
            if not login or not hmac.compare_digest(login.password.encode(), token().encode()):
                raise HTTPException(
                    401, "Give the token as the password.", {"WWW-Authenticate": 'Basic realm="rollmq"'}
                )
        elif hosts and request.url.hostname not in hosts:  # or any web page could point its own name here
            raise HTTPException(400, f"Open it as {' or '.join(hosts)}.")

    app = FastAPI(openapi_url=None, dependencies=[Depends(admit)])

    @app.get("/")
    def index() -> Response:
        return Response(
            page, media_type="text/html", headers={"Content-Security-Policy": _content_security_policy(page)}
        )

    @app.get("/state")
    def state() -> Response:
        found: dict[str, Any] = {
            "title": folder.absolute().name if folder else "",
            "runs": {},
            "curves": {},
            "notice": "",
        }
        with turn:
            try:
                if curves:
                    found["curves"] = {name: thinned(curve, POINTS) for name, curve in curves.read().items()}
                found["runs"] = live_run.read_status(folder, address)
            except Error as error:
                found["notice"] = str(error)
        return Response(msgspec.json.encode(found), media_type="application/json")

    return app


def _content_security_policy(page: str) -> str:
    """The browser runs the page's own script and style, and loads nothing else."""
    rules = ["default-src 'none'", "connect-src 'self'", "img-src data:", "frame-ancestors 'none'"]
    for kind, text in re.findall(r"<(script|style)>(.*?)</\1>", page, re.S):
        rules.append(f"{kind}-src 'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'")
    return "; ".join(rules)
