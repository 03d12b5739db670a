"""The C++ client follows a server with a store that comes back elsewhere under the same name."""

import socket
import socketserver
import struct
import threading
from contextlib import closing

import pytest
from drivers import CppDriver


class NameHandler(socketserver.BaseRequestHandler):
    """Gives every name the server's `ip`, and no record of another type."""

    def handle(self):
        query, sender = self.request
        question = query[12 : query.index(0, 12) + 5]
        is_ipv4 = question.endswith(b"\0\1\0\1")
        # The question's name, its type and class, no time to live, and four bytes.
        record = struct.pack(">HHHIH", 0xC00C, 1, 1, 0, 4) + socket.inet_aton(self.server.ip)
        header = query[:2] + struct.pack(">5H", 0x8180, 1, is_ipv4, 0, 0)
        sender.sendto(header + question + record * is_ipv4, self.client_address)


@pytest.fixture
def names():
    with socketserver.UDPServer(("127.0.0.1", 0), NameHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_a_call_waits_for_the_new_address(start_server, folder, names):
    names.ip = "127.0.0.2"
    old = start_server(f"--listen={names.ip}:0", f"--store-dir={folder}/store")
    port = old.address.split(":")[1]
    target = f"dns://127.0.0.1:{names.server_address[1]}/mla.test.:{port}"
    times = {"timeout_seconds": 10, "retry_seconds": 15, "connect_seconds": 10}
    with closing(CppDriver(target, "stream", **times, give_up=False)) as driver:
        assert driver.ask("create a").startswith("ok")
        assert driver.ask("write a 1 1") == "ok"
        old.stop()
        names.ip = "127.0.0.3"
        start_server(f"--listen={names.ip}:{port}", f"--store-dir={folder}/store")
        assert driver.ask("step 3 a") == "ok 2"
