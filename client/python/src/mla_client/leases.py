"""Keeps a client's sequences from expiring while their owner is busy with the client itself."""

import logging
import threading
import time
from collections.abc import Awaitable, Callable

from .errors import MlaError
from .runtime import Runtime

LOOKS_PER_LEASE = 8
LONGEST_PAUSE_SECONDS = 5

log = logging.getLogger("mla_client")


class Operations:
    """The client's operations that are in progress. Meanwhile their callers cannot renew."""

    def __init__(self) -> None:
        self.started_at: dict[object, float] = {}
        self.refused_at = 0.0  # When one last failed for load, perhaps unseen by its server.

    def need_renewal(self, since: float) -> bool:
        """Whether one has lasted all the time from `since`, or has been refused in that time."""
        starts = list(self.started_at.values())
        return self.refused_at >= since or any(start <= since for start in starts)


class LeaseKeeper:
    """Renews one server's leases in the background, for as long as there are operations.

    Short operations that succeed renew nothing, so a sequence that is forgotten still expires.
    """

    def __init__(
        self, operations: Operations, runtime: Runtime, renew: Callable[[], Awaitable[None]]
    ) -> None:
        self._operations = operations
        self._runtime = runtime
        self._renew = renew
        self._lock = threading.Lock()
        self._cancel: Callable[[], object] | None = None  # Set while it runs.

    def start(self, lease_seconds: float) -> None:
        with self._lock:
            if self._cancel is None:
                pause = min(lease_seconds / LOOKS_PER_LEASE, LONGEST_PAUSE_SECONDS)
                since = time.monotonic()
                self._cancel = self._runtime.spawn(lambda: self._keep(pause, since))

    def stop(self) -> None:
        if cancel := self._cancel:
            cancel()

    async def renew(self) -> None:
        try:
            await self._renew()
        except MlaError as error:
            log.debug("cannot renew leases: %s", error)

    async def _keep(self, pause: float, since: float) -> None:
        while True:
            await self._runtime.sleep(pause)
            now = time.monotonic()
            if self._operations.need_renewal(since):
                await self.renew()
            since = now
            with self._lock:
                if not self._operations.started_at and self._operations.refused_at < since:
                    self._cancel = None
                    return
