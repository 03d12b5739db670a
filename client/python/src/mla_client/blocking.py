"""The blocking client: the asyncio client's coroutines, run on threads."""

import functools
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Concatenate, Self, Unpack

from .blocking_runtime import BlockingRuntime
from .client import AsyncClient
from .interrupts import run_call
from .options import Options
from .runtime import T
from .sequence import AsyncSequence, OwnSequence, P, SequenceHandle


def _blocking(
    method: Callable[Concatenate[Any, P], Awaitable[T]],
) -> Callable[Concatenate[Any, P], T]:
    @functools.wraps(method)
    def wrapper(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return run_call(lambda: method(self._inner, *args, **kwargs))

    return wrapper


def _local(method: Callable[Concatenate[Any, P], T]) -> Callable[Concatenate[Any, P], T]:
    """For a method that makes no call, but must not be interrupted either."""

    @functools.wraps(method)
    async def coroutine(inner: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return method(inner, *args, **kwargs)

    return _blocking(coroutine)


def _opening(
    method: Callable[Concatenate[Any, P], Awaitable[AsyncSequence]],
) -> Callable[Concatenate[Any, P], "Sequence"]:
    @functools.wraps(method)
    async def opened(inner: Any, /, *args: P.args, **kwargs: P.kwargs) -> "Sequence":
        return Sequence(await method(inner, *args, **kwargs))

    return _blocking(opened)


def _opening_many(
    method: Callable[Concatenate[Any, P], Awaitable[list[AsyncSequence]]],
) -> Callable[Concatenate[Any, P], list["Sequence"]]:
    @functools.wraps(method)
    async def opened(inner: Any, /, *args: P.args, **kwargs: P.kwargs) -> list["Sequence"]:
        return [Sequence(each) for each in await method(inner, *args, **kwargs)]

    return _blocking(opened)


class Sequence(OwnSequence):
    """One request's rows, in every layer. As a context manager it is released at the end."""

    def __init__(self, inner: AsyncSequence) -> None:
        super().__init__(inner._ledger, inner._tracked)
        self._inner = inner

    write = _blocking(AsyncSequence.write)
    read = _blocking(AsyncSequence.read)
    truncate = _blocking(AsyncSequence.truncate)
    reserve = _blocking(AsyncSequence.reserve)
    fetch = _blocking(AsyncSequence.fetch)
    publish = _blocking(AsyncSequence.publish)
    fork = _opening(AsyncSequence.fork)
    move = _blocking(AsyncSequence.move)
    release = _blocking(AsyncSequence.release)
    detach = _local(AsyncSequence.detach)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


class _ThreadedClient(AsyncClient):
    _runtime = BlockingRuntime


class Client:
    """A client of one or many servers, for any number of threads.

    An address is HOST:PORT, [IPV6]:PORT or unix:PATH, and a HOST may resolve to several servers.
    Nothing connects before the first call. AsyncClient's docstring has the rest.
    """

    def __init__(self, addresses: str | Iterable[str], **options: Unpack[Options]) -> None:
        self._inner = _ThreadedClient(addresses, **options)

    info = _blocking(AsyncClient.info)
    servers = _blocking(AsyncClient.servers)
    sequence = _opening(AsyncClient.sequence)
    attach = _opening(AsyncClient.attach)
    create = _opening_many(AsyncClient.create)
    fork = _opening_many(AsyncClient.fork)
    write = _blocking(AsyncClient.write)
    read = _blocking(AsyncClient.read)
    truncate = _blocking(AsyncClient.truncate)
    keep = _blocking(AsyncClient.keep)
    fetch = _blocking(AsyncClient.fetch)
    publish = _blocking(AsyncClient.publish)
    release = _blocking(AsyncClient.release)
    readers = _blocking(AsyncClient.readers)
    empty = _local(AsyncClient.empty)
    decode = _blocking(AsyncClient.decode)
    evacuate = _blocking(AsyncClient.evacuate)
    renew = _blocking(AsyncClient.renew)
    list_sequences = _blocking(AsyncClient.list_sequences)
    drain = _blocking(AsyncClient.drain)
    save = _blocking(AsyncClient.save)
    close = _blocking(AsyncClient.close)

    @contextmanager
    def step(self, sequences: Iterable[SequenceHandle]) -> Iterator[None]:
        """If the body raises, each layer of each sequence is cut back to the length it has now.

        Readers are ended instead: open new ones.
        """
        undo = self._inner._undo_to_now(sequences)
        try:
            yield
        except BaseException:
            run_call(undo)
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
