"""Creating or forking parts on one server, so that no retry or failure leaves any over."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import cast

from .errors import MlaError, NotFound, SequenceExists
from .prefixes import KEY_BYTES
from .server import Fields, Server
from .tracking import Part

Item = tuple[Part, Fields]


async def start(
    method: str, parts: list[Part], more: Sequence[Fields], *, ids_are_random: bool
) -> dict[Part, list[int]]:
    """Makes all the parts or none, each with its entry of `more` among its request's fields.

    Returns the rows that those with page keys hold, by layer.
    """
    server = parts[0].server
    ids = [part.id for part in parts]
    server.held.update(ids)
    server.empty.update(ids)
    # The releases of our last sequences of these ids.
    owed = {name: orphan for name in ids if (orphan := server.orphans.pop(name, None))}
    items = [(part, part.fields() | fields) for part, fields in zip(parts, more, strict=True)]
    lengths: dict[Part, list[int]] = {}
    may_exist: set[Part] = set()
    try:
        for name in list(owed):
            await server.release({name: owed[name]}, math.inf)
            del owed[name]
        for batch in _batches(server, items):
            own, first = {part for part, _ in batch}, batch[0][0]
            if not ids_are_random and len(batch) == 1:
                # A server of the first release has no owners, to tell a stranger's sequence from
                # one that our first attempt made. So look before that attempt.
                with suppress(NotFound):
                    await server.call("GetSequence", sequence_id=first.id)
                    raise SequenceExists(f"{server.address}: sequence_id {first.id!r} is in use")
            may_exist |= own
            keyed = {n: part for n, (part, fields) in enumerate(batch) if fields.get("page_keys")}
            try:
                reply = await server.call_for_each(method, [fields for _, fields in batch])
                replies = {n: reply if len(batch) == 1 else reply.items[n] for n in keyed}
            except MlaError as error:
                if not error.ambiguous:
                    may_exist -= own
                    raise
                if not (isinstance(error, SequenceExists) and await _is_ours(first)):
                    raise
                replies = {  # The lost reply said what they had found.
                    n: await server.call("GetSequence", sequence_id=part.id)
                    for n, part in keyed.items()
                }
            lengths |= {part: list(replies[n].lengths) for n, part in keyed.items()}
    except BaseException:
        for part in parts:
            if part.id in owed:
                server.forget(part.id, owed[part.id])
            else:
                part.forget(release=part in may_exist)
        raise
    return lengths


def _batches(server: Server, items: list[Item]) -> Iterator[list[Item]]:
    """A request's items also share its limit on page keys."""
    for batch in server.batches(items):
        first = keys = 0
        for index, (_, fields) in enumerate(batch):
            own = len(cast(bytes, fields.get("page_keys", b""))) // KEY_BYTES
            if (keys := keys + own) > server.info.limits.max_page_keys:
                yield batch[first:index]
                first, keys = index, own
        yield batch[first:]


async def _is_ours(part: Part) -> bool:
    """Whether the sequence that a retried create has met was made by an earlier attempt."""
    if not part.server.has("owners"):
        return True
    with suppress(NotFound):  # Another id of its batch is the one in use.
        found = await part.server.call("GetSequence", sequence_id=part.id)
        return bool(found.owner == part.owner)
    return False
