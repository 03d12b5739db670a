"""A client's open sequences, and the verdict on them when a call fails."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import cast

from .errors import Mismatch, NotFound, SequenceExists, Unreachable
from .fleet import Fleet
from .runtime import Job, T
from .server import Server
from .tracking import Part, State, Tracked, require_open

Verdict = tuple[Part, State, str]


class Ledger:
    def __init__(self, fleet: Fleet) -> None:
        self.fleet = fleet
        self._open: dict[str, Tracked] = {}

    def sequences(self) -> list[Tracked]:
        return list(self._open.values())

    def add(self, sequence: Tracked) -> None:
        if self._open.setdefault(sequence.id, sequence) is not sequence:
            raise SequenceExists(f"this client already has a sequence {sequence.id!r}")

    def end(self, sequence: Tracked, state: State, not_ours: Part | None = None) -> None:
        """Its parts, if they are still ours, become orphans for the fleet to release."""
        if sequence.state != "open":
            return
        sequence.state = state
        for part in sequence.parts:
            ours = state in ("released", "lost") and part is not not_ours
            part.server.forget(part.id, release=ours)
        self._open.pop(sequence.id, None)

    async def run(
        self,
        work: Callable[[Job], Awaitable[T]],
        jobs: Sequence[Job],
        parts_of: Callable[[Job], Sequence[Part]],
    ) -> list[T]:
        """Runs jobs, each on parts that one server holds. If any fails, finds what was lost."""
        outcomes = await self.fleet.runtime.gather(work, jobs)
        failures = [
            (parts_of(job), outcome)
            for job, outcome in zip(jobs, outcomes, strict=True)
            if isinstance(outcome, Exception)
        ]
        if not failures:
            return cast(list[T], outcomes)
        await self.explain(failures)
        raise failures[0][1]

    async def each_part(self, sequence: Tracked, work: Callable[[Part], Awaitable[T]]) -> list[T]:
        return await self.run(work, sequence.parts, lambda part: [part])

    async def explain(self, failures: Sequence[tuple[Sequence[Part], Exception]]) -> None:
        """Raises, if the failures mean that sequences are lost or no longer ours."""
        suspects: list[Part] = []
        for parts, error in failures:
            if isinstance(error, Unreachable):
                for part in parts:
                    self._condemn((part, "lost", str(error)), still_there=True)
            elif isinstance(error, Mismatch):
                suspects += parts
        await self.audit(suspects)
        require_open([part.owner for parts, _ in failures for part in parts])

    async def audit(self, parts: Iterable[Part]) -> list[Exception]:
        """Ends the sequences that are not as tracked. Returns why any could not be checked."""
        by_server: dict[Server, list[Part]] = {}
        for part in parts:
            by_server.setdefault(part.server, []).append(part)
        groups = list(by_server.values())
        outcomes = await self.fleet.runtime.gather(_inspect_each, groups)
        errors = []
        for group, outcome in zip(groups, outcomes, strict=True):
            if isinstance(outcome, Unreachable):
                for part in group:
                    self._condemn((part, "lost", str(outcome)), still_there=True)
            elif isinstance(outcome, Exception):
                errors.append(outcome)
            else:
                for verdict in outcome:
                    self._condemn(verdict, still_there=False)
        await self.fleet.release_orphans()
        return errors

    def _condemn(self, verdict: Verdict, *, still_there: bool) -> None:
        part, state, reason = verdict
        if part in part.owner.parts:  # Or else it has been moved meanwhile.
            part.owner.loss = reason
            self.end(part.owner, state, not_ours=None if still_there else part)


async def _inspect_each(parts: list[Part]) -> list[Verdict]:
    return [verdict for part in parts if (verdict := await _inspect(part))]


async def _inspect(part: Part) -> Verdict | None:
    sequence = part.owner
    revision = sequence.revision
    tracked = [part.length(length) for length in sequence.lengths]
    try:
        found = await part.server.call("GetSequence", sequence_id=part.id)
    except NotFound as error:
        return part, "lost", str(error)
    short = len(found.lengths) != len(tracked) or any(map(int.__lt__, found.lengths, tracked))
    if short and revision == sequence.revision:  # Or else a rollback of ours may be the cause.
        return part, "lost", f"{part.server.address} holds fewer rows than were written"
    if found.revision > sequence.revision:
        return part, "taken over", ""
    return None
