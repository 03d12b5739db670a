"""The Runtime for asyncio."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, cast

import grpc
from grpc import aio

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
        raise CallFailed(error.code(), error.details()) from None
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
                    # The stream has ended, and the read tells why.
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
    def connect(
        self, target: str, credentials: grpc.ChannelCredentials | None, options: ChannelOptions
    ) -> AsyncioChannel:
        if credentials is None:
            return AsyncioChannel(aio.insecure_channel(target, options))
        return AsyncioChannel(aio.secure_channel(target, credentials, options))

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def offload(self, function: Callable[[], T]) -> T:
        return await asyncio.to_thread(function)

    async def gather(
        self, work: Callable[[Job], Awaitable[T]], jobs: Sequence[Job]
    ) -> list[T | Exception]:
        if len(jobs) == 1:
            return [await outcome(work, jobs[0])]
        return await asyncio.gather(*(outcome(work, job) for job in jobs))

    def close(self) -> None:
        pass
