"""Shared memory, as one server knows it."""

import socket

from . import contract
from .errors import InvalidRequest, Unavailable
from .info import ServerInfo
from .shared import Memory
from .statuses import from_reply


class Region:
    """Registered until it is closed. The server keeps its pages for calls that it has accepted."""

    def __init__(self, server: ServerInfo, memory: Memory, token: str, seconds: float) -> None:
        if (size := memory.size) > server.limits.max_shared_bytes:
            raise InvalidRequest(
                f"{server.address}: transport 'shm' needs {size} bytes, and max_shared_bytes is "
                f"{server.limits.max_shared_bytes}: see --allow-shared-memory"
            )
        self._link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._link.settimeout(seconds)
        self.instance_id = server.instance_id
        self.bytes = memory.bytes()
        try:
            self.id = self._register(server, memory.file, token)
        except BaseException:
            self.close()
            raise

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
