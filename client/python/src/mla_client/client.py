"""The client, as coroutines. blocking.py runs the same ones without an event loop."""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Self, Unpack

from . import fan_out, placement
from .asyncio_runtime import AsyncioRuntime
from .attention import Attention
from .batch import Arithmetic, Batch, Precision
from .errors import (
    InvalidRequest,
    MlaError,
    SequenceBusy,
    integer,
    text,
)
from .info import SequenceSummary, ServerInfo, from_message
from .ledger import Ledger
from .options import Options, Settings
from .runtime import Runtime, near_tensors
from .sequence import AsyncSequence, SequenceHandle, opening
from .server import Server
from .tensors import Encoded, Tensor, any_on_device
from .tracking import Stripes, Tracked, require_open


class AsyncClient:
    """A client of one or many servers, for the tasks of one event loop.

    An address is HOST:PORT, [IPV6]:PORT or unix:PATH, and a HOST may resolve to several servers.
    Nothing connects before the first call.
    """

    _runtime: ClassVar[Callable[[], Runtime]] = AsyncioRuntime

    def __init__(self, addresses: str | Iterable[str], **options: Unpack[Options]) -> None:
        self._ledger = Ledger(addresses, Settings(**options), type(self)._runtime())
        self._fleet = self._ledger.fleet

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
        with self._fleet.operation():
            tracked = await placement.create(self._ledger, sequence_id, stripes, on)
        return AsyncSequence(self._ledger, tracked)

    @opening
    async def attach(self, sequence_id: str, *, on: str | None = None) -> AsyncSequence:
        """Takes over a sequence that is on a server already. Its last owner is shut out."""
        with self._fleet.operation():
            return AsyncSequence(
                self._ledger, await placement.attach(self._ledger, sequence_id, on)
            )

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
        output_dtype: Any = None,
    ) -> Attention[Tensor]:
        """Appends `new_rows` to one layer of the sequences, then attends over it.

        `query` is (sequences, heads, 576) or (sequences, tokens, heads, 576). With `query_tokens`,
        a count for each sequence, it is (their sum, heads, 576). For each token, `new_rows` has a
        row, `visible_rows` how many rows it sees, and `listed_rows` which, padded with -1.
        By default the tokens are causal and belong to the last rows.

        The output has the query's kind of tensor, device and dtype. With an `output_dtype` of
        float32 it is never rounded to bf16, which suits results that will be merged.
        If the call raises, no sequence has grown, and it can be repeated.
        """
        tracked = self._own(sequences)
        if self._fleet.settings.retry_seconds == 0:
            # Under a flood the client's own CPU is scarce, so refuse before preparing the call.
            with self._fleet.operation():
                require_open(tracked)
                for server in {part.server for sequence in tracked for part in sequence.parts}:
                    server.require_room()
        tensors = (query, new_rows, query_tokens, visible_rows, listed_rows)
        batch, arithmetic = await near_tensors(
            self._fleet.runtime,
            any_on_device(*tensors, softmax_scale),
            lambda: (
                Batch.check(len(tracked), *tensors),
                Arithmetic.check(softmax_scale, precision, output_dtype),
            ),
        )
        return await fan_out.decode(
            self._ledger,
            tracked,
            min(tracked, key=lambda sequence: len(sequence.lengths)).layer(layer),
            batch,
            arithmetic,
        )

    async def evacuate(self) -> list[str]:
        """Moves this client's sequences off draining servers, and returns their ids.

        Call it between steps. It passes over those that are in a call, or turn out to be lost.
        If some cannot be moved, it moves the others before it raises the first error.
        """
        with self._fleet.operation():
            gather = self._fleet.runtime.gather
            holders = await gather(self._fleet.refresh, self._fleet.holders())
            up = [server for server in holders if isinstance(server, Server)]
            draining = {server for server in up if server.info.draining}
            if not draining:
                return []
            # The keeper's first renewal could be too late for a lease that has nearly run out.
            await gather(lambda it: it.leases.renew(), [it for it in up if it.lease_seconds])
            moved, errors = [], []
            for sequence in self._ledger.sequences():
                if not any(part.server in draining for part in sequence.parts):
                    continue
                try:
                    await self._move_off(sequence, draining)
                    moved.append(sequence.id)
                except MlaError as error:
                    if sequence.state == "open" and not isinstance(error, SequenceBusy):
                        errors.append(error)
            if errors:
                raise errors[0]
            return moved

    async def renew(self) -> list[str]:
        """Renews the idle lease of every open sequence, and returns the ids of those found lost."""
        sequences = self._ledger.sequences()
        with self._fleet.operation():
            for error in await self._ledger.audit(part for it in sequences for part in it.parts):
                raise error
        return [sequence.id for sequence in sequences if sequence.state == "lost"]

    async def list_sequences(self, prefix: str = "") -> list[SequenceSummary]:
        """Every caller's sequences whose ids start with `prefix`, on each server that answers."""
        text("prefix", prefix, shortest=0)
        return [
            from_message(SequenceSummary, summary, address=server.address)
            for server in await self._fleet.survey(everyone=True)
            for summary in await server.listing(prefix)
        ]

    async def drain(self, address: str, *, resume: bool = False) -> int:
        """Makes a server refuse new sequences, or accept them again. Returns how many it has."""
        server = await self._fleet.find(address)
        return int((await server.call("Drain", resume=resume)).sequences)

    async def close(self) -> None:
        """Releases the sequences that are still open, and disconnects.

        In a forked child it does nothing, as the sequences and connections are the parent's.
        """
        if self._fleet.process.is_another:
            return
        for sequence in self._ledger.sequences():
            self._ledger.end(sequence, "released")
        await self._fleet.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _move_off(self, sequence: Tracked, servers: set[Server]) -> None:
        with self._ledger.claim([sequence], None, changes=True):
            for part in list(sequence.parts):
                if part.server in servers:
                    await placement.move(self._ledger, part, None)

    def _own(self, sequences: Iterable[SequenceHandle]) -> list[Tracked]:
        if not isinstance(sequences, Iterable):
            raise InvalidRequest(f"sequences is {sequences!r}, expected a list of them")
        tracked = []
        for index, handle in enumerate(sequences):
            if not isinstance(handle, SequenceHandle) or handle._ledger is not self._ledger:
                raise InvalidRequest(f"sequences[{index}] is {handle!r}, expected this client's")
            tracked.append(handle._tracked)
        return tracked
