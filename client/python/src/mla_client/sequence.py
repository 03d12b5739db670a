"""A caller's handle on a sequence."""

import functools
from collections.abc import Callable, Coroutine, Generator, Iterable
from typing import Any, ParamSpec, Self

from . import contents, moves, placement, prefixes, readers, rollback
from .errors import InvalidRequest, integer
from .indexer import pack_keys
from .ledger import Ledger
from .rows import Contents
from .runtime import near_tensors
from .tensors import Array, Encoded, any_on_device, pack, unpack
from .tracking import Tracked

P = ParamSpec("P")


class SequenceHandle:
    """What a sequence can tell or do without a call."""

    def __init__(self, ledger: Ledger, tracked: Tracked) -> None:
        self._ledger = ledger
        self._tracked = tracked

    @property
    def id(self) -> str:
        return self._tracked.id

    @property
    def lengths(self) -> tuple[int, ...]:
        """The rows that each layer is known to hold, and so where its next row goes."""
        return tuple(self._tracked.lengths)

    @property
    def length(self) -> int:
        """The rows that every layer holds."""
        return min(self._tracked.lengths)

    @property
    def addresses(self) -> tuple[str, ...]:
        """Its server, or for a spread sequence each part's."""
        return tuple(part.server.address for part in self._tracked.parts)

    @property
    def lost(self) -> bool:
        """Whether a call has found it lost. That is final, but for what RowsLost describes."""
        return self._tracked.is_lost

    def __repr__(self) -> str:
        where = ", ".join(self.addresses)
        return f"<sequence {self.id!r}, {self._tracked.state}: {self.length} rows on {where}>"


class Reader(SequenceHandle):
    """Another rank's sequence, for `decode` alone. It holds nothing, so it needs no release."""


class OwnSequence(SequenceHandle):
    def share(self) -> readers.Share:
        """What another client needs to read it. Take it just before the step that it joins."""
        return readers.share(self._tracked)


class Opening:
    """A sequence to come: await it, or use it in `async with`."""

    def __init__(self, start: Callable[[], Coroutine[Any, Any, "AsyncSequence"]]) -> None:
        self._start = start

    def __await__(self) -> Generator[Any, None, "AsyncSequence"]:
        return self._start().__await__()

    async def __aenter__(self) -> "AsyncSequence":
        self._sequence = await self
        return self._sequence

    async def __aexit__(self, *_: object) -> None:
        await self._sequence.release()


def opening(method: Callable[P, Coroutine[Any, Any, "AsyncSequence"]]) -> Callable[P, Opening]:
    @functools.wraps(method)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> Opening:
        return Opening(lambda: method(*args, **kwargs))

    return wrapper


class AsyncSequence(OwnSequence):
    """One request's rows, in every layer. As a context manager it is released at the end."""

    async def write(
        self, layer: int, rows: Any, *, position: int | None = None, index_keys: Any = None
    ) -> None:
        """Appends rows (n, 576) to a layer, or replaces those from `position` on.

        A layer that has index keys needs `index_keys` (n, 128), unless the rows came from a read.
        If a call to the server fails, the layer ends at `position`, so the write can be repeated.
        """
        sequence = self._tracked
        layer = sequence.layer(layer)
        packed, keys = await near_tensors(
            self._ledger.fleet.runtime,
            any_on_device(rows, index_keys),
            lambda: (
                pack("rows", rows, sequence.row_width),
                pack_keys("index_keys", index_keys, rows),
            ),
        )
        if len(packed.shape) != 1:
            raise InvalidRequest(f"rows has the leading axes {packed.shape}, expected one")
        if keys is not None and keys.shape != packed.shape:
            raise InvalidRequest(
                f"index_keys has the leading axes {keys.shape}, expected the rows' {packed.shape}"
            )
        own = Contents(packed, keys).reshaped(1, len(packed))
        await contents.write(self._ledger, [sequence], [layer], [own], [position])

    async def read(self, layer: int, position: int = 0, count: int | None = None) -> Encoded[Array]:
        """Returns rows exactly as they are stored: `count` of them, or all from `position` on.

        If the layer has index keys, they are the result's `index_keys`.
        """
        layers = [self._tracked.layer(layer)]
        [own] = await contents.read(self._ledger, [self._tracked], layers, [position], [count])
        return unpack(*own.reshaped(len(own.rows)))

    async def truncate(self, length: int | Iterable[int]) -> None:
        """Cuts every layer that is longer than `length`, or than its own entry in that.

        The cut holds even if freeing the pages fails.
        """
        await rollback.truncate(self._ledger, [self._tracked], [length])

    async def reserve(self, tokens: int) -> None:
        """Takes now the pages that it needs to grow to `tokens` rows, or raises CacheFull.

        A move keeps them. On noticing a restart, the client asks for them again.
        """
        tokens = integer("tokens", tokens, 0, self._tracked.max_length)
        await contents.reserve(self._ledger, self._tracked, tokens)

    async def fetch(self) -> None:
        """Brings its rows back from the server's host tier now, so that its next call need not.

        It may overlap any other call. CacheFull means that running sequences leave no room.
        """
        await contents.fetch(self._ledger, [self._tracked])

    async def publish(self, tokens: Any) -> int:
        """Offers its full pages to new sequences. `tokens` are the ids of its first rows.

        Returns how many of them `client.sequence(tokens=...)` would now find: 0 on a server with
        no prefix cache. A page counts only once every layer has filled it.
        """
        fleet = self._ledger.fleet
        prompt = await near_tensors(
            fleet.runtime,
            any_on_device(tokens),
            lambda: prefixes.Prompt("tokens", tokens, fleet.settings.namespace),
        )
        [findable] = await prefixes.publish(self._ledger, [self._tracked], [prompt])
        return findable

    @opening
    async def fork(
        self, sequence_id: str | None = None, *, length: int | None = None
    ) -> "AsyncSequence":
        """Opens a sequence that starts with this one's rows, or the first `length` of them.

        It shares their pages. If the server is draining, it gets a copy on another instead.
        """
        [child] = await placement.fork(self._ledger, [self._tracked], [sequence_id], [length])
        return AsyncSequence(self._ledger, child)

    async def move(self, to: str | None = None) -> None:
        """Moves the rows to the server at `to`, or else to another that has room.

        They keep every bit, unless that server has another cache format and rounds them to it.
        It prefers a server of the same format, and then one that has pages which the sequence
        shares with others that were moved before. Those are not sent again.
        """
        with self._ledger.claim([self._tracked], None, changes=True):
            server = None if to is None else await self._ledger.fleet.find(to)
            for part in list(self._tracked.parts):
                await moves.move(self._ledger, part, server)

    async def release(self) -> None:
        """Frees the pages, now or when their server next answers. It is harmless to repeat.

        In a forked child it does nothing, as the sequence is the parent's.
        """
        await self._ledger.release([self._tracked])

    def detach(self) -> None:
        """Ends the handle but leaves the rows on the server, for a client to attach to.

        After a failed call the server may hold unconfirmed rows, which `attach` would count, so
        call `truncate(sequence.lengths)` first.
        """
        if self._tracked.stripes.parts > 1:
            raise InvalidRequest(f"sequence {self.id!r} is spread, so nobody could attach to it")
        self._ledger.detach(self._tracked)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.release()
