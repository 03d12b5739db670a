"""Putting sequences on servers: new ones, forks, copies, and ones that are there already."""

import functools
import math
import operator
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

from .errors import (
    CacheFull,
    Draining,
    InvalidRequest,
    MlaError,
    NotFound,
    Overloaded,
    SequenceExists,
    SequenceLost,
    TimedOut,
    Unavailable,
    integer,
    text,
)
from .fleet import room
from .ledger import Ledger, by_server
from .rows import Run, read_runs, write_runs
from .runtime import T
from .server import Fields, Server, log
from .tensors import empty_rows
from .tracking import Part, Stripes, Tracked, require_open

# An attach jumps this far, past any revision that the last owner has taken but not yet sent.
TAKEOVER_REVISIONS = 1 << 32


async def create(
    ledger: Ledger, ids: Sequence[str | None], stripes: Stripes, on: str | None
) -> list[Tracked]:
    """All or nothing. An id of None is chosen at random."""
    chosen, are_random = [_choose_id(it) for it in ids], not any(ids)
    if not chosen:
        return []
    fleet = ledger.fleet
    servers = await fleet.accepting(stripes.parts) if on is None else [await fleet.find(on)]
    sequences = [Tracked(name, stripes, servers[0].info) for name in chosen]

    async def start(group: list[Tracked], index: int, server: Server) -> None:
        parts = [Part(sequence, index, server) for sequence in group]
        await _start(parts, are_random)
        for part in parts:
            part.sequence.parts.append(part)

    async with _opening(ledger, sequences):
        if stripes.parts == 1:
            for favourite, group in _deal(sequences, servers).items():
                ranked = sorted(servers, key=lambda it: (it is not favourite, -room(it)))
                await _first_to_take(ranked, functools.partial(start, group, 0))
            return sequences
        for sequence in sequences:
            for index in range(stripes.parts):
                ranked = _ranked(sequence, servers, sequence.parts[0] if index else None)
                await _first_to_take(ranked, functools.partial(start, [sequence], index))
    return sequences


async def fork(
    ledger: Ledger, parents: list[Tracked], ids: Sequence[str | None], lengths: Sequence[object]
) -> list[Tracked]:
    """All or nothing. A length of None stands for all that the parent holds."""

    async def start(pairs: list[tuple[Part, Tracked]]) -> list[Part]:
        server = pairs[0][0].server
        parts = [Part(child, source.index, server) for source, child in pairs]
        await _start(parts, not any(ids), [_fork_fields(*pair) for pair in pairs])
        server.empty.difference_update([part.id for part in parts])
        return parts

    with ledger.claim(parents, None, changes=False):
        children = [_child(*each) for each in zip(parents, ids, lengths, strict=True)]
        pairs = [(part, it) for of, it in zip(parents, children, strict=True) for part in of.parts]
        async with _opening(ledger, children):
            for own in by_server(pairs, operator.itemgetter(0)):
                try:
                    for part in await start(own):
                        part.sequence.parts.append(part)
                except Draining:
                    for source, child in own:
                        servers = await ledger.fleet.accepting()
                        child.parts.append(await _copy(ledger, source, child, servers))
                except MlaError as error:
                    await ledger.explain([([source for source, _ in own], error)])
                    raise
            for child in children:
                child.parts.sort(key=lambda part: part.index)
    return children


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
        copy = await _copy(ledger, source, sequence, servers)
        # The sequence may have been released meanwhile, since a release needs no claim.
        unused = source if sequence.state == "open" else copy
        sequence.parts[source.index] = copy
        sequence.take_revisions()  # Ends any plan that names the old part.
        unused.forget(release=True)
    finally:
        await ledger.fleet.release_orphans()
    require_open([sequence])


async def attach(ledger: Ledger, sequence_id: str, on: str | None) -> Tracked:
    text("sequence_id", sequence_id)
    fleet = ledger.fleet
    servers = await fleet.survey(everyone=True) if on is None else [await fleet.find(on)]
    found = {}
    for server in servers:
        with suppress(NotFound):
            found[server] = await server.call("GetSequence", sequence_id=sequence_id)
    if not found:
        raise SequenceLost(f"no server that answers has sequence {sequence_id!r}", (sequence_id,))
    if len(found) > 1:
        names = " and ".join(server.address for server in found)
        raise InvalidRequest(f"sequence {sequence_id!r} is on {names}: choose one with `on`")
    server, before = found.popitem()
    sequence = Tracked(sequence_id, Stripes(), server.info)
    sequence.revision = max(sequence.revision, before.revision + TAKEOVER_REVISIONS)
    sequence.parts.append(Part(sequence, 0, server))
    ledger.add(sequence)
    server.held.add(sequence_id)
    server.orphans.pop(sequence_id, None)  # A release that was put off must not follow.

    async def take_over(part: Part) -> list[int]:
        if server.has("owners"):
            await part.call("AttachSequence", previous_owner=before.owner)
        # This cuts nothing. Its revision shuts out a last owner of the first release, whose calls
        # name no owner, so that the lengths are final.
        # It also brings every layer to one epoch, which new readers will wait for.
        fence = {"revision": sequence.revision, "epoch": before.epoch + 1}
        await part.call("TruncateSequence", length=sequence.max_length, **fence)
        found = await server.call("GetSequence", sequence_id=part.id)
        sequence.epoch = found.epoch
        return list(found.lengths)

    try:
        [sequence.lengths] = await ledger.each_part(sequence, take_over)
    except BaseException:
        ledger.end(sequence, "detached")
        server.orphans.pop(sequence_id, None)
        raise
    fleet.runtime.undo_if_unseen(functools.partial(ledger.end, sequence, "detached"))
    return sequence


def _choose_id(sequence_id: str | None) -> str:
    return f"py-{uuid.uuid4().hex}" if sequence_id is None else text("sequence_id", sequence_id)


def _child(parent: Tracked, sequence_id: str | None, length: object) -> Tracked:
    child = Tracked(_choose_id(sequence_id), parent.stripes, parent.parts[0].server.info)
    child.lengths, child.drafts = list(parent.lengths), dict(parent.drafts)
    if length is not None:
        prefix = integer("length", length, 0, min(parent.lengths))
        child.shorten(dict.fromkeys(range(len(child.lengths)), prefix))
    if parent.epoch and len(set(child.lengths)) > 1:
        # It also gets any rows that the parent's failed calls have left. Readers must wait for the
        # write that replaces them.
        child.epoch = 1
    return child


def _fork_fields(source: Part, child: Tracked) -> Fields:
    lengths = {source.length(held) for held in child.lengths}
    prefix = {"length": lengths.pop()} if len(lengths) == 1 else {}
    return {"parent_id": source.id, "parent_owner": source.owner, **prefix}


@asynccontextmanager
async def _opening(ledger: Ledger, sequences: list[Tracked]) -> AsyncIterator[None]:
    """Leaves nothing behind if the body fails."""
    added: list[Tracked] = []

    def release() -> None:
        for sequence in added:
            ledger.end(sequence, "released")

    try:
        with ledger.undoing(release):
            for sequence in sequences:
                ledger.add(sequence)
                added.append(sequence)
            with ledger.claim(sequences, None, changes=True):
                yield
            require_open(sequences)
    except BaseException:
        await ledger.fleet.release_orphans()
        raise


async def _start(parts: list[Part], ids_are_random: bool, forks: Sequence[Fields] = ()) -> None:
    """Creates all the parts on their one server or none, or with `forks` forks them there."""
    server = parts[0].server
    ids = [part.id for part in parts]
    server.held.update(ids)
    server.empty.update(ids)
    # The releases of our last sequences of these ids.
    owed = {name: orphan for name in ids if (orphan := server.orphans.pop(name, None))}
    items = [(it, it.fields() | (forks[n] if forks else {})) for n, it in enumerate(parts)]
    may_exist: set[Part] = set()
    try:
        for name in list(owed):
            await server.release({name: owed[name]}, math.inf)
            del owed[name]
        for batch in server.batches(items):
            own, first = {part for part, _ in batch}, batch[0][0]
            if not ids_are_random and len(batch) == 1:
                # A server of the first release has no owners, to tell a stranger's sequence from
                # one that our first attempt made. So look before that attempt.
                with suppress(NotFound):
                    await server.call("GetSequence", sequence_id=first.id)
                    raise SequenceExists(f"{server.address}: sequence_id {first.id!r} is in use")
            may_exist |= own
            try:
                method = "ForkSequence" if forks else "CreateSequence"
                await server.call_for_each(method, [fields for _, fields in batch])
            except MlaError as error:
                if not error.ambiguous:
                    may_exist -= own
                    raise
                if not (isinstance(error, SequenceExists) and await _is_ours(first)):
                    raise
    except BaseException:
        for part in parts:
            if part.id in owed:
                server.forget(part.id, owed[part.id])
            else:
                part.forget(release=part in may_exist)
        raise


async def _is_ours(part: Part) -> bool:
    """Whether the sequence that a retried create has met was made by an earlier attempt."""
    if not part.server.has("owners"):
        return True
    with suppress(NotFound):  # Another id of its batch is the one in use.
        found = await part.server.call("GetSequence", sequence_id=part.id)
        return bool(found.owner == part.owner)
    return False


def _deal(sequences: list[Tracked], servers: list[Server]) -> dict[Server, list[Tracked]]:
    """Gives each in turn to the server that is then the roomiest."""
    dealt: dict[Server, list[Tracked]] = {}
    for sequence in sequences:
        roomiest = max(servers, key=lambda server: room(server, len(dealt.get(server, ()))))
        dealt.setdefault(roomiest, []).append(sequence)
    return dealt


def _ranked(sequence: Tracked, servers: list[Server], like: Part | None) -> list[Server]:
    """For a part: first those with no other part, then with the format of `like`, then by room."""
    taken, layers = {part.server for part in sequence.parts}, len(sequence.lengths)

    def rank(server: Server) -> tuple[bool, bool, float]:
        differs = like is not None and server.info.kv_format != like.kv_format
        return server in taken, differs, -room(server)

    width = sequence.row_width
    suitable = [it for it in servers if (it.info.layers, it.info.row_width) == (layers, width)]
    if not suitable:
        raise InvalidRequest(
            f"sequence {sequence.id!r} needs a server with {layers} layers and rows of {width}"
        )
    return sorted(suitable, key=rank)


async def _first_to_take(servers: list[Server], start: Callable[[Server], Awaitable[T]]) -> T:
    for server in servers[:-1]:
        with suppress(CacheFull, Draining, Overloaded, TimedOut, Unavailable):
            return await start(server)
    return await start(servers[-1])


async def _copy(ledger: Ledger, source: Part, sequence: Tracked, servers: list[Server]) -> Part:
    """Makes a part of `sequence` elsewhere, from as many of the source's rows as that tracks."""
    chunk_bytes = ledger.fleet.settings.chunk_bytes
    step = chunk_bytes // empty_rows(source.kv_format, sequence.row_width, 0).line_bytes
    lengths = [source.length(length) for length in sequence.lengths]

    async def fill(copy: Part) -> None:
        # Room first, so that a full server is passed over before any row is sent.
        reserved = source.length(sequence.reserved)
        await copy.call("ReservePages", tokens=max(reserved, *lengths))
        copy.server.empty.discard(copy.id)
        for layer, length in enumerate(lengths):
            for first in range(0, length, step):
                run = Run.to_read(source, 1, first, min(step, length - first))
                try:
                    await read_runs([run], [layer], chunk_bytes)
                except MlaError as error:
                    await ledger.explain([([source], error)])
                    raise
                revision = sequence.take_revisions(len(run))
                run = replace(run, part=copy, revision=revision, epoch=sequence.epoch)
                await write_runs([run], [layer], chunk_bytes)
        await copy.call("ReservePages", tokens=reserved)

    async def start(server: Server) -> Part:
        copy = Part(sequence, source.index, server)
        await _start([copy], ids_are_random=False)
        try:
            with ledger.fleet.operation():  # The copy's server may be new to the client.
                await fill(copy)
        except BaseException as error:
            copy.forget(release=True)
            if isinstance(error, NotFound):
                raise Unavailable(f"the copy was lost: {error}") from None
            raise
        return copy

    copy = await _first_to_take(_ranked(sequence, servers, source), start)
    if copy.kv_format != source.kv_format:
        log.warning("%r is rounded from %s to %s", copy.id, source.kv_format, copy.kv_format)
    return copy
