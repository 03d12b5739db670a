"""The client, as coroutines. blocking.py runs the same ones without an event loop."""

import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from typing import Any, ClassVar, Self, Unpack

import numpy as np
import numpy.typing as npt

from . import arguments, contents, fan_out, moves, placement, prefixes, readers, rollback, saving
from .asyncio_runtime import AsyncioRuntime
from .attention import Attention
from .batch import Arithmetic, Batch, Precision
from .errors import InvalidRequest, integer, text
from .indexer import Index, tensors_of
from .info import SequenceSummary, ServerInfo, from_message
from .ledger import Ledger
from .options import Options, Settings
from .readers import Share
from .runtime import Runtime, near_tensors
from .sequence import AsyncSequence, OwnSequence, Reader, SequenceHandle, opening
from .tensors import BF16, Array, Encoded, Tensor, any_on_device, unpack
from .tracking import Stripes, require_open


class AsyncClient:
    """A client of one or many servers, for the tasks of one event loop.

    An address is HOST:PORT, [IPV6]:PORT or unix:PATH, and a HOST may resolve to several servers.
    One that leaves DNS still serves its sequences. Nothing connects before the first call.

    Calls on different layers of a sequence may overlap, and so may reads. Other overlaps raise
    SequenceBusy. Where a method takes `lengths`, `positions` or `counts`, give one for all or a
    list. `layers` is all of them by default; if those differ in length, `write` needs `positions`
    and `read` needs `counts`. With a server of another `info().row_width`, read that for 576.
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
        tokens: Any = None,
        on: str | None = None,
        spread: int = 1,
        stripe_rows: int = 256,
    ) -> AsyncSequence:
        """Opens a sequence, on the server at `on` or else the one with most free pages.

        With `tokens` it starts with their longest published prefix, which its `length` tells, and
        prefers the server that has that, if an eighth of its pages would stay free. Leave out a
        last token whose logits you need.
        With `spread`, that many servers take `stripe_rows` of its rows in turn, and part k has the
        id ID#k/spread. If they differ in cache format, it decodes but cannot be read.
        """
        stripes = Stripes(
            integer("spread", spread, 1, 1024 if on is None else 1),
            integer("stripe_rows", stripe_rows, 1, 1 << 20),
        )
        prompts = []
        if tokens is not None:
            if stripes.parts > 1:
                raise InvalidRequest(f"spread is {spread}, expected 1 with tokens")
            prompts = await near_tensors(
                self._fleet.runtime,
                any_on_device(tokens),
                lambda: [prefixes.Prompt("tokens", tokens, self._fleet.settings.namespace)],
            )
        with self._fleet.operation():
            [tracked] = await placement.create(self._ledger, [sequence_id], stripes, on, prompts)
        return AsyncSequence(self._ledger, tracked)

    @opening
    async def attach(self, sequence_id: str, *, on: str | None = None) -> AsyncSequence:
        """Takes over a sequence that is on a server already. Its last owner is shut out.

        A server of the first release refuses only that owner's writes.
        """
        with self._fleet.operation():
            return AsyncSequence(
                self._ledger, await placement.attach(self._ledger, sequence_id, on)
            )

    async def create(
        self,
        ids: int | Iterable[str] | None = None,
        *,
        tokens: Iterable[Any] | None = None,
        on: str | None = None,
    ) -> list[AsyncSequence]:
        """Opens that many sequences, or one for each id. All or nothing.

        `tokens` has each one's, as `sequence` takes them, and may stand in for `ids`.
        """
        entries = [] if tokens is None else arguments.in_order("tokens", tokens)
        names = arguments.ids(len(entries) if ids is None and tokens is not None else ids)
        prompts = [] if tokens is None else await self._prompts(entries, len(names))
        with self._fleet.operation():
            opened = await placement.create(self._ledger, names, Stripes(), on, prompts)
        return [AsyncSequence(self._ledger, tracked) for tracked in opened]

    async def fork(
        self,
        parents: Iterable[OwnSequence],
        *,
        ids: Iterable[str] | None = None,
        lengths: int | Iterable[int | None] | None = None,
    ) -> list[AsyncSequence]:
        """Opens a fork of each parent, which may appear many times. All or nothing."""
        tracked = arguments.own(self._ledger, parents)
        names = [None] * len(tracked) if ids is None else arguments.each("ids", ids, tracked)
        shared = arguments.one_or_each("lengths", lengths, tracked)
        children = await placement.fork(self._ledger, tracked, names, shared)
        return [AsyncSequence(self._ledger, child) for child in children]

    async def write(
        self,
        sequences: Iterable[OwnSequence],
        rows: Iterable[Any],
        *,
        layers: Iterable[int] | None = None,
        positions: int | Iterable[int | None] | None = None,
        index_keys: Iterable[Any] | None = None,
    ) -> None:
        """Appends rows (layers, n, 576) to each sequence, or replaces those from its position on.

        `index_keys` has a tensor (those of the layers that have keys, n, 128) for each.
        All or nothing, but for the rows replaced: if it fails, each layer ends at its position.
        """
        tracked = arguments.own(self._ledger, sequences)
        chosen = arguments.layers(layers, tracked)
        starts = arguments.one_or_each("positions", positions, tracked)
        packed = await self._fleet.runtime.on_caller_s_thread(
            lambda: arguments.contents(rows, index_keys, tracked, len(chosen)),
        )
        await contents.write(self._ledger, tracked, chosen, packed, starts)

    async def read(
        self,
        sequences: Iterable[OwnSequence],
        *,
        layers: Iterable[int] | None = None,
        positions: int | Iterable[int] = 0,
        counts: int | Iterable[int | None] | None = None,
    ) -> list[Encoded[Array]]:
        """Returns each sequence's rows as they are stored, with the leading axes (layers, n).

        Each one's `index_keys` are those of the layers that have any.
        """
        tracked = arguments.own(self._ledger, sequences)
        found = await contents.read(
            self._ledger,
            tracked,
            arguments.layers(layers, tracked),
            arguments.one_or_each("positions", positions, tracked),
            arguments.one_or_each("counts", counts, tracked),
        )
        return [unpack(*own) for own in found]

    async def truncate(
        self, sequences: Iterable[OwnSequence], lengths: int | Iterable[int | Iterable[int]]
    ) -> None:
        """Cuts each sequence as its own `truncate` would. All are cut, even if the call fails."""
        tracked = arguments.own(self._ledger, sequences)
        cuts = arguments.one_or_each("lengths", lengths, tracked)
        await rollback.truncate(self._ledger, tracked, cuts)

    async def keep(
        self,
        sequences: Iterable[OwnSequence],
        paths: Iterable[Any],
        *,
        layers: Iterable[int] | None = None,
    ) -> None:
        """Of each sequence's last decode with `parents`, keeps one path and drops the rest.

        A path lists tokens from a root down, and may be empty. A layer that is behind keeps as much
        of it as it holds. All or nothing: if a call to a server fails, no token of any is kept.
        Until a tree's other branches are dropped, a token that would see them is refused, and so
        are `write` and `share`.
        """
        tracked = arguments.own(self._ledger, sequences)
        checked = await self._fleet.runtime.on_caller_s_thread(
            lambda: arguments.paths(paths, tracked)
        )
        await rollback.keep(self._ledger, tracked, checked, arguments.layers(layers, tracked))

    async def fetch(self, sequences: Iterable[SequenceHandle]) -> None:
        """Does each sequence's own `fetch`. If it fails, some may have come back."""
        await contents.fetch(self._ledger, arguments.own(self._ledger, sequences, or_readers=True))

    async def publish(self, sequences: Iterable[OwnSequence], tokens: Iterable[Any]) -> list[int]:
        """Does each sequence's own `publish`. If it fails, some may have been published."""
        tracked = arguments.own(self._ledger, sequences)
        prompts = await self._prompts(arguments.in_order("tokens", tokens), len(tracked))
        return await prefixes.publish(self._ledger, tracked, prompts)

    async def release(self, sequences: Iterable[SequenceHandle]) -> None:
        """Frees each one's pages, now or when its server next answers. It is harmless to repeat."""
        await self._ledger.release(arguments.own(self._ledger, sequences, or_readers=True))

    @asynccontextmanager
    async def step(self, sequences: Iterable[SequenceHandle]) -> AsyncIterator[None]:
        """If the body raises, each layer of each sequence is cut back to the length it has now.

        Rows that the body has cut or replaced do not come back. After RowsLost, the cut is all that
        a sequence needs if it lost only this step's rows. Readers are ended instead: open new ones.
        """
        undo = self._undo_to_now(sequences)
        try:
            yield
        except BaseException:
            await undo()
            raise

    async def readers(self, shares: Iterable[Share]) -> list[Reader]:
        """Opens read-only handles on other clients' sequences, with no call to a known server.

        A decode on them stores nothing. It waits for the writer to store as many `new_rows`, for
        nine tenths of `timeout_seconds` at most. They outlast a restart if the sequence is whole.
        After any other change to a sequence, or a failure, open a new reader from a new share.
        """
        with self._fleet.operation():
            return [
                Reader(self._ledger, await readers.follow(self._ledger, shared))
                for shared in arguments.listed("shares", shares)
            ]

    def empty(self, shape: int | Iterable[int], dtype: npt.DTypeLike = BF16) -> Array:
        """An array in shared memory, for queries. It lives until its last view has gone.

        With the transport "shm" a server reads such a query in place, and the decode's results are
        arrays of the same kind, which the server has written in place. So it does with a contiguous
        slice, or with `torch.from_numpy(query.view(np.int16)).view(torch.bfloat16)`.

        Results are copied if they are not bfloat16, come from several calls, or while you hold 16
        others. `new_rows` is always copied, since an attempt that timed out could otherwise store
        rows that you had changed since. A forked child shares these arrays with its parent, which
        may use their memory again.
        """
        self._fleet.process.claim()
        axes = shape if isinstance(shape, Iterable) else [shape]
        axes = [integer("an axis of shape", axis, 0, 1 << 32) for axis in axes]
        size = integer("the array's size", math.prod(axes) * np.dtype(dtype).itemsize, 0, 1 << 36)
        return self._ledger.pool.lend(size)[1].view(dtype).reshape(axes)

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
        parents: Any = None,
        sinks: Any = None,
        index: Index | None = None,
        index_keys: Any = None,
        precision: Precision = "default",
        output_dtype: Any = None,
    ) -> Attention[Tensor]:
        """Appends `new_rows` to one layer of the sequences, then attends over it.

        `query` is (sequences, heads, 576) or (sequences, tokens, heads, 576). With `query_tokens`,
        a count for each sequence, it is (their sum, heads, 576). For each token, `new_rows` has a
        row, `visible_rows` how many rows it sees, and `listed_rows` which, padded with -1.
        Or `parents` has each one's parent among its sequence's tokens, or -1: it then sees the
        earlier rows, its ancestors and itself, and `keep` follows the last layer.
        By default the tokens are causal and belong to the last rows.

        With `index`, the server chooses among the rows that a token sees. New rows in a layer with
        index keys need `index.new_keys`, or `index_keys` in a decode that does not choose.
        A later layer can take the choice as `listed_rows`, beside any `parents` for `keep`.

        `sinks` has a logit for each head, which joins every softmax unscaled and has no value. The
        lse counts it, so of results that you will merge, give it to exactly one.

        The output has the query's kind of tensor, device and dtype. With an `output_dtype` of
        float32 it is never rounded to bf16, which suits results that will be merged.
        A batch past 64 MiB or a server's limits goes as several calls; an empty one gives empty
        results. If the call raises, no sequence has grown, and it can be repeated.
        """
        tracked = arguments.own(self._ledger, sequences, or_readers=True)
        if self._fleet.settings.retry_seconds == 0:
            # Under a flood the client's own CPU is scarce, so refuse before preparing the call.
            with self._fleet.operation():
                require_open(tracked)
                for server in {part.server for sequence in tracked for part in sequence.parts}:
                    server.require_room()
        masks = (query_tokens, visible_rows, listed_rows, parents)
        tensors = (query, new_rows, *masks, sinks, index_keys)
        on_device = any_on_device(
            *tensors, softmax_scale, *(() if index is None else tensors_of(index))
        )
        pool = self._ledger.pool if on_device and self._fleet.settings.transport == "shm" else None
        batch, arithmetic = await near_tensors(
            self._fleet.runtime,
            on_device,
            lambda: (
                Batch.check(
                    len(tracked), arguments.row_width(tracked, query), pool, *tensors, index
                ),
                Arithmetic.check(softmax_scale, precision, output_dtype),
            ),
        )
        if tracked:
            layer = integer("layer", layer, 0, min([len(it.lengths) for it in tracked]) - 1)
        return await fan_out.decode(self._ledger, tracked, layer, batch, arithmetic)

    async def evacuate(self) -> list[str]:
        """Moves this client's sequences off draining servers, and returns their ids.

        Pages that they share stay shared, where the new server has room for them all.
        Call it between steps. It passes over those that are in a call, or turn out to be lost.
        If some cannot be moved, it moves the others before it raises the first error.
        """
        with self._fleet.operation():
            return await moves.evacuate(self._ledger)

    async def renew(self) -> list[str]:
        """Renews the idle lease of every open sequence, and returns the ids of those found lost."""
        sequences = self._ledger.sequences()
        with self._fleet.operation():
            for error in await self._ledger.audit(part for it in sequences for part in it.parts):
                raise error
        return [sequence.id for sequence in sequences if sequence.is_lost]

    async def list_sequences(self, prefix: str = "") -> list[SequenceSummary]:
        """Every caller's sequences whose ids start with `prefix`, on each server that answers."""
        text("prefix", prefix, shortest=0)
        return [
            from_message(
                SequenceSummary,
                summary,
                address=server.address,
                own_pages=summary.own_pages if server.has("page_keys") else None,
            )
            for server in await self._fleet.survey(everyone=True)
            for summary in await server.listing(prefix)
        ]

    async def drain(self, address: str, *, resume: bool = False) -> int:
        """Makes a server refuse new sequences, or accept them again. Returns how many it has."""
        server = await self._fleet.find(address)
        return int((await server.call("Drain", resume=resume)).sequences)

    async def save(self) -> None:
        """Has every server write its cache to its store, and waits for that.

        If one is down, has no store or cannot save, the others finish before it raises.
        """
        await saving.save(self._fleet)

    async def close(self) -> None:
        """Releases the sequences that are still open, and disconnects.

        In a forked child it does nothing, as the sequences and connections are the parent's.
        """
        if self._fleet.process.is_another:
            return
        for sequence in self._ledger.sequences():
            self._ledger.end(sequence, "released")
        self._ledger.pool.close()
        await self._fleet.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _prompts(self, tokens: list[Any], count: int) -> list[prefixes.Prompt]:
        return await near_tensors(
            self._fleet.runtime,
            any_on_device(*tokens),
            lambda: arguments.prompts(tokens, count, self._fleet.settings.namespace),
        )

    def _undo_to_now(self, sequences: Iterable[SequenceHandle]) -> Callable[[], Awaitable[None]]:
        tracked = arguments.own(self._ledger, sequences, or_readers=True)
        before = {it: list(it.lengths) for it in tracked}
        return lambda: rollback.undo(self._ledger, before)
