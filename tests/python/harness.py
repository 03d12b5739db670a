"""Real servers, and both clients behind one blocking interface."""

import asyncio
import contextlib
import inspect
import os
import signal
import tempfile
import threading
from pathlib import Path

import mla_client
import mla_commands
import pytest
from faulty_proxy import FaultyProxy

BIN = Path(os.environ.get("MLA_BIN", mla_commands.DEFAULT_BIN))
DEFAULT_FLAGS = (
    "--backend=cpu",
    "--cpu-threads=1",  # So that an answer does not depend on the rest of its batch.
    "--kv-format=bf16",
    "--layers=2",
    "--page-tokens=16",
    "--allow-shared-memory",
    "--listen=127.0.0.1:0",
)


class Server(mla_commands.Server):
    def __init__(self, log, *flags):
        super().__init__(BIN, log, *DEFAULT_FLAGS, *flags)

    def kill(self):
        self.process.kill()
        self.process.wait()

    @contextlib.contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)


def unwrapped(value):
    if isinstance(value, list):
        return [unwrapped(each) for each in value]
    return value.inner if isinstance(value, Awaited) else value


class Awaited:
    """Makes an asyncio client or sequence look like a blocking one, on another thread's loop."""

    def __init__(self, inner, loop):
        self.inner, self.loop = inner, loop

    def __getattr__(self, name):
        member = getattr(self.inner, name)
        if not callable(member):
            return member

        async def call(*args, **kwargs):
            result = member(*map(unwrapped, args), **kwargs)
            return self.wrapped(await result if inspect.isawaitable(result) else result)

        return lambda *a, **k: asyncio.run_coroutine_threadsafe(call(*a, **k), self.loop).result()

    def wrapped(self, result):
        if isinstance(result, list):
            return [self.wrapped(each) for each in result]
        return Awaited(result, self.loop) if hasattr(result, "__aenter__") else result

    def __enter__(self):
        self.__getattr__("__aenter__")()
        return self

    def __exit__(self, *details):
        self.__getattr__("__aexit__")(*details)


@pytest.fixture
def folder():
    """Its path is short enough for a Unix socket."""
    with tempfile.TemporaryDirectory(prefix="mla-", dir="/tmp") as name:
        yield Path(name)


@pytest.fixture
def start_server(folder):
    servers = []

    def start(*flags):
        servers.append(Server(folder / f"log{len(servers)}", *flags))
        return servers[-1]

    yield start
    for server in servers:
        server.kill()


@pytest.fixture
def start_stored(start_server, folder):
    """Each server has a store of its own, and a socket that nobody takes while it is away."""

    def start(*flags):
        store = Path(tempfile.mkdtemp(dir=folder))
        server = start_server(f"--store-dir={store}", f"--listen=unix:{store}.socket", *flags)
        server.store = store
        return server

    return start


def shared_servers(tmp_path_factory, count, *flags):
    """The body of a fixture. Tests share these servers, and so leave them empty and accepting."""
    servers = [Server(tmp_path_factory.mktemp("server") / "log", *flags) for _ in range(count)]
    yield servers
    for server in servers:
        server.kill()


@pytest.fixture(scope="session")
def three(tmp_path_factory):
    yield from shared_servers(tmp_path_factory, 3)


@pytest.fixture
def drain():
    """Drains servers for one test."""
    with contextlib.ExitStack() as stack:

        def drain(server):
            client = stack.enter_context(mla_client.Client(server.address))
            stack.callback(client.drain, server.address, resume=True)
            return client.drain(server.address)

        yield drain


@pytest.fixture
def server(three):
    return three[0]


@pytest.fixture
def make_proxy():
    with contextlib.ExitStack() as proxies:
        yield lambda server: proxies.enter_context(contextlib.closing(FaultyProxy(server.address)))


@pytest.fixture
def proxy(make_proxy, server):
    return make_proxy(server)


@pytest.fixture(scope="session")
def loop():
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    yield loop
    loop.call_soon_threadsafe(loop.stop)


@pytest.fixture(params=["blocking", "asyncio"])
def connect(request, loop, start_server, make_proxy):
    """connect(server or address..., **options). The clients close before their servers go."""
    with contextlib.ExitStack() as clients:

        def connect(*servers, **options):
            addresses = [getattr(server, "address", server) for server in servers]
            if request.param == "blocking":
                return clients.enter_context(mla_client.Client(addresses, **options))
            client = mla_client.AsyncClient(addresses, **options)
            return clients.enter_context(Awaited(client, loop))

        yield connect


@pytest.fixture(params=["unary", "stream", "shm"])
def transport(request):
    return request.param


@pytest.fixture(params=["unary", "stream", "shm", "direct"])
def route(request, start_server, folder):
    """A transport, and a way to start servers for it. "shm" goes directly to a Unix socket."""
    if request.param != "direct":
        return request.param, start_server
    return "shm", lambda: start_server(f"--listen=unix:{tempfile.mkdtemp(dir=folder)}/socket")
