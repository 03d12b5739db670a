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
from .runtime import T
from .server import log
from .tracking import Part

P = ParamSpec("P")

MAX_REPEATS = 8  # Each takes another restart, or another damaged page.
_REASONS = enum_names("ErrorReason", "ERROR_REASON_")


class Finding(NamedTuple):
    part: Part
    refusal: str  # The reason why it was not resumed, or "".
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


async def resume(parts: list[Part]) -> list[Finding]:
    """For one of a server's `batches`."""
    tracked = [[part.length(length) for length in part.sequence.lengths] for part in parts]
    items = [
        part.fields() | {"revision": part.acknowledged, "epoch": part.sequence.epoch}
        for part in parts
    ]
    reply = await parts[0].server.call("ResumeSequences", items=items)
    findings = []
    for part, lengths, found in zip(parts, tracked, reply.items, strict=True):
        # A fork of one that was behind is short without being behind itself.
        is_behind = found.behind or any(map(int.__lt__, found.lengths, lengths))
        refusal = _REASONS.get(found.reason, "unknown") if found.reason else ""
        findings.append(Finding(part, refusal, list(found.lengths) if is_behind else None))
    return findings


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
