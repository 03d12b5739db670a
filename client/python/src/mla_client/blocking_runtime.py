"""A Runtime whose coroutines run on threads, and block them."""

import functools
import queue
import socket
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from typing import Any, cast

import grpc

from .interrupts import handed_call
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
from .tasks import Receive, Task, blocking, drive
from .workers import workers

__all__ = ["BlockingRuntime", "drive"]

SOCKET_ROOM_BYTES = 32 << 10  # Less than Linux gives any socket's send buffer by default.


def _translated(function: Callable[[], T]) -> T:
    """Calls into gRPC.

    Its errors are also its calls, whose destructors would swallow an interrupt if they ran on the
    main thread. So they are not left in a cycle, or as the context of the error that we raise.
    """
    try:
        return function()
    except grpc.RpcError as error:
        error.__traceback__ = None
        failure = CallFailed(error.code(), error.details(), error.trailing_metadata())
    except (ValueError, grpc.FutureCancelledError):
        failure = closed_channel()
    try:
        raise failure
    finally:
        del failure


async def _wait(function: Callable[[], T]) -> T:
    return await blocking(lambda: _translated(function))


async def _wait_for(call: Any, seconds: float) -> Any:
    try:
        return await _wait(lambda: call.result(seconds + ENDING_SECONDS))
    except grpc.FutureTimeoutError:
        raise late_reply(seconds) from None
    finally:
        call.cancel()


def _can_start_threads() -> bool:
    """A future needs one, which Python 3.12.0 to 3.12.2 refuse once the main thread has ended."""
    is_strict = (3, 12) <= sys.version_info < (3, 12, 3)
    return not sys.is_finalizing() and (not is_strict or threading.main_thread().is_alive())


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
        """Closes the stream when an exchange is late, since gRPC has no deadline for one read."""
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
            reply = await _wait(lambda: next(self._call, None))
        except CallFailed:
            if self._expired:
                raise late_reply(self._seconds) from None
            raise
        finally:
            self._deadline = None
        if not isinstance(reply, bytes):
            raise closed_channel()
        return reply

    def close(self) -> None:
        self._closed.set()
        self._call.cancel()
        self._requests.put(None)


class BlockingChannel:
    def __init__(self, channel: grpc.Channel) -> None:
        self._channel = channel
        self._methods: dict[str, Any] = {}
        self._lock = threading.Lock()
        self._writers = 0  # The calls in flight, and every stream that has been opened.
        self._was_answered = False  # If the last call was, the server has emptied the socket.

    @property
    def is_busy(self) -> bool:
        return self._writers > 0

    async def call(self, path: str, request: bytes, metadata: Metadata, seconds: float) -> bytes:
        """A plain call costs half as much as a future, but hangs if it cannot write its request.

        So it is used only when the request is sure to fit in the socket's buffer.
        """
        with self._lock:
            fits = self._was_answered and not self._writers and len(request) <= SOCKET_ROOM_BYTES
            self._was_answered = False
            self._writers += 1
        try:
            if path not in self._methods:
                self._methods[path] = _translated(lambda: self._channel.unary_unary(path))
            method, options = self._methods[path], {"metadata": metadata, "timeout": seconds}
            if fits or not _can_start_threads():
                reply = await _wait(lambda: method(request, **options))
            else:
                future = functools.partial(method.future, request, **options)
                reply = await _wait_for(_translated(future), seconds)
            self._was_answered = True
            return cast(bytes, reply)
        finally:
            with self._lock:
                self._writers -= 1

    def open_stream(self, path: str, metadata: Metadata, seconds: float) -> BlockingStream:
        with self._lock:
            self._writers += 1
        return _translated(
            lambda: BlockingStream(self._channel.stream_stream(path), metadata, seconds)
        )

    async def close(self) -> None:
        # On a thread of its own, because gRPC's close waits for the calls that hang.
        closing = threading.Thread(target=self._channel.close, name="mla-close", daemon=True)
        with suppress(RuntimeError):  # An exit handler may get no thread.
            closing.start()
            await blocking(lambda: closing.join(ENDING_SECONDS))


class BlockingRuntime:
    def connect(
        self, target: str, credentials: grpc.ChannelCredentials | None, options: ChannelOptions
    ) -> BlockingChannel:
        if credentials is None:
            return BlockingChannel(grpc.insecure_channel(target, options))
        return BlockingChannel(grpc.secure_channel(target, credentials, options))

    async def sleep(self, seconds: float) -> None:
        cancelled = threading.Event()
        try:
            await blocking(lambda: cancelled.wait(seconds))
        finally:
            cancelled.set()

    async def receive(self, link: socket.socket, most_bytes: int, seconds: float) -> bytes:
        return await blocking(Receive(link, most_bytes, seconds))

    async def offload(self, function: Callable[[], T]) -> T:
        return await blocking(function)

    async def gather(
        self, work: Callable[[Job], Awaitable[T]], jobs: Sequence[Job]
    ) -> list[T | Exception]:
        if len(jobs) <= 1:
            return [await outcome(work, job) for job in jobs]
        tasks = [Task(functools.partial(outcome, work, job)) for job in jobs]
        if workers.start():
            for task in tasks[:-1]:
                workers.jobs.put(task.run)
        try:
            for task in reversed(tasks):  # This thread runs any that no worker has taken yet.
                await blocking(task.run)
            for task in tasks:
                await blocking(task.join)
        except BaseException:
            for task in tasks:
                task.cancel()
            raise
        return [task.result() for task in tasks]

    def spawn(self, start: Callable[[], Coroutine[Any, Any, None]]) -> Callable[[], object]:
        task = Task(start)
        if workers.start():
            workers.jobs.put(task.run)
        return lambda: workers.jobs.put(task.cancel)

    async def on_caller_s_thread(self, function: Callable[[], T]) -> T:
        call = handed_call.get()
        return function() if call is None else cast(T, await call.on_main_thread(function))

    def undo_if_unseen(self, undo: Callable[[], None]) -> None:
        if call := handed_call.get():
            call.undos.append(undo)
