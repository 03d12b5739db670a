"""Runs the one table of faults against the Python and the C++ client."""

import functools
from contextlib import ExitStack, closing

import mla_client
import pytest
from drivers import CppDriver, PythonDriver
from harness import Awaited
from relay import Relay
from stage import Stage
from table import SCENARIOS

OPENING = """
    create a -> ok
    write a 1 1 -> ok
    step 3 a -> ok 2
"""
CLIENTS = [(kind, it) for kind in ("blocking", "cpp") for it in ("unary", "stream", "shm")]


@pytest.mark.parametrize(("kind", "transport"), [*CLIENTS, ("asyncio", "stream")])
@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(name, kind, transport, start_server, make_proxy, loop):
    scenario = SCENARIOS[name]
    options = {
        "transport": transport,
        "timeout_seconds": scenario.timeout_seconds,
        "retry_seconds": scenario.retry_seconds,
        "connect_seconds": 10,
        "give_up": scenario.give_up,
    }

    def open_driver(address):
        if kind == "cpp":
            driver = CppDriver(address, **options)
        elif kind == "blocking":
            driver = PythonDriver(mla_client.Client(address, chunk_bytes=4096, **options))
        else:
            client = mla_client.AsyncClient(address, chunk_bytes=4096, **options)
            driver = PythonDriver(Awaited(client, loop))
        return stack.enter_context(closing(driver))

    server = start_server(*scenario.flags)
    proxy = make_proxy(server)
    proxy.as_released = scenario.as_released
    with ExitStack() as stack:
        relay = stack.enter_context(closing(Relay(proxy.address)))
        first = open_driver(relay.address)
        open_other = functools.cache(lambda: open_driver(server.address))
        stage = Stage(server, proxy, relay, first, open_other)
        stage.play(OPENING)
        stage.play(scenario.script)
