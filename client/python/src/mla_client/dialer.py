"""Keeps one good connection to a server, and dials afresh when that one may be dead."""

import collections
import functools
import threading
import time
from collections.abc import Awaitable, Callable

from .addresses import Endpoint
from .connection import Connection
from .errors import MlaError, TimedOut, Unauthenticated, Unavailable
from .options import SecretFiles, Settings
from .runtime import Runtime, T


class Dialer:
    """A connection that has been replaced stays open until its last call has ended."""

    def __init__(
        self, endpoint: Endpoint, settings: Settings, secrets: SecretFiles, runtime: Runtime
    ) -> None:
        self.heard_at = 0.0  # When the server last answered, even if it was to refuse.
        self.closed = False
        self._address = endpoint.address
        self._secrets = secrets
        self._dial = functools.partial(Connection, endpoint, settings, secrets, runtime)
        self._lock = threading.Lock()
        self._current: Connection | None = None
        self._calls = collections.Counter[Connection]()  # In flight, on each open connection.
        self._dialled_at = 0.0
        self._keepalive = True

    async def attempt(self, call: Callable[[Connection], Awaitable[T]]) -> T:
        """Makes the call, and once more if it was refused for secrets that have been replaced."""
        secrets = self._secrets.current
        try:
            return await self._attempt(call)
        except (Unauthenticated, Unavailable) as error:
            self._secrets.reload()
            if self._secrets.current == secrets:
                raise
            ambiguous = error.ambiguous
        try:
            return await self._attempt(call)
        except MlaError as error:
            error.ambiguous |= ambiguous
            raise

    async def probe(self, call: Callable[[Connection], Awaitable[T]]) -> T:
        """Like `attempt`, but silence is only believed from a connection that is new."""
        start, was_connected = time.monotonic(), self._current is not None
        try:
            return await self.attempt(call)
        except (Unavailable, TimedOut) as error:
            if error.answered or not was_connected:
                raise
        self._replace(dialled_before=start)
        return await self.attempt(call)

    async def set_keepalive(self, keepalive: bool) -> None:
        """Whether to send pings. A connection cannot change that, so a new one takes its place."""
        if keepalive != self._keepalive:
            self._keepalive = keepalive
            self._replace(dialled_before=time.monotonic())
            await self._close_replaced()

    async def close(self) -> None:
        with self._lock:
            self.closed = True
            connections = list(self._calls)
        for connection in connections:
            await connection.close()

    async def _attempt(self, call: Callable[[Connection], Awaitable[T]]) -> T:
        connection = self._take()
        start = time.monotonic()
        try:
            await self._close_replaced()
            result = await call(connection)
        except MlaError as error:
            if error.answered:
                self.heard_at = time.monotonic()
            elif isinstance(error, TimedOut) and self.heard_at < start:
                # A router may have forgotten the connection. TCP takes many minutes to say so.
                self._replace(dialled_before=start)
            raise
        finally:
            with self._lock:
                self._calls[connection] -= 1
        self.heard_at = time.monotonic()
        return result

    def _take(self) -> Connection:
        with self._lock:
            if self.closed:
                raise Unavailable(f"{self._address}: the connection was closed")
            current = self._current
            if current is None or current.pems != self._secrets.current.pems:
                self._current = current = self._dial(keepalive=self._keepalive)
                self._dialled_at = time.monotonic()
            self._calls[current] += 1
            return current

    def _replace(self, dialled_before: float) -> None:
        """Of many calls that fail together, only the first has the connection replaced."""
        with self._lock:
            if self._dialled_at <= dialled_before:
                self._current = None

    async def _close_replaced(self) -> None:
        with self._lock:
            unused = [
                it for it, calls in self._calls.items() if not calls and it is not self._current
            ]
            for connection in unused:
                del self._calls[connection]
        for connection in unused:
            await connection.close()
