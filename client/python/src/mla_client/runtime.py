"""What waiting means. All logic is written once, as coroutines over a Runtime.

asyncio_runtime suspends them. blocking_runtime blocks instead, so they run without a loop.
"""

from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol, TypeVar

import grpc

Job = TypeVar("Job")
T = TypeVar("T")
Metadata = tuple[tuple[str, str], ...]
ChannelOptions = list[tuple[str, int | str]]

# gRPC ends a call at its deadline, unless it is writing to a server that has stopped reading. One
# that has not ended this much later may never do so, and is left behind.
ENDING_SECONDS = 0.25


class CallFailed(Exception):
    def __init__(self, code: grpc.StatusCode, details: str | None) -> None:
        self.code = code
        self.details = details


class Stream(Protocol):
    async def exchange(self, request: bytes) -> bytes:
        """Sends one message and awaits one. After any exception, close the stream."""

    def close(self) -> None: ...


class Channel(Protocol):
    """Carries serialised messages, and raises CallFailed."""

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

    async def offload(self, function: Callable[[], T]) -> T:
        """Runs a function that may block."""

    async def gather(
        self, work: Callable[[Job], Awaitable[T]], jobs: Sequence[Job]
    ) -> list[T | Exception]:
        """Runs the jobs at once, to their ends. `work` may not itself gather.

        If the caller is interrupted they may go on without it, so they must leave a sequence's
        tracked state alone.
        """

    def close(self) -> None: ...


async def outcome(work: Callable[[Job], Awaitable[T]], job: Job) -> T | Exception:
    try:
        return await work(job)
    except Exception as error:
        return error


def closed_channel() -> CallFailed:
    return CallFailed(grpc.StatusCode.UNAVAILABLE, "the connection was closed")


def late_reply(seconds: float) -> CallFailed:
    return CallFailed(grpc.StatusCode.DEADLINE_EXCEEDED, f"no reply within {seconds} seconds")
