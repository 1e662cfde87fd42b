"""`Client` for asyncio."""

import asyncio
import functools
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from rollmq._client.client import Client
from rollmq.schemas.errors import UsageError
from rollmq.schemas.settings import DEFAULT_ADDRESS
from rollmq.schemas.wire.orders import Task

P = ParamSpec("P")
T = TypeVar("T")
THREADS = 32  # so many calls can share one request


def _awaitable(
    method: Callable[Concatenate[Client, P], T],
) -> Callable[Concatenate["AsyncClient", P], Coroutine[Any, Any, T]]:
    @functools.wraps(method)
    async def call(self: "AsyncClient", /, *arguments: P.args, **keywords: P.kwargs) -> T:
        return await self._in_thread(functools.partial(method, self._client, *arguments, **keywords))

    return call


class AsyncClient:
    """It takes the arguments of `Client` and connects in `async with`. All but `task` and `is_stale` are awaited."""

    def __init__(self, address: str = DEFAULT_ADDRESS, **options: Any) -> None:
        self._connect = functools.partial(Client, address, **options)
        self._connected: Client | None = None
        self._threads = ThreadPoolExecutor(THREADS, "rollmq-client")  # its own, as a paused run blocks them all

    async def __aenter__(self) -> Self:
        self._connected = await self._in_thread(self._connect)
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._connected:
            await self._in_thread(self._connected.close)
        self._threads.shutdown(wait=False)

    def _in_thread(self, function: Callable[[], T]) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self._threads, function)

    @property
    def _client(self) -> Client:
        if not self._connected or self._connected._closed:  # noqa: SLF001
            raise UsageError("Use an AsyncClient inside `async with`.")
        return self._connected

    @property
    def observation_space(self) -> Any:
        return self._client.observation_space

    @property
    def action_space(self) -> Any:
        return self._client.action_space

    @property
    def version(self) -> int:
        return self._client.version

    def task(self, episode: str) -> Task | None:
        return self._client.task(episode)

    def is_stale(self, episode: str) -> bool:
        return self._client.is_stale(episode)

    start_episode = _awaitable(Client.start_episode)
    get_action = _awaitable(Client.get_action)
    get_actions = _awaitable(Client.get_actions)
    log_action = _awaitable(Client.log_action)
    add_reward = _awaitable(Client.add_reward)
    end_agent = _awaitable(Client.end_agent)
    end_episode = _awaitable(Client.end_episode)
    flush = _awaitable(Client.flush)
    close = _awaitable(Client.close)
