"""Plays a scenario's script. The first client's calls pass a relay, then a faulty proxy."""

import re
import time

import grpc
from grpc import StatusCode
from mla_client import contract

# The words of the first three would mislead a client that read them.
REFUSALS = {
    "overloaded": (StatusCode.RESOURCE_EXHAUSTED, "the cache is full", "OVERLOADED"),
    "cache_full": (StatusCode.RESOURCE_EXHAUSTED, "the queue is full", "CACHE_FULL"),
    "too_large": (StatusCode.RESOURCE_EXHAUSTED, "the queue is full", "MESSAGE_TOO_LARGE"),
    "draining": (StatusCode.FAILED_PRECONDITION, "come back later", "DRAINING"),
    "no_connections": (StatusCode.UNAVAILABLE, "come back later", "OVERLOADED"),
}


class Stage:
    def __init__(self, server, proxy, relay, first, open_other):
        self._server, self._proxy, self._relay = server, proxy, relay
        self._first, self._open_other = first, open_other
        self._ids = {}
        self._events = {
            "cut": relay.cut,
            "mend": relay.mend,
            "forget": relay.forget,
            "deliver": proxy.deliver,
            "restart": server.restart,
            "close": first.close,
            "plan": self._plan,
            "slow": lambda count, method: proxy.plan(method, *["slow"] * int(count)),
            "drain": lambda: self._call("Drain"),
            "remove": lambda name: self._call("ReleaseSequence", sequence_id=name),
            "holds": self._holds,
            "until": self._until,
        }

    def play(self, script):
        for line in script.strip().splitlines():
            line = re.sub(r"\$(\w+)", lambda name: self._ids[name[1]], line.strip())
            if line.startswith("!"):
                event, *arguments = line.split()[1:]
                self._events[event](*arguments)
            else:
                complaint = self._ask(line)
                assert not complaint, complaint

    def _ask(self, line):
        """Returns a complaint, unless the reply starts with the words that are expected."""
        command, expected = line.removeprefix("other: ").split(" -> ")
        driver = self._open_other() if line.startswith("other: ") else self._first
        reply = driver.ask(command).split()
        if reply[: len(expected.split())] != expected.split():
            return f"{line}, but the reply is: {' '.join(reply)}"
        if command.startswith(("create", "fork")) and expected == "ok":
            self._ids[command.split()[-1]] = reply[1]
        return None

    def _until(self, *words):
        deadline = time.monotonic() + 60
        while complaint := self._ask(" ".join(words)):
            assert time.monotonic() < deadline, complaint
            time.sleep(0.05)

    def _plan(self, fault, *methods):
        for method in methods:
            self._proxy.plan(method, REFUSALS.get(fault, fault))

    def _holds(self, count):
        assert self._call("GetInfo").sequences == int(count)

    def _call(self, method, **fields):
        options = [("grpc.enable_http_proxy", 0)]
        with grpc.insecure_channel(self._server.address, options) as channel:
            request = contract.request(method, **fields).SerializeToString()
            reply = channel.unary_unary(contract.SERVICE + method)(request, timeout=60)
        return contract.response(method, reply)
