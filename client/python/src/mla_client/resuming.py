"""Going on with sequences that a server has brought back from its store.

What comes back is always a sequence's first rows, and every call names the rows that it needs. So a
call that comes too early may fail, but cannot get a wrong answer.
"""

import functools
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, NamedTuple, ParamSpec

from .contract import enum_names
from .errors import CacheFull, Mismatch, MlaError, Resumed
from .fleet import Fleet
from .runtime import T
from .server import RELEASE_RETRY_SECONDS, Fields, Server, log
from .tracking import Part
from .verdicts import Verdict

P = ParamSpec("P")

MAX_REPEATS = 8  # Each takes another restart, or another damaged page.
_REASONS = enum_names("ErrorReason", "ERROR_REASON_")


class Finding(NamedTuple):
    part: Part
    verdict: Verdict | None  # If it was not resumed.
    held: list[int] | None  # Its rows by layer, if it may lack some that were acknowledged.


def repeated(
    operation: Callable[P, Coroutine[Any, Any, T]],
) -> Callable[P, Coroutine[Any, Any, T]]:
    """Starts an operation again if a resume has undone its calls, but cost no confirmed row."""

    @functools.wraps(operation)
    async def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        for _ in range(MAX_REPEATS):
            try:
                return await operation(*args, **kwargs)
            except Resumed as error:
                log.debug("repeating after %s", error)
        return await operation(*args, **kwargs)

    return wrapper


async def resume(server: Server, parts: list[Part]) -> list[Finding]:
    """For one of the server's `batches`."""
    tracked = [[part.length(length) for length in part.sequence.lengths] for part in parts]
    items = [
        part.fields() | {"revision": part.acknowledged, "epoch": part.sequence.epoch}
        for part in parts
    ]
    reply = await server.call("ResumeSequences", items=items)
    findings = []
    for part, lengths, found in zip(parts, tracked, reply.items, strict=True):
        # A fork of one that was behind is short without being behind itself.
        is_behind = found.behind or any(map(int.__lt__, found.lengths, lengths))
        verdict = _verdict(server, _REASONS.get(found.reason)) if found.reason else None
        findings.append(Finding(part, verdict, list(found.lengths) if is_behind else None))
    return findings


def settlement(part: Part) -> Fields:
    """A truncation that only tells the server that the part lacks nothing.

    It cuts no rows, which a call in flight may have written, and so gives readers no epoch.
    """
    most = part.server.info.limits.max_sequence_tokens
    return part.fields() | {"length": most, "revision": part.sequence.take_revisions()}


async def settle(server: Server, settlements: list[Fields]) -> None:
    """If a later write makes this fail, they only need a resume at the next restart too."""
    if settlements:
        with suppress(MlaError):
            await server.call_for_each("TruncateSequence", settlements, RELEASE_RETRY_SECONDS)


async def find_successor(fleet: Fleet, parts: list[Part]) -> Server | None:
    """The listed server that has any of them. No other can know a part's owner."""
    for server in await fleet.survey() if parts else ():
        for batch in server.batches(parts) if server.has("store") else ():
            if any(
                it.verdict is None or it.verdict.still_ours for it in await resume(server, batch)
            ):
                return server
    return None


async def renew_reservations(parts: list[Part]) -> None:
    """Does what it can: a server does not store them."""
    try:
        for part in parts:
            if tokens := part.length(part.sequence.reserved):
                with suppress(CacheFull, Mismatch):
                    await part.server.call_briefly(
                        "ReservePages", 0, tokens=tokens, **part.fields()
                    )
    except MlaError as error:
        log.warning("cannot renew reservations after a restart: %s", error)


def _verdict(server: Server, reason: str | None) -> Verdict:
    if reason == "NOT_OWNER":
        return Verdict("taken over", "")
    if reason == "ROWS_REPLACED":
        return Verdict("lost", f"{server.address} has an old copy of its store", still_ours=True)
    return Verdict("lost", f"{server.address} no longer has it")
