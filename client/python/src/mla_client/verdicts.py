"""Whether a part is on its server as the client has tracked it."""

from typing import NamedTuple

from .errors import NotFound
from .tracking import Part, State


class Verdict(NamedTuple):
    state: State
    reason: str
    still_ours: bool = False  # Whether the part may be on its server yet, for us to release.


async def inspect(part: Part) -> Verdict | None:
    """Asks the server about a part. Returns None if it is as tracked."""
    sequence, address = part.sequence, part.server.address
    revision = sequence.revision
    tracked = [part.length(length) for length in sequence.lengths]
    try:
        found = await part.server.call("GetSequence", sequence_id=part.id)
    except NotFound as error:
        return Verdict("lost", str(error))
    if sequence.is_reader:  # It may be ahead of its writer, or behind.
        return None if found.owner == part.owner else Verdict("taken over", "")
    if found.owner not in (0, part.owner) or found.revision > sequence.revision:
        return Verdict("taken over", "")
    if found.owner != part.owner and part.server.has("owners"):
        return Verdict("lost", f"{address} holds another sequence of that id")
    short = len(found.lengths) != len(tracked) or any(map(int.__lt__, found.lengths, tracked))
    if short and revision == sequence.revision:  # Otherwise a rollback of ours may be the cause.
        reason = f"{address} holds fewer rows than were written"
        return Verdict("lost", reason, still_ours=found.owner == part.owner)
    return None
