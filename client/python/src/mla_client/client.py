"""The client, as coroutines. blocking.py runs the same ones without an event loop."""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Self, Unpack

from . import fan_out, placement
from .asyncio_runtime import AsyncioRuntime
from .attention import Attention
from .batch import Batch, Precision, check_precision, check_scale
from .errors import (
    CacheFull,
    InvalidRequest,
    SequenceBusy,
    SequenceLost,
    SequenceTakenOver,
    integer,
    text,
)
from .fleet import Fleet
from .info import SequenceSummary, ServerInfo, from_message
from .ledger import Ledger
from .options import Options, Settings
from .runtime import Runtime
from .sequence import AsyncSequence, SequenceHandle, opening
from .server import Server
from .tensors import Encoded, Tensor
from .tracking import Stripes, Tracked, claim


class AsyncClient:
    """A client of one or many servers, for the tasks of one event loop.

    An address is HOST:PORT, [IPV6]:PORT or unix:PATH, and a HOST may resolve to several servers.
    Nothing connects before the first call.
    """

    _runtime: ClassVar[Callable[[], Runtime]] = AsyncioRuntime

    def __init__(self, addresses: str | Iterable[str], **options: Unpack[Options]) -> None:
        self._fleet = Fleet(addresses, Settings(**options), type(self)._runtime())
        self._ledger = Ledger(self._fleet)

    async def info(self) -> ServerInfo:
        """Describes the first server that answers. It does not retry."""
        return (await self._fleet.survey())[0].info

    async def servers(self) -> list[ServerInfo]:
        """Describes every server that answers. It does not retry."""
        return [server.info for server in await self._fleet.survey(everyone=True)]

    @opening
    async def sequence(
        self,
        sequence_id: str | None = None,
        *,
        on: str | None = None,
        spread: int = 1,
        stripe_rows: int = 256,
    ) -> AsyncSequence:
        """Opens an empty sequence, on the server at `on` or else the one with most free pages.

        With `spread`, that many servers take `stripe_rows` of its rows in turn.
        """
        stripes = Stripes(
            integer("spread", spread, 1, 1024 if on is None else 1),
            integer("stripe_rows", stripe_rows, 1, 1 << 20),
        )
        tracked = await placement.create(self._ledger, sequence_id, stripes, on)
        return AsyncSequence(self._ledger, tracked)

    @opening
    async def attach(self, sequence_id: str, *, on: str | None = None) -> AsyncSequence:
        """Takes over a sequence that is on a server already. Its last owner can write no more."""
        return AsyncSequence(self._ledger, await placement.attach(self._ledger, sequence_id, on))

    async def decode(
        self,
        sequences: Iterable[SequenceHandle],
        layer: int,
        query: Encoded[Tensor] | Tensor,
        new_rows: Any = None,
        *,
        softmax_scale: float,
        query_tokens: Any = None,
        visible_rows: Any = None,
        listed_rows: Any = None,
        precision: Precision = "default",
    ) -> Attention[Tensor]:
        """Appends `new_rows` to one layer of the sequences, then attends over it.

        `query` is (sequences, heads, 576) or (sequences, tokens, heads, 576). With `query_tokens`,
        a count for each sequence, it is (their sum, heads, 576). For each token, `new_rows` has a
        row, `visible_rows` how many rows it sees, and `listed_rows` which, padded with -1.
        By default the tokens are causal and belong to the last rows.

        The output has the query's kind of tensor, device and dtype. If the call raises, no
        sequence has grown, and it can be repeated.
        """
        tracked = self._own(sequences)
        batch = Batch.check(len(tracked), query, new_rows, query_tokens, visible_rows, listed_rows)
        return await fan_out.decode(
            self._ledger,
            tracked,
            min(tracked, key=lambda sequence: len(sequence.lengths)).layer(layer),
            batch,
            softmax_scale=check_scale(softmax_scale),
            precision=check_precision(precision),
        )

    async def evacuate(self) -> list[str]:
        """Moves this client's sequences off draining servers, and returns their ids.

        Call it between steps. It passes over those that are in a call, or turn out to be lost.
        If some fit nowhere, it moves the others before it raises CacheFull.
        """
        holders = self._fleet.holders()
        infos = await self._fleet.runtime.gather(Server.refresh, holders)
        draining = {it.address for it in infos if isinstance(it, ServerInfo) and it.draining}
        moved = []
        no_room = None
        for sequence in self._ledger.sequences() if draining else ():
            parts = [part for part in sequence.parts if part.server.address in draining]
            if not parts or sequence.state != "open":
                continue
            try:
                with claim([sequence], None, changes=True):
                    for part in parts:
                        await placement.move(self._ledger, part, None)
            except (SequenceBusy, SequenceLost, SequenceTakenOver):
                pass
            except CacheFull as error:
                no_room = error
            else:
                moved.append(sequence.id)
        if no_room is not None:
            raise no_room
        return moved

    async def renew(self) -> list[str]:
        """Renews the idle lease of every open sequence, and returns the ids of those found lost."""
        sequences = self._ledger.sequences()
        for error in await self._ledger.audit(part for it in sequences for part in it.parts):
            raise error
        return [sequence.id for sequence in sequences if sequence.state == "lost"]

    async def list_sequences(self, prefix: str = "") -> list[SequenceSummary]:
        """Every caller's sequences whose ids start with `prefix`, on each server that answers."""
        text("prefix", prefix, shortest=0)
        found: list[SequenceSummary] = []
        for server in await self._fleet.survey(everyone=True):
            token: str | None = None
            while token != "":
                page = await server.call("ListSequences", prefix=prefix, page_token=token)
                token = page.next_page_token
                for summary in page.sequences:
                    found.append(from_message(SequenceSummary, summary, address=server.address))
        return found

    async def drain(self, address: str, *, resume: bool = False) -> int:
        """Makes a server refuse new sequences, or accept them again. Returns how many it has."""
        server = await self._fleet.find(address)
        return int((await server.call("Drain", resume=resume)).sequences)

    async def close(self) -> None:
        """Releases the sequences that are still open, and disconnects."""
        for sequence in self._ledger.sequences():
            self._ledger.end(sequence, "released")
        await self._fleet.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _own(self, sequences: Iterable[SequenceHandle]) -> list[Tracked]:
        if not isinstance(sequences, Iterable):
            raise InvalidRequest(f"sequences is {sequences!r}, expected a list of them")
        tracked = []
        for index, handle in enumerate(sequences):
            if not isinstance(handle, SequenceHandle) or handle._ledger is not self._ledger:
                raise InvalidRequest(f"sequences[{index}] is {handle!r}, expected this client's")
            tracked.append(handle._tracked)
        return tracked
