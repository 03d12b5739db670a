"""The blocking client: the asyncio client's coroutines, run on threads."""

import functools
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Concatenate, Self, Unpack

from .blocking_runtime import BlockingRuntime
from .client import AsyncClient
from .interrupts import run_call
from .options import Options
from .runtime import T
from .sequence import AsyncSequence, P, SequenceHandle


def _blocking(
    method: Callable[Concatenate[Any, P], Awaitable[T]],
) -> Callable[Concatenate[Any, P], T]:
    @functools.wraps(method)
    def wrapper(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return run_call(lambda: method(self._inner, *args, **kwargs))

    return wrapper


def _opening(
    method: Callable[Concatenate[Any, P], Awaitable[AsyncSequence]],
) -> Callable[Concatenate[Any, P], "Sequence"]:
    @functools.wraps(method)
    def wrapper(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> "Sequence":
        async def opened() -> Sequence:
            return Sequence(await method(self._inner, *args, **kwargs))

        return run_call(opened)

    return wrapper


class Sequence(SequenceHandle):
    """One request's rows, in every layer. As a context manager it is released at the end."""

    def __init__(self, inner: AsyncSequence) -> None:
        super().__init__(inner._ledger, inner._tracked)
        self._inner = inner

    write = _blocking(AsyncSequence.write)
    read = _blocking(AsyncSequence.read)
    truncate = _blocking(AsyncSequence.truncate)
    reserve = _blocking(AsyncSequence.reserve)
    fork = _opening(AsyncSequence.fork)
    move = _blocking(AsyncSequence.move)
    release = _blocking(AsyncSequence.release)

    @functools.wraps(SequenceHandle.detach)
    def detach(self) -> None:
        async def detached() -> None:
            self._inner.detach()

        run_call(detached)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


class _ThreadedClient(AsyncClient):
    _runtime = BlockingRuntime


class Client:
    """A client of one or many servers, for any number of threads.

    An address is HOST:PORT, [IPV6]:PORT or unix:PATH, and a HOST may resolve to several servers.
    Nothing connects before the first call.
    """

    def __init__(self, addresses: str | Iterable[str], **options: Unpack[Options]) -> None:
        self._inner = _ThreadedClient(addresses, **options)

    info = _blocking(AsyncClient.info)
    servers = _blocking(AsyncClient.servers)
    sequence = _opening(AsyncClient.sequence)
    attach = _opening(AsyncClient.attach)
    decode = _blocking(AsyncClient.decode)
    evacuate = _blocking(AsyncClient.evacuate)
    renew = _blocking(AsyncClient.renew)
    list_sequences = _blocking(AsyncClient.list_sequences)
    drain = _blocking(AsyncClient.drain)
    close = _blocking(AsyncClient.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
