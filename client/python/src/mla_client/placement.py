"""Putting sequences on servers: new ones, forks, and ones that are there already."""

import functools
import operator
import uuid
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

from . import moves, ranking, starting
from .errors import Draining, InvalidRequest, MlaError, NotFound, SequenceLost, integer, text
from .fleet import room
from .ledger import Ledger, by_server
from .prefixes import Prompt
from .resuming import repeated
from .server import Fields, Server
from .tracking import Part, Stripes, Tracked, require_open

# An attach jumps this far, past any revision that the last owner has taken but not yet sent.
TAKEOVER_REVISIONS = 1 << 32


async def create(
    ledger: Ledger,
    ids: Sequence[str | None],
    stripes: Stripes,
    on: str | None,
    prompts: Sequence[Prompt] = (),
) -> list[Tracked]:
    """All or nothing. An id of None is chosen at random. Any `prompts` are one for each id."""
    chosen, are_random = [_choose_id(it) for it in ids], not any(ids)
    if not chosen:
        return []
    fleet = ledger.fleet
    servers = await fleet.accepting(stripes.parts) if on is None else [await fleet.find(on)]
    sequences = [Tracked(name, stripes, servers[0].info) for name in chosen]
    for prompt in prompts:
        prompt.require_at_most(sequences[0].max_length, "which is max_sequence_tokens")
    prompt_of = dict(zip(sequences, prompts, strict=False))

    async def start(group: list[Tracked], index: int, server: Server) -> None:
        parts = [Part(sequence, index, server) for sequence in group]
        more: list[Fields] = [
            {"page_keys": prompt_of[it].keys_for(server)} if prompts else {} for it in group
        ]
        found = await starting.start("CreateSequence", parts, more, ids_are_random=are_random)
        for part in parts:
            part.sequence.parts.append(part)
            part.sequence.lengths = found.get(part, part.sequence.lengths)

    async with _opening(ledger, sequences):
        if stripes.parts == 1:
            dealt = await ranking.deal(fleet.runtime, sequences, prompts, servers)
            for favourite, group in dealt.items():
                ranked = sorted(servers, key=lambda it: (it is not favourite, -room(it)))
                await ranking.first_to_take(ranked, functools.partial(start, group, 0))
            return sequences
        for sequence in sequences:
            for index in range(stripes.parts):
                ranked = ranking.ranked(sequence, servers, sequence.parts[0] if index else None)
                await ranking.first_to_take(ranked, functools.partial(start, [sequence], index))
    return sequences


@repeated
async def fork(
    ledger: Ledger, parents: list[Tracked], ids: Sequence[str | None], lengths: Sequence[object]
) -> list[Tracked]:
    """All or nothing. A length of None stands for all that the parent holds."""

    async def start(pairs: list[tuple[Part, Tracked]]) -> list[Part]:
        server = pairs[0][0].server
        parts = [Part(child, source.index, server) for source, child in pairs]
        more = [_fork_fields(*pair) for pair in pairs]
        await starting.start("ForkSequence", parts, more, ids_are_random=not any(ids))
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
                    for source, child in sorted(own, key=lambda pair: moves.turn(pair[1])):
                        servers = await ledger.fleet.accepting()
                        child.parts.append(await moves.copy(ledger, source, child, servers))
                except MlaError as error:
                    await ledger.explain([([source for source, _ in own], error)])
                    raise
            for child in children:
                child.parts.sort(key=lambda part: part.index)
    return children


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
