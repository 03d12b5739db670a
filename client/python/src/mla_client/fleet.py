"""The servers behind a client's addresses, and which of them should take a new sequence."""

import threading
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

from .addresses import Address, Endpoint
from .errors import Draining, InvalidRequest, MlaError, Overloaded, TimedOut, Unavailable
from .forks import OwningProcess
from .leases import Operations
from .options import SecretFiles, Settings
from .runtime import Runtime
from .server import Backoff, Server, log

# What the servers that take a client's sequences must have in common.
AGREED = ("{0.layers} layers", "rows of {0.row_width}", "index keys in layers {0.index_layers}")


class Fleet:
    def __init__(
        self,
        addresses: str | Iterable[str],
        settings: Settings,
        runtime: Runtime,
        on_restart: Callable[[Server], Awaitable[None]],
        on_vanishing: Callable[[Server], Awaitable[None]],
    ) -> None:
        given = [addresses] if isinstance(addresses, str) else addresses
        self._answers: dict[Address, list[Endpoint]] = {Address.parse(text): [] for text in given}
        if not self._answers:
            raise InvalidRequest("addresses is empty, expected at least one")
        self.settings = settings
        self.runtime = runtime
        self.process = OwningProcess("calls with this client", "open a new client here")
        self._on_restart = on_restart
        self._on_vanishing = on_vanishing
        self._operations = Operations()
        self._secrets = SecretFiles(settings)
        self._servers: dict[str, Server] = {}  # Also those that left DNS but hold our sequences.
        self._listed: list[Server] = []
        self._resolve_after = 0.0
        self._lock = threading.Lock()
        self._closed = False

    @contextmanager
    def operation(self) -> Iterator[None]:
        """Keeps the leases of all the client's sequences, if the body is slow or is refused."""
        self.process.claim()
        key, operations = object(), self._operations
        operations.started_at[key] = time.monotonic()
        try:
            for server in list(self._servers.values()):
                if server.lease_seconds:
                    server.leases.start(server.lease_seconds)
            yield
        except (Overloaded, TimedOut, Unavailable):
            operations.refused_at = time.monotonic()
            raise
        finally:
            del operations.started_at[key]

    async def refresh(self, server: Server) -> Server:
        await server.refresh()
        if server.restarted:
            await self._on_restart(server)
        return server

    async def survey(self, *, everyone: bool = False) -> list[Server]:
        """The listed servers that answer now, each once, with fresh info. There is at least one.

        Unless `everyone`, servers that were lately down are asked only if no other answers.
        """
        self.process.claim()
        if self._closed:
            raise InvalidRequest("the client is closed")
        unresolved = await self._resolve() if time.monotonic() >= self._resolve_after else []
        listed = self._listed
        asked = [server for server in listed if everyone or server.skip_until <= time.monotonic()]
        with self.operation():
            outcomes = await self.runtime.gather(self._visit, asked)
        by_instance: dict[str, Server] = {}
        for server in outcomes:
            if isinstance(server, Server):
                by_instance.setdefault(server.info.instance_id, server)
        if by_instance:
            return list(by_instance.values())
        if len(asked) < len(listed):
            return await self.survey(everyone=True)
        self._resolve_after = 0
        for error in outcomes:
            if isinstance(error, Exception) and not isinstance(error, Unavailable):
                raise error
        raise Unavailable("no server answers: " + "; ".join([*unresolved, *map(str, outcomes)]))

    async def accepting(self, at_least: int = 1) -> list[Server]:
        """The servers that take new sequences. Waits through the retry window for any to be up."""
        backoff = Backoff(self.runtime, self.settings.retry_seconds)
        everyone = False
        while True:
            try:
                up = await self.survey(everyone=everyone)
            except (Overloaded, Unavailable):
                if await backoff.wait():
                    continue
                raise
            servers = [server for server in up if not server.info.draining]
            if len(servers) >= at_least or everyone:
                break
            everyone = True
        for fact in AGREED:
            by_fact = {fact.format(server.info): server for server in servers}
            if len(by_fact) > 1:
                each = (f"{server.address} has {it}" for it, server in by_fact.items())
                raise InvalidRequest(f"the servers must agree, but {' and '.join(each)}")
        if len(servers) < at_least:
            kind = Draining if len(servers) < len(up) else Unavailable
            raise kind(f"{len(servers)} of {len(up)} servers accept sequences, expected {at_least}")
        return servers

    async def find(self, address: str) -> Server:
        """The one server at an address, as it was given to the client or as ServerInfo has it."""
        parsed = Address.parse(address)
        up = await self.survey(everyone=True)
        wanted = {address, *(endpoint.address for endpoint in self._answers.get(parsed, ()))}
        known = [server for server in list(self._servers.values()) if server.address in wanted]
        if not known:
            names = ", ".join(self._servers)
            raise InvalidRequest(f"{address!r} is not one of the client's servers: {names}")
        found = [server for server in known if server in up]
        if len(found) > 1:
            names = ", ".join(server.address for server in found)
            raise InvalidRequest(f"{address!r} is several servers, expected one of {names}")
        return found[0] if found else await self._visit(known[0])

    async def find_instance(self, instance_id: str) -> Server | None:
        """The server, by whatever address this client has for it. A known one costs no call."""
        for server in () if self._closed else list(self._servers.values()):
            if hasattr(server, "info") and server.info.instance_id == instance_id:
                return server
        up = await self.survey(everyone=True)
        return next((server for server in up if server.info.instance_id == instance_id), None)

    def listed(self) -> list[Server]:
        """Those at the client's addresses, as of the last survey."""
        return self._listed

    def holders(self) -> list[Server]:
        """The servers that hold sequences of ours, listed or not."""
        return [server for server in list(self._servers.values()) if server.held]

    async def release_orphans(self) -> None:
        servers = [server for server in list(self._servers.values()) if server.orphans]
        await self.runtime.gather(Server.release_orphans, servers)

    async def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        servers = list(self._servers.values())
        try:
            for server in servers:
                server.skip_until = 0  # There will be no later chance.
            await self.release_orphans()
        finally:
            for server in servers:
                await server.close()

    async def _recheck(self, server: Server) -> None:
        """For one with a store, which a call is waiting for."""
        try:
            await self.refresh(server)
        except Unavailable:
            if not self._closed and time.monotonic() >= self._resolve_after:
                await self._resolve()
            if server not in self._listed:
                with suppress(MlaError):
                    await self._on_vanishing(server)
            raise

    async def _visit(self, server: Server) -> Server:
        try:
            await self.refresh(server)
        except MlaError as error:
            if error.answered:
                log.warning("a server refuses us: %s", error)
            raise
        if server.orphans:
            await server.release_orphans()
            await server.refresh()
        return server

    async def _resolve(self) -> list[str]:
        """Returns the failures. A name that fails keeps its last answer."""
        failures = []
        for address in self._answers:
            try:
                self._answers[address] = await self.runtime.offload(address.resolve)
            except (OSError, UnicodeError) as error:
                failures.append(f"cannot resolve {address.host!r}: {error}")
        with self._lock:
            listed = {it.address: it for answer in self._answers.values() for it in answer}
            for name in listed.keys() - self._servers.keys():
                self._servers[name] = Server(
                    listed[name],
                    self.settings,
                    self._secrets,
                    self.runtime,
                    self._operations,
                    self._recheck,
                )
            # A server that has only now left the list is kept, as it may be taking a sequence.
            kept = listed.keys() | {server.address for server in self._listed + self.holders()}
            gone = [self._servers.pop(name) for name in self._servers.keys() - kept]
            self._listed = [self._servers[name] for name in listed]
            self._resolve_after = time.monotonic() + self.settings.resolve_seconds
        for server in gone:
            await server.release_orphans()
            await server.close()
        return failures


def room(server: Server, dealt: int = 0) -> float:
    """Free pages, divided among our sequences that have none yet, so that a burst spreads."""
    return server.info.free_pages / (1 + len(server.empty) + dealt)
