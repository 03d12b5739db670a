"""Memory that this process shares with a server on the same host."""

import fcntl
import mmap
import os
import socket

import numpy as np

from . import contract
from .errors import InvalidRequest, Unavailable
from .info import ServerInfo
from .statuses import from_reply


class Region:
    """Registered until it is closed. The server keeps its pages for calls that it has accepted."""

    def __init__(self, server: ServerInfo, size: int, token: str, seconds: float) -> None:
        if size > server.limits.max_shared_bytes:
            raise InvalidRequest(
                f"{server.address}: transport 'shm' needs {size} bytes, and max_shared_bytes is "
                f"{server.limits.max_shared_bytes}: see --allow-shared-memory"
            )
        self._link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._link.settimeout(seconds)
        file = os.memfd_create("mla-region", os.MFD_ALLOW_SEALING | os.MFD_CLOEXEC)
        try:
            os.posix_fallocate(file, 0, size)
            fcntl.fcntl(file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
            self.bytes = np.frombuffer(mmap.mmap(file, size), np.uint8)
            self.id = self._register(server, file, token)
        except BaseException:
            self.close()
            raise
        finally:
            os.close(file)

    def _register(self, server: ServerInfo, file: int, token: str) -> int:
        request = contract.request("RegisterRegion", instance_id=server.instance_id, token=token)
        path = server.address.removeprefix("unix:")
        failure = f"{server.address}: transport 'shm' cannot register memory"
        try:
            self._link.connect(
                f"{path}.shm" if path != server.address else f"\0mla-{server.instance_id}"
            )
            socket.send_fds(self._link, [request.SerializeToString()], [file])
            reply = contract.response("RegisterRegion", self._link.recv(4096))
        except OSError as error:
            raise Unavailable(f"{failure}: {error}. Is the server on this host?") from None
        if reply.code != 0:
            raise from_reply(server.address, reply)
        if reply.region_id == 0:
            raise Unavailable(f"{failure}: the server hung up")
        return int(reply.region_id)

    def close(self) -> None:
        """In a forked child this closes only the child's copy of the socket."""
        self._link.close()
