"""One server as a client sees it: calls with retries, and which of our sequences it holds."""

import logging
import random
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NamedTuple

from . import contract
from .addresses import Endpoint
from .call_limit import CallLimit
from .connection import Connection
from .contract import Message
from .dialer import Dialer
from .errors import (
    MlaError,
    NotFound,
    NotOwner,
    Overloaded,
    Resumed,
    TimedOut,
    Unavailable,
    Unreachable,
)
from .info import ServerInfo
from .leases import LeaseKeeper, Operations
from .options import SecretFiles, Settings
from .runtime import Runtime, T
from .tensors import Array
from .transfer import Transfer

MAX_SKIP_SECONDS = 30
RELEASE_RETRY_SECONDS = 0.5

Fields = dict[str, object]  # Of a request.

log = logging.getLogger("mla_client")


class Backoff:
    """Random pauses that grow, within a window of time that opens at the first pause."""

    def __init__(self, runtime: Runtime, seconds: float) -> None:
        self._runtime = runtime
        self._seconds = seconds
        self._end: float | None = None
        self._pause = 0.002

    async def wait(self) -> bool:
        """Returns False, at once, when the window has closed."""
        now = time.monotonic()
        if self._end is None:
            self._end = now + self._seconds
        if now >= self._end:
            return False
        await self._runtime.sleep(min(self._pause * random.uniform(0.5, 1), self._end - now))
        self._pause = min(2 * self._pause, 0.5)
        return True


class Orphan(NamedTuple):
    """What proves that a sequence which awaits its release is still ours."""

    owner: int
    revision: int  # The highest that we can have sent.


class Server:
    info: ServerInfo  # From the last refresh. Any server that holds a sequence has had one.

    def __init__(
        self,
        endpoint: Endpoint,
        settings: Settings,
        secrets: SecretFiles,
        runtime: Runtime,
        operations: Operations,
        recheck: Callable[["Server"], Awaitable[object]],
    ) -> None:
        """`recheck` refreshes it, and deals with any restart."""
        self.address = endpoint.address
        self.held: set[str] = set()
        self.empty: set[str] = set()  # Of those, the ones whose pages are yet to be taken.
        self.orphans: dict[str, Orphan] = {}  # To be released when the server next answers.
        self.restarted = False  # Set when a refresh finds a new instance, for the ledger to clear.
        self.has_warned_of_bf16 = False
        self.timeout_seconds = settings.timeout_seconds
        self.lease_seconds = 0.0
        self.leases = LeaseKeeper(operations, runtime, self._renew_leases)
        self.skip_until = 0.0  # Placement does not wait for it before this time.
        self._skip_seconds = 0.0
        self._instance_id = ""
        self._given_up_at = 0.0
        self._recheck = recheck
        self._was_away = False  # Since the last refresh. Only a server with a store is ever away.
        self._has_successor = False
        self._settings = settings
        self._runtime = runtime
        self._dialer = Dialer(endpoint, settings, secrets, runtime)
        self._limit = CallLimit(settings.timeout_seconds)
        self._lock = threading.Lock()

    async def refresh(self) -> ServerInfo:
        """Asks without retries. Raises Unavailable only if a new connection gets no info either."""
        try:
            self.info = info = await self._dialer.probe(Connection.info)
        except (Unavailable, TimedOut) as error:
            if not self._skip_seconds:
                log.info("a server is down: %s", error)
            self._skip_seconds = min(max(2 * self._skip_seconds, 0.25), MAX_SKIP_SECONDS)
            self.skip_until = time.monotonic() + self._skip_seconds
            raise Unavailable(str(error)) from None
        self.skip_until = self._skip_seconds = 0
        self._was_away = self._has_successor = False
        self.restarted |= self._instance_id not in ("", info.instance_id)
        self._instance_id = info.instance_id
        self.lease_seconds = info.idle_lease_seconds
        await self._dialer.set_keepalive(self.has("keepalive"))  # Older servers hang up on pings.
        return info

    def has(self, feature: str) -> bool:
        return feature in self.info.features

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.info.page_tokens)

    @property
    def max_batch_items(self) -> int:
        return self.info.limits.max_items if self.has("batch_calls") else 1

    def batches(self, items: list[T]) -> list[list[T]]:
        """As many to a call as the server takes."""
        most = self.max_batch_items
        return [items[first : first + most] for first in range(0, len(items), most)]

    async def call(self, method: str, **fields: object) -> Message:
        request = contract.request(method, **fields)
        return await self._retry(lambda connection: connection.call(method, request))

    async def call_briefly(self, method: str, seconds: float, **fields: object) -> Message:
        """For housekeeping, which retries for `seconds` at most and gives no server up."""
        request, deadline = contract.request(method, **fields), self._settings.connect_seconds
        window = min(seconds, self._settings.retry_seconds)
        return await self._retry(lambda it: it.call(method, request, deadline), window)

    async def call_for_each(
        self, method: str, batch: list[Fields], seconds: float | None = None
    ) -> Message:
        """One call for one of `batches`: `method` or its plural. With `seconds` it is brief."""
        method, fields = (method, batch[0]) if len(batch) == 1 else (f"{method}s", {"items": batch})
        if seconds is None:
            return await self.call(method, **fields)
        return await self.call_briefly(method, seconds, **fields)

    async def listing(self, prefix: str = "") -> list[Message]:
        """A SequenceSummary of each of its sequences, whoever owns them."""
        summaries: list[Message] = []
        token: str | None = None
        while token != "":
            page = await self.call("ListSequences", prefix=prefix, page_token=token)
            token = page.next_page_token
            summaries += page.sequences
        return summaries

    async def transfer(self, transfer: Transfer) -> list[Array]:
        return await self._retry(lambda connection: self._transfer(connection, transfer))

    def require_room(self) -> None:
        """Raises if a transfer would be refused by the limit on calls in flight."""
        if self._limit.is_full(time.monotonic()):
            raise self._no_room()

    def forget(self, sequence_id: str, release: Orphan | None) -> None:
        self.held.discard(sequence_id)
        self.empty.discard(sequence_id)
        if release is not None:
            self.orphans[sequence_id] = release

    def hand_over(self, successor: "Server") -> None:
        """Its store is now that one's. The calls that wait for it end."""
        successor.held |= self.held
        successor.orphans |= self.orphans
        self.held, self.empty, self.orphans = set(), set(), {}
        self._has_successor = True

    async def release(self, orphans: dict[str, Orphan], seconds: float) -> None:
        """For one of `batches`. Leaves alone a sequence that another client has taken over."""
        with suppress(NotFound, NotOwner):
            if not self.has("owners"):  # It would not refuse, so we have to look first.
                [(sequence_id, orphan)] = orphans.items()
                found = await self.call_briefly("GetSequence", seconds, sequence_id=sequence_id)
                if found.revision > orphan.revision:
                    return
            batch: list[Fields] = [
                {"sequence_id": name, "owner": orphan.owner} for name, orphan in orphans.items()
            ]
            await self.call_for_each("ReleaseSequence", batch, seconds)

    async def release_orphans(self) -> None:
        """Does what it can without holding the caller up, and leaves the rest for next time."""
        while time.monotonic() >= self.skip_until:
            with self._lock:
                orphans: dict[str, Orphan] = {}
                while self.orphans and len(orphans) < self.max_batch_items:
                    orphans.update([self.orphans.popitem()])
            if not orphans:
                return
            try:
                await self.release(orphans, RELEASE_RETRY_SECONDS)
            except BaseException as error:
                for sequence_id in orphans.keys() - self.held:
                    self.orphans.setdefault(sequence_id, orphans[sequence_id])
                if not isinstance(error, MlaError):
                    raise
                log.warning("cannot release sequence %r yet: %s", next(iter(orphans)), error)
                return

    async def close(self) -> None:
        self.leases.stop()
        await self._dialer.close()

    async def _renew_leases(self) -> None:
        held = list(self.held)
        if self.has("renew_leases"):
            most = self.info.limits.max_items
            for first in range(0, len(held), most):
                await self.call_briefly("RenewLeases", 0, sequence_ids=held[first : first + most])
        else:
            for sequence_id in held:
                with suppress(NotFound):
                    await self.call_briefly("GetSequence", 0, sequence_id=sequence_id)

    def _no_room(self) -> Overloaded:
        return Overloaded(
            f"{self.address}: the queue is full: no more than {self._limit.room:.0f} calls at "
            f"once are answered within timeout_seconds of {self._settings.timeout_seconds}"
        )

    async def _transfer(self, connection: Connection, transfer: Transfer) -> list[Array]:
        if (ticket := self._limit.admit(time.monotonic())) is None:
            raise self._no_room()
        answered = timed_out = False
        try:
            results = await connection.transfer(transfer)
            answered = True
            return results
        except MlaError as error:
            answered, timed_out = error.answered, isinstance(error, TimedOut)
            raise
        finally:
            self._limit.finish(ticket, time.monotonic(), answered=answered, timed_out=timed_out)

    async def _retry(
        self, call: Callable[[Connection], Awaitable[T]], seconds: float | None = None
    ) -> T:
        window = self._settings.retry_seconds if seconds is None else seconds
        # Once one call has waited in vain, the server's other sequences need not each wait too.
        given_up = self._given_up_at > max(self._dialer.heard_at, time.monotonic() - window)
        backoff = Backoff(self._runtime, 0 if given_up else window)
        ambiguous = False
        while True:
            start = time.monotonic()
            try:
                if self._was_away and seconds is None:
                    await self._recheck(self)
                return await self._dialer.attempt(call)
            except MlaError as error:
                ambiguous = error.ambiguous = error.ambiguous or ambiguous
                if not isinstance(error, Overloaded | TimedOut | Unavailable):
                    raise
                if self._has_successor:
                    raise Resumed(f"{self.address}: its store is now at another address") from None
                self._was_away |= isinstance(error, Unavailable) and self.has("store")
                if not self._dialer.closed and await backoff.wait():
                    log.debug("retrying after %s", error)
                    continue
                if isinstance(error, Overloaded) or await self._is_alive(since=start):
                    raise
                if seconds is not None or not self._settings.give_up or self.has("store"):
                    raise Unavailable(str(error)) from None
                self._given_up_at = time.monotonic()
                raise Unreachable(str(error)) from None

    async def _is_alive(self, since: float) -> bool:
        """Any answer proves it, to any call, even a refusal."""
        if self._dialer.heard_at < since:
            with suppress(MlaError):
                await self.refresh()
        return self._dialer.heard_at >= since
