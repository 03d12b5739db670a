"""A Runtime whose coroutines block the thread and never suspend."""

import queue
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, cast

import grpc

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

SOCKET_ROOM_BYTES = 32 << 10  # Less than Linux gives any socket's send buffer by default.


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


def _wait_for(call: Any, seconds: float) -> Any:
    try:
        return call.result(seconds + ENDING_SECONDS)
    except grpc.FutureTimeoutError:
        raise late_reply(seconds) from None
    finally:
        call.cancel()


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
        self._lock = threading.Lock()
        self._writers = 0  # The calls in flight, and every stream that has been opened.
        self._was_answered = False  # The last call was, so the server has emptied the socket.

    async def call(self, path: str, request: bytes, metadata: Metadata, seconds: float) -> bytes:
        """A plain call costs half as much as a future, but cannot be left behind."""
        with self._lock:
            fits = self._was_answered and not self._writers and len(request) <= SOCKET_ROOM_BYTES
            self._was_answered = False
            self._writers += 1
        try:
            with _translated():
                if path not in self._methods:
                    self._methods[path] = self._channel.unary_unary(path)
                method, options = self._methods[path], {"metadata": metadata, "timeout": seconds}
                # A future needs a thread, which Python 3.12.0 to 3.12.2 refuse to an exit handler.
                if fits or not threading.current_thread().is_alive():
                    reply = method(request, **options)
                else:
                    reply = _wait_for(method.future(request, **options), seconds)
            self._was_answered = True
            return cast(bytes, reply)
        finally:
            with self._lock:
                self._writers -= 1

    def open_stream(self, path: str, metadata: Metadata, seconds: float) -> BlockingStream:
        with self._lock:
            self._writers += 1
        with _translated():
            return BlockingStream(self._channel.stream_stream(path), metadata, seconds)

    async def close(self) -> None:
        # It waits for the calls that were left behind.
        closing = threading.Thread(target=self._channel.close, name="mla-close", daemon=True)
        with suppress(RuntimeError):  # As above, an exit handler may get no thread.
            closing.start()
            closing.join(ENDING_SECONDS)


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
        def run(job: Job) -> T | Exception:
            return drive(outcome(work, job))

        # The pool takes no work once the main thread has ended. What it refuses runs here.
        started: list[Future[T | Exception]] = []
        with suppress(RuntimeError):
            for job in jobs[:-1]:
                started.append(self._threads.submit(run, job))
        own = [run(job) for job in jobs[len(started) :]]
        return [future.result() for future in started] + own

    def close(self) -> None:
        self._threads.shutdown(wait=False)
