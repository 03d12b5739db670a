"""A TCP relay in front of a server, which fails as networks do."""

import socket
import threading
from contextlib import suppress


class Relay:
    def __init__(self, upstream):
        host, _, port = upstream.rpartition(":")
        self._upstream = (host, int(port))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.connections = 0
        self._sockets = []
        self._forgotten = set()
        self._is_cut = False
        self._lock = threading.Lock()
        threading.Thread(target=self._accept, daemon=True).start()

    def forget(self):
        """As a NAT does: today's connections stay open but carry nothing. New ones work."""
        self._forgotten.update(self._sockets)

    def cut(self):
        """Closes every connection, and new ones too until `mend`."""
        with self._lock:
            self._is_cut = True
            for end in self._sockets:
                with suppress(OSError):
                    end.shutdown(socket.SHUT_RDWR)

    def mend(self):
        self._is_cut = False

    def close(self):
        self.cut()
        self._listener.shutdown(socket.SHUT_RDWR)
        for end in (self._listener, *self._sockets):
            end.close()

    def _accept(self):
        with suppress(OSError):  # The listener has been shut down.
            while True:
                self._join(self._listener.accept()[0])

    def _join(self, near):
        with self._lock:
            try:
                if self._is_cut:
                    raise ConnectionRefusedError
                far = socket.create_connection(self._upstream)
            except OSError:
                near.close()
                return
            self._sockets += [near, far]
            self.connections += 1
        for ends in ((near, far), (far, near)):
            ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                if source not in self._forgotten:
                    sink.sendall(data)
        if source not in self._forgotten:
            with suppress(OSError):
                sink.shutdown(socket.SHUT_RDWR)
