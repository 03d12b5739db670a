"""What waiting means. All logic is written once, as coroutines over a Runtime.

asyncio_runtime runs them on an event loop, and blocking_runtime on threads.
"""

import socket
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from typing import Any, Protocol, TypeVar

import grpc

Job = TypeVar("Job")
T = TypeVar("T")
Metadata = tuple[tuple[str, str], ...]
ChannelOptions = list[tuple[str, int | str]]

# gRPC ends a call at its deadline, unless it is writing to a server that has stopped reading.
# A call that has not ended this long after its deadline may never end, so we stop waiting for it.
ENDING_SECONDS = 0.25


class CallFailed(Exception):
    def __init__(
        self, code: grpc.StatusCode, details: str | None, trailers: Iterable[Any] | None = None
    ) -> None:
        self.code = code
        self.details = details
        self.trailers: dict[str, Any] = dict(tuple(trailers or ()))


class Stream(Protocol):
    async def exchange(self, request: bytes) -> bytes:
        """Sends one message and awaits one. After any exception, close the stream."""

    def close(self) -> None: ...


class Channel(Protocol):
    """Carries serialised messages, and raises CallFailed."""

    @property
    def is_busy(self) -> bool:
        """Whether a thread may be waiting inside gRPC on its behalf."""

    async def call(
        self, path: str, request: bytes, metadata: Metadata, seconds: float
    ) -> bytes: ...

    def open_stream(self, path: str, metadata: Metadata, seconds: float) -> Stream:
        """`seconds` is the deadline of each exchange."""

    async def close(self) -> None: ...


class Runtime(Protocol):
    def connect(
        self, target: str, credentials: grpc.ChannelCredentials | None, options: ChannelOptions
    ) -> Channel: ...

    async def sleep(self, seconds: float) -> None: ...

    async def receive(self, link: socket.socket, most_bytes: int, seconds: float) -> bytes:
        """One packet from a socket that does not block. Raises OSError, such as TimeoutError."""

    async def offload(self, function: Callable[[], T]) -> T:
        """Runs a function that may block."""

    async def gather(
        self, work: Callable[[Job], Awaitable[T]], jobs: Sequence[Job]
    ) -> list[T | Exception]:
        """Runs the jobs at once, to their ends. Cancelling the caller cancels them."""

    def spawn(self, start: Callable[[], Coroutine[Any, Any, None]]) -> Callable[[], object]:
        """Starts a coroutine in the background. Returns a function that cancels it."""

    async def on_caller_s_thread(self, function: Callable[[], T]) -> T:
        """For copies to and from a GPU, which must be on the stream that the caller has chosen."""

    def undo_if_unseen(self, undo: Callable[[], None]) -> None:
        """Calls `undo` if this call ends well, but its caller gets an interrupt and no result."""


async def outcome(work: Callable[[Job], Awaitable[T]], job: Job) -> T | Exception:
    try:
        return await work(job)
    except Exception as error:
        return error


async def near_tensors(runtime: Runtime, on_device: bool, convert: Callable[[], T]) -> T:
    """Converts a caller's tensors. Those in host memory can be converted on any thread."""
    return await runtime.on_caller_s_thread(convert) if on_device else convert()


def closed_channel() -> CallFailed:
    return CallFailed(grpc.StatusCode.UNAVAILABLE, "the connection was closed")


def late_reply(seconds: float) -> CallFailed:
    return CallFailed(grpc.StatusCode.DEADLINE_EXCEEDED, f"no reply within {seconds} seconds")
