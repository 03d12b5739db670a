"""A client's open sequences, and the verdict on them when a call fails."""

import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import cast

from . import resuming
from .claims import Claim, Claims
from .errors import Mismatch, MlaError, NotFound, Resumed, SequenceExists, Unreachable
from .fleet import Fleet
from .options import Settings
from .runtime import Job, Runtime, T
from .server import Server, log
from .shared import Pool
from .tracking import Part, State, Tracked, require_open
from .verdicts import Verdict, inspect


class Ledger:
    def __init__(
        self, addresses: str | Iterable[str], settings: Settings, runtime: Runtime
    ) -> None:
        self.fleet = Fleet(addresses, settings, runtime, self._notice_restart, self._follow)
        self.pool = Pool()
        self.copying: dict[object, object] = {}  # Copies in progress, by their first page's key.
        self._open: dict[str, Tracked] = {}
        self._claims = Claims()
        self._claims_lock = threading.Lock()
        self._setbacks = 0  # Rises when a resume finds that a sequence is behind or gone.

    def sequences(self) -> list[Tracked]:
        return list(self._open.values())

    def add(self, sequence: Tracked) -> None:
        if self._open.setdefault(sequence.id, sequence) is not sequence:
            raise SequenceExists(f"this client already has a sequence {sequence.id!r}")

    def end(self, sequence: Tracked, state: State, not_ours: Part | None = None) -> None:
        """Its parts, if they are still ours, become orphans for the fleet to release."""
        if sequence.state != "open":
            return
        sequence.state, sequence.plan = state, None
        if sequence.is_reader:
            return
        for part in sequence.parts:
            part.forget(release=state != "detached" and part is not not_ours)
        self._open.pop(sequence.id, None)

    async def release(self, sequences: Iterable[Tracked]) -> None:
        still_open = [sequence for sequence in sequences if sequence.state == "open"]
        if still_open and not self.fleet.process.is_another:
            for sequence in still_open:
                self.end(sequence, "released")
            await self.fleet.release_orphans()

    @contextmanager
    def claim(
        self,
        sequences: Sequence[Tracked],
        layer: int | None,
        *,
        changes: bool,
        only_cuts: bool = False,
    ) -> Iterator[None]:
        """Holds a layer, or all with None, against calls that would change it or see it change.

        Only a call that cuts may have a sequence that is short.
        """
        with self.fleet.operation():
            claim = Claim(sequences, layer, changes)
            self._take(claim, only_cuts=only_cuts)
            try:
                yield
            finally:
                self._give_back(claim)

    @contextmanager
    def undoing(self, undo: Callable[[], None]) -> Iterator[None]:
        """Calls `undo` if the body fails, or if the caller never learns that it has not."""
        try:
            yield
        except BaseException:
            undo()
            raise
        self.fleet.runtime.undo_if_unseen(undo)

    def detach(self, sequence: Tracked) -> None:
        self.fleet.process.claim()
        claim = Claim([sequence], None, changes=True)
        self._take(claim, only_cuts=True)
        self.end(sequence, "detached")
        self._give_back(claim)

    async def run(
        self,
        work: Callable[[Job], Awaitable[T]],
        jobs: Sequence[Job],
        parts_of: Callable[[Job], Sequence[Part]],
    ) -> list[T]:
        """Runs jobs, each on parts that one server holds. If any fails, finds what was lost."""
        setbacks = self._setbacks
        outcomes = await self.fleet.runtime.gather(work, jobs)
        failures = [
            (parts_of(job), outcome)
            for job, outcome in zip(jobs, outcomes, strict=True)
            if isinstance(outcome, Exception)
        ]
        if not failures:
            if setbacks != self._setbacks:  # What the jobs have written may have gone with it.
                _require_undisturbed([part.sequence for job in jobs for part in parts_of(job)])
            return cast(list[T], outcomes)
        await self.explain(failures)
        raise failures[0][1]

    async def each_part(self, sequence: Tracked, work: Callable[[Part], Awaitable[T]]) -> list[T]:
        return await self.run(work, sequence.parts, lambda part: [part])

    async def each_server(
        self,
        work: Callable[[list[Job]], Awaitable[None]],
        jobs: Iterable[Job],
        part_of: Callable[[Job], Part],
    ) -> None:
        """Runs `work` once for each server, on all of that server's jobs."""
        await self.run(work, by_server(jobs, part_of), lambda own: [part_of(job) for job in own])

    async def explain(self, failures: Sequence[tuple[Sequence[Part], Exception]]) -> None:
        """Raises, if the failures mean that sequences are lost, no longer ours, or resumed."""
        suspects: list[Part] = []
        for parts, error in failures:
            if isinstance(error, Unreachable):
                self._give_up(parts, error)
            elif isinstance(error, Mismatch):
                suspects += parts
        for server in {part.server for parts, _ in failures for part in parts}:
            if server.restarted:  # The probe that ends a call's retries has found that.
                await self._notice_restart(server)
        stored = [part for part in suspects if _is_stored(part)]
        outcomes = await self.fleet.runtime.gather(self._recover, by_server(stored, lambda it: it))
        errors = [outcome for outcome in outcomes if outcome is not None]
        errors += await self.audit(part for part in suspects if not _is_stored(part))
        require_open([part.sequence for parts, _ in failures for part in parts])
        if errors:  # It is not known what is wrong, so the call can only be repeated.
            raise errors[0]
        _require_undisturbed([part.sequence for part in stored])
        for parts, error in failures:
            if isinstance(error, NotFound) and parts[0].server.has("store"):
                raise Resumed(str(error))  # By a reader's writer, since the call was refused.

    async def audit(self, parts: Iterable[Part]) -> list[Exception]:
        """Ends the sequences that are not as tracked. Returns why any could not be checked."""
        outcomes = await self.fleet.runtime.gather(
            self._audit_server, by_server(parts, lambda it: it)
        )
        await self.fleet.release_orphans()
        return [outcome for outcome in outcomes if outcome is not None]

    def _take(self, claim: Claim, *, only_cuts: bool) -> None:
        with self._claims_lock:
            unusual = [it for it in claim.sequences if it.restored or it.state != "open"]
            require_open(unusual, or_short=only_cuts)
            self._claims.add(claim)
            for sequence in unusual if claim.changes and not only_cuts else ():
                others = sequence.restored.items()
                sequence.restored = {it: n for it, n in others if claim.layer not in (None, it)}

    def _give_back(self, claim: Claim) -> None:
        with self._claims_lock:
            self._claims.remove(claim)

    async def _audit_server(self, parts: list[Part]) -> None:
        has_refreshed = False
        try:
            for part in parts:
                if part.sequence.state != "open" or not (verdict := await inspect(part)):
                    continue
                if not has_refreshed:  # The cause may be a restart, which concerns all the others.
                    has_refreshed = True
                    with suppress(MlaError):
                        await self.fleet.refresh(part.server)
                if _is_stored(part):
                    await self._resume([part])
                else:
                    self._condemn(part, verdict)
        except Unreachable as error:
            self._give_up(parts, error)

    async def _recover(self, parts: list[Part]) -> None:
        """For one server's parts in a call that it has refused. A restart concerns its others."""
        server = parts[0].server
        with suppress(MlaError):
            await self.fleet.refresh(server)
        if server.has("store"):
            await self._resume(list(dict.fromkeys(parts)))

    async def _resume(self, parts: list[Part], *, was_refused: bool = True) -> None:
        """For one server's parts. Unless it `was_refused`, one may be in the midst of an attach."""
        server = parts[0].server
        for batch in server.batches([part for part in parts if part.sequence.state == "open"]):
            settled = []
            for part, verdict, held in await resuming.resume(server, batch):
                if verdict is None:
                    part.instance_id = server.info.instance_id
                elif was_refused or verdict.state == "lost":
                    self._condemn(part, verdict)
                if held is not None and part in part.sequence.parts:
                    with self._claims_lock:
                        part.sequence.restore(part, held)
                        settled += [] if part.sequence.is_short else [resuming.settlement(part)]
                if verdict is not None or held is not None:
                    self._setbacks += 1
            await resuming.settle(server, settled)

    async def _resume_all(self, parts: list[Part]) -> None:
        await self._resume(parts, was_refused=False)
        await parts[0].server.release_orphans()
        await resuming.renew_reservations(parts)

    async def _follow(self, server: Server) -> None:
        """It is silent, and has left DNS. Its store may now be served at another address."""
        successor = await resuming.find_successor(self.fleet, self._parts_on(server))
        if successor is not None and (parts := self._parts_on(server)):
            for part in parts:
                part.server = successor
                part.sequence.take_revisions()  # Ends any plan that names the old server.
            server.hand_over(successor)
            await self._resume_all(parts)

    def _parts_on(self, server: Server) -> list[Part]:
        return [part for it in self.sequences() for part in it.parts if part.server is server]

    async def _notice_restart(self, server: Server) -> None:
        """Marks all that the server has lost. It may have some: a create can outlast a restart."""
        server.restarted = False
        parts = self._parts_on(server)
        try:
            if parts and server.has("store"):
                return await self._resume_all(parts)
            found = {summary.sequence_id for summary in await server.listing()} if parts else ()
            gone = Verdict("lost", f"{server.address} has restarted")
            for part in parts:
                if verdict := await inspect(part) if part.id in found else gone:
                    self._condemn(part, verdict)
        except BaseException as error:
            server.restarted = True
            if not isinstance(error, MlaError):
                raise
            log.warning("cannot tell yet what a restart has lost: %s", error)

    def _give_up(self, parts: Iterable[Part], error: Unreachable) -> None:
        for part in parts:
            self._condemn(part, Verdict("lost", str(error), still_ours=True))

    def _condemn(self, part: Part, verdict: Verdict) -> None:
        sequence = part.sequence
        if sequence.state != "open" or part not in sequence.parts:  # It has ended or moved since.
            return
        state, sequence.loss = verdict.state, verdict.reason
        has_restarted = part.instance_id != part.server.info.instance_id
        if state == "taken over" and has_restarted and not part.server.has("store"):
            # Ours went with the old instance. The other client has made one of the same id.
            state, sequence.loss = "lost", f"{part.server.address} has restarted"
        self.end(sequence, state, not_ours=None if verdict.still_ours else part)


def by_server(jobs: Iterable[Job], part_of: Callable[[Job], Part]) -> list[list[Job]]:
    groups: dict[Server, list[Job]] = {}
    for job in jobs:
        groups.setdefault(part_of(job).server, []).append(job)
    return list(groups.values())


def _is_stored(part: Part) -> bool:
    """Whether it is ours to resume."""
    return part.server.has("store") and not part.sequence.is_reader


def _require_undisturbed(sequences: list[Tracked]) -> None:
    require_open(sequences)
    for sequence in sequences:
        if sequence.restored:
            raise Resumed(f"sequence {sequence.id!r} came back from a store during the call")
