"""`rollmq serve`: a run's policies behind an HTTP JSON API. docs/reference/serving-api.md has its routes."""

import asyncio
import hmac
import logging
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import uvicorn
from fastapi import FastAPI, HTTPException, Request, Response
from starlette.requests import ClientDisconnect
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from rollmq._config.loading import gather
from rollmq._config.per_command_settings import ServeSettings
from rollmq._pages import page
from rollmq._serve.connection_limits import IDLE_SECONDS, Connection
from rollmq._serve.policies import (
    MAX_VALUES,
    POLL_SECONDS,
    Answer,
    Answers,
    Description,
    Policies,
    Question,
    Questions,
)
from rollmq.brokers.security.listeners import TOKEN, token
from rollmq.brokers.security.tls import open_http_port
from rollmq.schemas.errors import Error, SpaceError, UsageError

log = logging.getLogger("rollmq")

API_VERSION = "1"
MAX_BODY_BYTES = 4 << 20
SMALL_BYTES, SMALL_VALUES = 64 << 10, 2048  # a single request below both is answered without waiting for a turn
PAGE_PATHS = ("/", "/docs")
_REFERENCE = "#/components/schemas/{name}"


class Refusal(msgspec.Struct, frozen=True):
    detail: str


def serve(folder: Path, keywords: dict[str, Any]) -> None:
    settings = ServeSettings(**gather(ServeSettings, keywords))
    policies = Policies(folder.expanduser(), settings.seed)
    listener, url, tls = open_http_port(settings.listen, settings.tls_cert, settings.tls_key, settings.insecure)
    with listener:
        if settings.follow:
            _await_policy(policies, folder)
        policies.load()
        if settings.follow:
            threading.Thread(target=policies.follow, daemon=True).start()
        app = application(policies)
        config = uvicorn.Config(
            _guarded(app, token()) if token() else app,
            http=Connection,
            ws="none",
            loop="asyncio",
            lifespan="off",
            log_level="error",  # a line for each bad request would let a client fill the disk
            proxy_headers=False,
            backlog=128,  # also the most that are accepted at once, before any limit applies
            timeout_keep_alive=IDLE_SECONDS,
            timeout_graceful_shutdown=2,
            **tls,
        )
        log.info("Serving %s at %s, where a browser shows its API", folder, url)
        uvicorn.Server(config).run([listener])


def _await_policy(policies: Policies, folder: Path) -> None:
    def ready() -> bool:
        return any(file.exists() for file in policies.files().values())

    if not ready():
        log.info("Waiting for a run to write its first policy to %s", folder)
    while not ready():
        time.sleep(POLL_SECONDS)


def application(policies: Policies) -> FastAPI:
    # Bodies are decoded here and not by FastAPI, which would read one of any size before a limit could apply.
    app, turn = FastAPI(title="rollmq", version=API_VERSION, docs_url=None, redoc_url=None), asyncio.Lock()
    examples = {
        name: {"obs": served.example()} | ({"policy": name} if len(policies.served) > 1 else {})
        for name, served in policies.served.items()
    }
    batch_examples = {name: one | {"obs": [one["obs"]]} for name, one in examples.items()}

    async def respond(request: Request, answer: Callable[[bytes], Any], small: int) -> Response:
        largest = max(served.runner.layouts.obs.nbytes for served in policies.served.values())
        body = await _read(request, max(MAX_BODY_BYTES, 2 * largest))
        if len(body) < small and _count_values(body) < SMALL_VALUES:
            return _answered(answer, body)
        async with turn:  # one at a time, which bounds their memory and leaves the loop to the small ones
            if await request.is_disconnected():
                return Response(status_code=400)
            return await asyncio.to_thread(_answered, answer, body)

    def one(body: bytes) -> Answer:
        asked = _decode(body, Question)
        return policies.pick(asked.policy).answer(asked)

    def many(body: bytes) -> Answers:
        asked = _decode(body, Questions)
        return policies.pick(asked.policy).answers(asked)

    @app.post("/act", **_documented(Answer, Question, examples))
    async def act(request: Request) -> Response:
        """The action for one observation."""
        return await respond(request, one, SMALL_BYTES)

    @app.post("/act/batch", **_documented(Answers, Questions, batch_examples))
    async def act_batch(request: Request) -> Response:
        """The actions for a list of observations. `mask` and `state` have an entry, or null, for each."""
        return await respond(request, many, 0)

    @app.get("/policies", **_documented(dict[str, Description]))
    async def list_policies() -> Response:
        """Each policy by its name. That of a run with only one is `default`."""
        return _json({name: served.description for name, served in policies.served.items()})

    @app.get("/health")
    async def health() -> dict[str, str]:
        """Answers once the policies are loaded."""
        return {"status": "ok"}

    for path in PAGE_PATHS:
        app.router.routes.append(Route(path, page("serve"), methods=["GET"]))

    schemas = msgspec.json.schema_components([Description], ref_template=_REFERENCE)[1]
    components = app.openapi().setdefault("components", {})  # FastAPI keeps this document
    components["schemas"] = schemas
    if token():
        components["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        app.openapi()["security"] = [{"token": []}]
    return app


def _documented(answer: Any, question: Any = None, examples: Any = None) -> dict[str, Any]:
    """`examples` has a request for each policy."""

    def content(kind: Any, **more: Any) -> dict[str, Any]:
        (schema,), named = msgspec.json.schema_components([kind], ref_template=_REFERENCE)
        return {"content": {"application/json": {"schema": named.get(kind.__name__, schema), **more}}}

    shown = {"example": next(iter(examples.values())), "x-examples": examples} if examples else {}
    extra = {"requestBody": {"required": True, **content(question, **shown)}} if question else None
    refusal = {"description": "Refused; `detail` says why.", **content(Refusal)}
    return {"responses": {200: content(answer), "4XX": refusal}, "openapi_extra": extra}


def _guarded(app: ASGIApp, secret: str) -> ASGIApp:
    wanted, login = secret.encode(errors="surrogateescape"), page("serve")
    login.status_code, login.headers["www-authenticate"] = 401, "Bearer"

    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, given = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        if scheme.lower() == b"bearer" and hmac.compare_digest(given, wanted):
            return await app(scope, receive, send)
        if scope["path"] in PAGE_PATHS and b"text/html" in dict(scope["headers"]).get(b"accept", b""):
            return await login(scope, receive, send)  # which tells nothing of the policies, and asks for the token
        refusal = _json(Refusal(f"send the server's {TOKEN} in the header `Authorization: Bearer TOKEN`"), 401)
        refusal.headers["www-authenticate"] = "Bearer"
        await refusal(scope, receive, send)

    return guard


async def _read(request: Request, limit: int) -> bytes:
    too_large, body = f"the body is over the limit of {limit:,} bytes. Split the batch", bytearray()
    if int(request.headers.get("content-length", 0)) > limit:
        raise HTTPException(413, too_large)
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                raise HTTPException(413, too_large)
    except ClientDisconnect:
        raise HTTPException(400, "the body broke off") from None
    return bytes(body)


def _count_values(body: bytes) -> int:
    return sum(map(body.count, (b",", b"[", b"{")))


def _decode(body: bytes, kind: Any) -> Any:
    if _count_values(body) > MAX_VALUES:
        raise HTTPException(413, f"the body has over {MAX_VALUES:,} JSON values. Split it, or send arrays as base64")
    try:
        return msgspec.json.decode(body, type=kind)
    except msgspec.ValidationError as error:
        raise HTTPException(422, f"{error!s:.300}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        hint = ". Numbers must be finite: JSON has no NaN or Infinity" if b"NaN" in body or b"Infinity" in body else ""
        raise HTTPException(400, f"{error}{hint}") from None
    except RecursionError:
        raise HTTPException(400, "the JSON is nested too deeply. Nest it as the space is") from None


def _answered(answer: Callable[[bytes], Any], body: bytes) -> Response:
    try:
        return _json(answer(body))
    except HTTPException as error:  # raised across threads, its traceback would keep all that was decoded
        return _json(Refusal(error.detail), error.status_code)
    except Error as error:
        return _json(Refusal(str(error)), 422 if isinstance(error, SpaceError | UsageError) else 500)


def _json(value: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, media_type="application/json")
