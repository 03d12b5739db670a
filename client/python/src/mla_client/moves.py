"""Copying sequences to other servers, so that a page that they share is sent once."""

import hashlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace

from . import ranking, starting
from .errors import CacheFull, MlaError, NotFound, RowsLost, SequenceBusy, Unavailable
from .ledger import Ledger
from .prefixes import KEY_BYTES, Found, give_keys, look_up
from .rows import Run, read_runs, write_runs
from .server import Fields, Server, log
from .tracking import Part, Tracked, require_open

TURN_POLL_SECONDS = 0.005


async def evacuate(ledger: Ledger) -> list[str]:
    fleet = ledger.fleet
    holders = await fleet.runtime.gather(fleet.refresh, fleet.holders())
    up = [server for server in holders if isinstance(server, Server)]
    draining = {server for server in up if server.info.draining}
    if not draining:
        return []
    # The keeper's first renewal could be too late for a lease that has nearly run out.
    await fleet.runtime.gather(lambda it: it.leases.renew(), [it for it in up if it.lease_seconds])
    leaving = [it for it in ledger.sequences() if any(part.server in draining for part in it.parts)]
    moved, errors = set(), []
    for sequence in sorted(leaving, key=turn):
        try:
            with ledger.claim([sequence], None, changes=True):
                for part in list(sequence.parts):
                    if part.server in draining:
                        await move(ledger, part, None)
            moved.add(sequence)
        except MlaError as error:
            if sequence.state == "open" and not isinstance(error, RowsLost | SequenceBusy):
                errors.append(error)
    if errors:
        raise errors[0]
    return [sequence.id for sequence in leaving if sequence in moved]


def turn(sequence: Tracked) -> tuple[int, int]:
    """Of a page's holders, the first to go should bring all its rows.

    One with a reservation goes before its equals, since reserving copies a page that is shared.
    """
    return -sum(sequence.lengths), -sequence.reserved


async def move(ledger: Ledger, source: Part, to: Server | None) -> None:
    """Until the copy is whole, the sequence stays where it was."""
    sequence = source.sequence
    servers = await ledger.fleet.accepting() if to is None else [to]
    home = source.server.info.instance_id
    servers = [server for server in servers if server.info.instance_id != home]
    if not servers:
        if to is not None:
            return
        raise Unavailable(f"no other server can take sequence {sequence.id!r}")
    # A server of the first release does not check owners, and would let us read another's rows.
    for error in await ledger.audit([source]):
        raise error
    require_open([sequence])
    try:
        made = await copy(ledger, source, sequence, servers)
        # The sequence may have been released meanwhile, since a release needs no claim.
        unused = source if sequence.state == "open" else made
        sequence.parts[source.index] = made
        sequence.take_revisions()  # Ends any plan that names the old part.
        unused.forget(release=True)
    finally:
        await ledger.fleet.release_orphans()
    require_open([sequence])


async def copy(ledger: Ledger, source: Part, sequence: Tracked, servers: list[Server]) -> Part:
    """Makes a part of `sequence` elsewhere, from as many of the source's rows as that tracks."""
    job = _Copy(ledger, source, sequence)
    made = await job.to_one_of(ranking.suitable(sequence, servers))
    if made.kv_format != source.kv_format:
        log.warning("%r is rounded from %s to %s", made.id, source.kv_format, made.kv_format)
    return made


class _Copy:
    def __init__(self, ledger: Ledger, source: Part, sequence: Tracked) -> None:
        self._ledger, self._source, self._sequence = ledger, source, sequence
        self._lengths = [source.length(length) for length in sequence.lengths]
        self._reserved = source.length(sequence.reserved)
        self._keys: list[bytes] = []  # Of the source's pages, if another server can use them.
        self._found: dict[Server, Found] = {}

    async def to_one_of(self, servers: list[Server]) -> Part:
        async def ask(server: Server) -> None:
            self._found[server] = await look_up(server, self._keys_for(server, self._keys))

        def draw(server: Server) -> int:
            return self._found[server].pages if self._fits(server) else -1

        if any(map(self._has_like_pages, servers)):
            self._keys = await self._source_s_keys()
        async with self._alone():
            await ranking.each(self._ledger.fleet.runtime, ask, servers)
            ranked = ranking.ranked(self._sequence, servers, self._source, draw)
            return await ranking.first_to_take(ranked, self._to)

    async def _to(self, server: Server) -> Part:
        part = Part(self._sequence, self._source.index, server)
        fields: Fields = {"page_keys": self._keys_for(server, self._keys)}
        found = await starting.start("CreateSequence", [part], [fields], ids_are_random=False)
        try:
            with self._ledger.fleet.operation():  # The copy's server may be new to the client.
                held = await self._make_room(part, found.get(part, [0] * len(self._lengths)))
                await self._send_rows(part, held)
                if self._reserved or not any(held):
                    await part.call("ReservePages", tokens=self._reserved)
                if fields["page_keys"] and held != self._lengths:
                    await self._publish(part)
        except BaseException as error:
            part.forget(release=True)
            if isinstance(error, NotFound):
                raise Unavailable(f"the copy was lost: {error}") from None
            raise
        return part

    async def _make_room(self, part: Part, found: list[int]) -> list[int]:
        """Passes a full server over before any row is sent. Returns the rows that need not be."""
        sequence, server = self._sequence, part.server
        held = list(map(min, found, self._lengths))
        if any(found):  # This also gives every layer the epoch that readers will wait for.
            stamps = {"revision": sequence.take_revisions(), "epoch": sequence.epoch}
            await part.call("TruncateSequence", layer_lengths=held, **stamps)
        if not any(held):
            await part.call("ReservePages", tokens=max(self._reserved, *self._lengths))
        elif not self._fits(server):  # A reservation would copy pages that should stay shared.
            raise CacheFull(
                f"{server.address}: the cache is full: sequence {part.id!r} needs "
                f"{self._lacking(server)} more pages, and {self._found[server].free_pages} are free"
            )
        server.empty.discard(part.id)
        return held

    async def _send_rows(self, part: Part, held: list[int]) -> None:
        source, sequence = self._source, self._sequence
        chunk_bytes = self._ledger.fleet.settings.chunk_bytes
        for layer, length in enumerate(self._lengths):
            step = chunk_bytes // Run.to_read(source, [layer], 0, 0).row_bytes
            for first in range(held[layer], length, step):
                run = Run.to_read(source, [layer], first, min(step, length - first))
                async with self._asking_source():
                    await read_runs([run], [layer], chunk_bytes)
                revision = sequence.take_revisions(len(run))
                run = replace(run, part=part, revision=revision, epoch=sequence.epoch)
                await write_runs([run], [layer], chunk_bytes)

    async def _publish(self, part: Part) -> None:
        """A late write may have changed a page while it was read. It then has another key."""
        unchanged = []
        for before, after in zip(self._keys, await self._source_s_keys(), strict=False):
            if before != after:
                break
            unchanged.append(before)
        if unchanged:
            await give_keys(part, self._keys_for(part.server, unchanged))

    async def _source_s_keys(self) -> list[bytes]:
        source = self._source
        if not (pages := source.server.pages_for(max(self._lengths))):
            return []
        async with self._asking_source():
            keys = (await source.call("KeyPages")).page_keys[: pages * KEY_BYTES]
        return [keys[first : first + KEY_BYTES] for first in range(0, len(keys), KEY_BYTES)]

    def _has_like_pages(self, server: Server) -> bool:
        home = self._source.server
        both_have_keys = home.has("page_keys") and server.has("page_keys")
        return both_have_keys and home.info.page_tokens == server.info.page_tokens

    def _keys_for(self, server: Server, keys: list[bytes]) -> bytes:
        """Rounded rows are other rows, so they get other keys, of KeyPages's kind."""
        if not self._has_like_pages(server):
            return b""
        keys = keys[: server.info.limits.max_page_keys]
        if (kv_format := server.info.kv_format) != self._source.kv_format:
            keys = [
                bytes(16) + hashlib.sha256(it + kv_format.encode()).digest()[:16] for it in keys
            ]
        return b"".join(keys)

    def _lacking(self, server: Server) -> int:
        return server.pages_for(max(self._reserved, *self._lengths)) - self._found[server].pages

    def _fits(self, server: Server) -> bool:
        return self._lacking(server) <= self._found[server].free_pages

    @asynccontextmanager
    async def _alone(self) -> AsyncIterator[None]:
        """Copies that start with the same page take turns, or each would send it."""
        copying, first = self._ledger.copying, self._keys[0] if self._keys else self
        try:
            while copying.setdefault(first, self) is not self:
                await self._ledger.fleet.runtime.sleep(TURN_POLL_SECONDS)
            yield
        finally:
            if copying.get(first) is self:
                del copying[first]

    @asynccontextmanager
    async def _asking_source(self) -> AsyncIterator[None]:
        try:
            yield
        except MlaError as error:
            await self._ledger.explain([([self._source], error)])
            raise
