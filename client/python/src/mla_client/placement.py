"""Putting sequences on servers: new ones, forks, copies, and ones that are there already."""

import functools
import math
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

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
    text,
)
from .fleet import room
from .ledger import Ledger
from .rows import read_rows, write_rows
from .server import Server
from .tensors import empty_rows
from .tracking import Part, Stripes, Tracked, require_open

# An attach jumps this far, past any revision that the last owner has taken but not yet sent.
TAKEOVER_REVISIONS = 1 << 32


async def create(
    ledger: Ledger, sequence_id: str | None, stripes: Stripes, on: str | None
) -> Tracked:
    chosen = _choose_id(sequence_id)
    fleet = ledger.fleet
    servers = await fleet.accepting(stripes.parts) if on is None else [await fleet.find(on)]
    async with _opening(ledger, Tracked(chosen, stripes, servers[0].info)) as sequence:
        for index in range(stripes.parts):
            part = await _place(
                sequence, index, servers, lambda it: _start(it, sequence_id is None)
            )
            sequence.parts.append(part)
    return sequence


async def fork(
    ledger: Ledger, parent: Tracked, sequence_id: str | None, length: int | None
) -> Tracked:
    child = Tracked(_choose_id(sequence_id), parent.stripes, parent.parts[0].server.info)
    child.kv_format = parent.kv_format
    child.lengths = [held if length is None else length for held in parent.lengths]
    async with _opening(ledger, child):
        for source in parent.parts:
            part = Part(child, source.index, source.server)
            lengths = {source.length(held) for held in child.lengths}
            prefix = {"length": lengths.pop()} if len(lengths) == 1 else {}
            try:
                await _start(
                    part,
                    sequence_id is None,
                    parent_id=source.id,
                    parent_owner=source.owner,
                    **prefix,
                )
                part.server.empty.discard(part.id)
            except Draining:
                part = await _copy(ledger, source, child, await ledger.fleet.accepting())
            except MlaError as error:
                await ledger.explain([([source], error)])
                raise
            child.parts.append(part)
    return child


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
        await part.call("TruncateSequence", length=sequence.max_length, revision=sequence.revision)
        return list((await server.call("GetSequence", sequence_id=part.id)).lengths)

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


@asynccontextmanager
async def _opening(ledger: Ledger, sequence: Tracked) -> AsyncIterator[Tracked]:
    """Leaves nothing behind if the body fails."""
    ledger.add(sequence)
    try:
        with ledger.claim([sequence], None, changes=True):
            yield sequence
        require_open([sequence])
        ledger.fleet.runtime.undo_if_unseen(functools.partial(ledger.end, sequence, "released"))
    except BaseException:
        ledger.end(sequence, "released")
        await ledger.fleet.release_orphans()
        raise


async def _start(part: Part, id_is_random: bool, **fork: object) -> None:
    """Creates the part on its server, or with `fork` forks it there."""
    server = part.server
    server.held.add(part.id)
    server.empty.add(part.id)
    may_exist = False
    owed = server.orphans.pop(part.id, None)  # The release of our last sequence of this id.
    try:
        if owed:
            await server.release(part.id, owed, math.inf)
            owed = None
        if not id_is_random:
            # A server of the first release has no owners, to tell a stranger's sequence from one
            # that our first attempt made. So look before that attempt.
            with suppress(NotFound):
                await server.call("GetSequence", sequence_id=part.id)
                raise SequenceExists(f"{server.address}: sequence_id {part.id!r} is in use")
        may_exist = True
        try:
            await part.call("ForkSequence" if fork else "CreateSequence", **fork)
        except MlaError as error:
            may_exist = error.ambiguous
            if not (may_exist and isinstance(error, SequenceExists) and await _is_ours(part)):
                raise
    except BaseException:
        if owed:
            server.forget(part.id, owed)
        else:
            part.forget(release=may_exist)
        raise


async def _is_ours(part: Part) -> bool:
    """Whether the sequence that a retried create has met was made by an earlier attempt."""
    if not part.server.has("owners"):
        return True
    return bool((await part.server.call("GetSequence", sequence_id=part.id)).owner == part.owner)


async def _place(
    sequence: Tracked, index: int, servers: list[Server], start: Callable[[Part], Awaitable[None]]
) -> Part:
    """Starts a part on the roomiest server that takes it, away from the other parts if it can."""
    taken = {part.server for part in sequence.parts}
    suitable = [server for server in servers if sequence.suits(server.info)]
    failure: MlaError = InvalidRequest(
        f"sequence {sequence.id!r} needs a server with {len(sequence.lengths)} layers "
        f"of {sequence.kv_format}"
    )
    for server in sorted(suitable, key=lambda server: (server in taken, -room(server))):
        part = Part(sequence, index, server)
        try:
            await start(part)
        except (CacheFull, Draining, Overloaded, TimedOut, Unavailable) as error:
            failure = error
        else:
            return part
    raise failure


async def _copy(ledger: Ledger, source: Part, sequence: Tracked, servers: list[Server]) -> Part:
    """Makes a part of `sequence` elsewhere, from as many of the source's rows as that tracks."""
    chunk_bytes = ledger.fleet.settings.chunk_bytes
    step = chunk_bytes // empty_rows(sequence.kv_format, 0).line_bytes
    lengths = [source.length(length) for length in sequence.lengths]

    async def fill(copy: Part) -> None:
        # Room first, so that a full server is passed over before any row is sent.
        reserved = source.length(sequence.reserved)
        await copy.call("ReservePages", tokens=max(reserved, *lengths))
        copy.server.empty.discard(copy.id)
        for layer, length in enumerate(lengths):
            for first in range(0, length, step):
                count = min(step, length - first)
                try:
                    rows = await read_rows(source, layer, first, count, chunk_bytes)
                except MlaError as error:
                    await ledger.explain([([source], error)])
                    raise
                await write_rows(
                    copy, layer, first, rows, sequence.take_revisions(count), chunk_bytes
                )
        await copy.call("ReservePages", tokens=reserved)

    async def start(copy: Part) -> None:
        await _start(copy, id_is_random=False)
        try:
            with ledger.fleet.operation():  # The copy's server may be new to the client.
                await fill(copy)
        except BaseException as error:
            copy.forget(release=True)
            if isinstance(error, NotFound):
                raise Unavailable(f"the copy was lost: {error}") from None
            raise

    return await _place(sequence, source.index, servers, start)
