"""A Runtime whose coroutines block the thread and never suspend."""

import queue
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, cast

import grpc

from .runtime import (
    CallFailed,
    ChannelOptions,
    Job,
    Metadata,
    T,
    closed_channel,
    late_reply,
    outcome,
)


def drive(awaitable: Awaitable[T]) -> T:
    """Runs a coroutine that awaits only this runtime."""
    try:
        next(awaitable.__await__())
    except StopIteration as end:
        return cast(T, end.value)
    raise AssertionError("a coroutine of the blocking client suspended")


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise CallFailed(error.code(), error.details()) from None
    except (ValueError, StopIteration):  # A closed channel, and a stream that has ended.
        raise closed_channel() from None


class BlockingStream:
    def __init__(self, method: Any, metadata: Metadata, seconds: float) -> None:
        self._requests = queue.SimpleQueue[bytes | None]()
        self._call = method(iter(self._requests.get, None), metadata=metadata)
        self._seconds = seconds
        self._deadline: float | None = None
        self._expired = False
        self._closed = threading.Event()
        threading.Thread(target=self._watch, name="mla-stream-deadline", daemon=True).start()

    def _watch(self) -> None:
        """gRPC has no deadline for one read. This sleeps through exchanges that are on time."""
        pause = self._seconds
        while not self._closed.wait(pause):
            deadline = self._deadline
            pause = self._seconds if deadline is None else deadline - time.monotonic()
            if pause <= 0:
                self._expired = True
                self.close()

    async def exchange(self, request: bytes) -> bytes:
        self._deadline = time.monotonic() + self._seconds
        self._requests.put(request)
        try:
            with _translated():
                return cast(bytes, next(self._call))
        except CallFailed:
            if self._expired:
                raise late_reply(self._seconds) from None
            raise
        finally:
            self._deadline = None

    def close(self) -> None:
        self._closed.set()
        self._call.cancel()
        self._requests.put(None)


class BlockingChannel:
    def __init__(self, channel: grpc.Channel) -> None:
        self._channel = channel
        self._methods: dict[str, Any] = {}

    async def call(self, path: str, request: bytes, metadata: Metadata, seconds: float) -> bytes:
        with _translated():
            if path not in self._methods:
                self._methods[path] = self._channel.unary_unary(path)
            return cast(bytes, self._methods[path](request, metadata=metadata, timeout=seconds))

    def open_stream(self, path: str, metadata: Metadata, seconds: float) -> BlockingStream:
        with _translated():
            return BlockingStream(self._channel.stream_stream(path), metadata, seconds)

    async def close(self) -> None:
        self._channel.close()


class BlockingRuntime:
    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(256, "mla-client")  # Started as they are needed.

    def connect(
        self, target: str, credentials: grpc.ChannelCredentials | None, options: ChannelOptions
    ) -> BlockingChannel:
        if credentials is None:
            return BlockingChannel(grpc.insecure_channel(target, options))
        return BlockingChannel(grpc.secure_channel(target, credentials, options))

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def offload(self, function: Callable[[], T]) -> T:
        return function()

    async def gather(
        self, work: Callable[[Job], Awaitable[T]], jobs: Sequence[Job]
    ) -> list[T | Exception]:
        others = [self._threads.submit(drive, outcome(work, job)) for job in jobs[1:]]
        first = [await outcome(work, job) for job in jobs[:1]]
        return first + [other.result() for other in others]

    def close(self) -> None:
        self._threads.shutdown(wait=False)
