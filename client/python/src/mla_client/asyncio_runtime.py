"""The Runtime for asyncio."""

import asyncio
import socket
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, cast

import grpc
from grpc import aio

from .forks import OwningProcess
from .runtime import (
    ENDING_SECONDS,
    CallFailed,
    ChannelOptions,
    Job,
    Metadata,
    T,
    closed_channel,
    late_reply,
    outcome,
)


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except aio.AioRpcError as error:
        raise CallFailed(error.code(), error.details(), error.trailing_metadata()) from None
    except aio.UsageError:
        raise closed_channel() from None
    except asyncio.CancelledError:
        # gRPC also raises this when its channel is closed under a call.
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise closed_channel() from None


class AsyncioStream:
    def __init__(self, call: Any, seconds: float) -> None:
        self._call = call
        self._seconds = seconds

    async def exchange(self, request: bytes) -> bytes:
        try:
            async with asyncio.timeout(self._seconds):
                with _translated():
                    # A write fails if the stream has ended. The read then tells why.
                    with suppress(asyncio.InvalidStateError, aio.AioRpcError):
                        await self._call.write(request)
                    reply = await self._call.read()
        except TimeoutError:
            raise late_reply(self._seconds) from None
        if not isinstance(reply, bytes):
            raise closed_channel()
        return reply

    def close(self) -> None:
        self._call.cancel()


class AsyncioChannel:
    is_busy = True  # gRPC keeps a thread polling for as long as any of these exists.

    def __init__(self, channel: aio.Channel) -> None:
        self._channel = channel
        self._methods: dict[str, Any] = {}

    async def call(self, path: str, request: bytes, metadata: Metadata, seconds: float) -> bytes:
        try:
            async with asyncio.timeout(seconds + ENDING_SECONDS):
                with _translated():
                    if path not in self._methods:
                        self._methods[path] = self._channel.unary_unary(path)
                    reply = await self._methods[path](request, metadata=metadata, timeout=seconds)
        except TimeoutError:
            raise late_reply(seconds) from None
        return cast(bytes, reply)

    def open_stream(self, path: str, metadata: Metadata, seconds: float) -> AsyncioStream:
        with _translated():
            method: Any = self._channel.stream_stream(path)
            return AsyncioStream(method(metadata=metadata), seconds)

    async def close(self) -> None:
        await self._channel.close(None)


class AsyncioRuntime:
    _process = OwningProcess(
        "asyncio calls", "use the blocking Client, or start processes with the 'spawn' method"
    )

    def connect(
        self, target: str, credentials: grpc.ChannelCredentials | None, options: ChannelOptions
    ) -> AsyncioChannel:
        # gRPC wakes event loops through one socket for the process, which a child would share.
        AsyncioRuntime._process.claim()
        if credentials is None:
            return AsyncioChannel(aio.insecure_channel(target, options))
        return AsyncioChannel(aio.secure_channel(target, credentials, options))

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def receive(self, link: socket.socket, most_bytes: int, seconds: float) -> bytes:
        async with asyncio.timeout(seconds):
            return await asyncio.get_running_loop().sock_recv(link, most_bytes)

    async def offload(self, function: Callable[[], T]) -> T:
        return await asyncio.to_thread(function)

    async def gather(
        self, work: Callable[[Job], Awaitable[T]], jobs: Sequence[Job]
    ) -> list[T | Exception]:
        if len(jobs) <= 1:
            return [await outcome(work, job) for job in jobs]
        return await asyncio.gather(*(outcome(work, job) for job in jobs))

    def spawn(self, start: Callable[[], Coroutine[Any, Any, None]]) -> Callable[[], object]:
        return asyncio.create_task(start()).cancel

    async def on_caller_s_thread(self, function: Callable[[], T]) -> T:
        return function()

    def undo_if_unseen(self, undo: Callable[[], None]) -> None:
        """A task is only cancelled while it waits, so its caller sees every result."""
