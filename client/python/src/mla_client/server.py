"""One server as a client sees it: calls with retries, and which of our sequences it holds."""

import functools
import logging
import random
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from . import contract
from .addresses import Endpoint
from .connection import Connection, Transfer
from .contract import Message
from .errors import MlaError, Overloaded, TimedOut, Unauthenticated, Unavailable, Unreachable
from .info import ServerInfo
from .options import SecretFiles, Settings
from .runtime import Runtime, T
from .tensors import Array

MAX_SKIP_SECONDS = 30
RELEASE_RETRY_SECONDS = 0.5

log = logging.getLogger("mla_client")


class Backoff:
    """Random pauses that grow, within a window that opens at the first."""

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


class Server:
    info: ServerInfo  # From the last refresh. Any server that holds a sequence has had one.

    def __init__(
        self, endpoint: Endpoint, settings: Settings, secrets: SecretFiles, runtime: Runtime
    ) -> None:
        self.address = endpoint.address
        self.held: set[str] = set()
        self.empty: set[str] = set()  # Of those, the ones whose pages are yet to be taken.
        self.orphans: set[str] = set()  # To be released when the server next answers.
        self.skip_until = 0.0  # Placement does not wait for it before this time.
        self._skip_seconds = 0.0
        self._given_up_until = 0.0
        self._settings = settings
        self._secrets = secrets
        self._runtime = runtime
        self._connect = functools.partial(Connection, endpoint, settings, secrets, runtime)
        self._connection: Connection | None = None
        self._closed = False
        self._lock = threading.Lock()

    async def refresh(self) -> ServerInfo:
        """Asks once, without retries."""
        try:
            self.info = await self._attempt(Connection.info)
        except (Unavailable, TimedOut) as error:
            if not self._skip_seconds:
                log.info("a server is down: %s", error)
            self._skip_seconds = min(max(2 * self._skip_seconds, 0.25), MAX_SKIP_SECONDS)
            self.skip_until = time.monotonic() + self._skip_seconds
            raise Unavailable(str(error)) from None
        self.skip_until = self._skip_seconds = self._given_up_until = 0
        return self.info

    async def call(self, method: str, **fields: object) -> Message:
        request = contract.request(method, **fields)
        return await self._retry(lambda connection: connection.call(method, request))

    async def transfer(self, transfer: Transfer) -> list[Array]:
        return await self._retry(lambda connection: connection.transfer(transfer))

    def forget(self, sequence_id: str, *, release: bool) -> None:
        self.held.discard(sequence_id)
        self.empty.discard(sequence_id)
        if release:
            self.orphans.add(sequence_id)

    async def release_orphans(self) -> None:
        """Does what it can without holding the caller up, and leaves the rest for next time."""
        seconds = min(self._settings.retry_seconds, RELEASE_RETRY_SECONDS)
        while time.monotonic() >= self.skip_until:
            with self._lock:
                if not self.orphans:
                    return
                sequence_id = self.orphans.pop()
            try:
                await self._release(sequence_id, seconds)
            except BaseException as error:
                if sequence_id not in self.held:
                    self.orphans.add(sequence_id)
                if not isinstance(error, MlaError):
                    raise
                log.warning("cannot release sequence %r yet: %s", sequence_id, error)
                return

    async def close(self) -> None:
        self._closed = True
        if self._connection is not None:
            await self._connection.close()

    async def _release(self, sequence_id: str, seconds: float) -> None:
        request = contract.request("ReleaseSequence", sequence_id=sequence_id)
        deadline = self._settings.connect_seconds
        await self._retry(lambda it: it.call("ReleaseSequence", request, deadline), seconds)

    async def _attempt(self, call: Callable[[Connection], Awaitable[T]]) -> T:
        """Makes the call, and once more if it was refused for secrets that have been replaced."""
        secrets = self._secrets.current
        try:
            return await call(await self._connected())
        except (Unauthenticated, Unavailable) as error:
            self._secrets.reload()
            if self._secrets.current == secrets:
                raise
            ambiguous = error.ambiguous
        try:
            return await call(await self._connected())
        except MlaError as error:
            error.ambiguous |= ambiguous
            raise

    async def _connected(self) -> Connection:
        stale = None
        with self._lock:
            if self._closed:
                raise Unavailable(f"{self.address}: the connection was closed")
            if self._connection is None or self._connection.pems != self._secrets.current.pems:
                stale, self._connection = self._connection, self._connect()
            connection = self._connection
        if stale is not None:
            await stale.close()
        return connection

    async def _retry(
        self, call: Callable[[Connection], Awaitable[T]], seconds: float | None = None
    ) -> T:
        window = self._settings.retry_seconds if seconds is None else seconds
        # Once one call has waited in vain, the server's other sequences need not each wait too.
        backoff = Backoff(self._runtime, 0 if time.monotonic() < self._given_up_until else window)
        ambiguous = False
        while True:
            try:
                return await self._attempt(call)
            except MlaError as error:
                ambiguous = error.ambiguous = error.ambiguous or ambiguous
                if not isinstance(error, Overloaded | TimedOut | Unavailable):
                    raise
                if not self._closed and await backoff.wait():
                    log.debug("retrying after %s", error)
                    continue
                if isinstance(error, Overloaded) or await self._answers():
                    raise
                if seconds is None:
                    self._given_up_until = time.monotonic() + window
                raise Unreachable(str(error)) from None

    async def _answers(self) -> bool:
        with suppress(Unavailable):
            await self.refresh()
            return True
        return False
