"""What a server on this host takes on its own Unix socket: regions, and direct streams."""

import socket
import weakref
from contextlib import suppress
from pathlib import Path

from . import contract
from .contract import Message
from .errors import InvalidRequest, Unavailable
from .info import ServerInfo
from .runtime import Runtime, closed_channel, late_reply
from .shared import Memory
from .statuses import from_reply

MAX_REPLY_BYTES = 16 << 10


class Region:
    """Registered until it is closed. The server keeps its pages for calls that it has accepted."""

    def __init__(self, server: ServerInfo, memory: Memory, token: str, seconds: float) -> None:
        if (size := memory.size) > server.limits.max_shared_bytes:
            raise InvalidRequest(
                f"{server.address}: transport 'shm' needs {size} bytes, and max_shared_bytes is "
                f"{server.limits.max_shared_bytes}: see --allow-shared-memory"
            )
        self.instance_id = server.instance_id
        self.bytes = memory.bytes()
        request = contract.request("RegisterRegion", instance_id=server.instance_id, token=token)
        self._link, self.id = _connect(server.address, request, [memory.file], seconds)

    def close(self) -> None:
        """In a forked child this closes only the child's copy of the socket."""
        self._link.close()


class DirectStream:
    """A Stream without gRPC's threads, for decodes whose results all go to regions."""

    MAX_REQUEST_BYTES = 64 << 10

    def __init__(
        self, runtime: Runtime, address: str, key: int, token: str, seconds: float
    ) -> None:
        self._runtime = runtime
        self._seconds = seconds
        request = contract.request("RegisterRegion", direct_stream_key=key, token=token)
        self._link, _ = _connect(address, request, [], seconds)
        self._link.setblocking(False)
        # Not in `close`, when an exchange may still be waiting on the descriptor.
        self.close_descriptor = weakref.finalize(self, self._link.close)
        self.close_descriptor.atexit = False

    async def exchange(self, request: bytes) -> bytes:
        try:
            self._link.send(request, socket.MSG_NOSIGNAL)
            reply = await self._runtime.receive(self._link, MAX_REPLY_BYTES, self._seconds)
        except TimeoutError:
            raise late_reply(self._seconds) from None
        except OSError:
            raise closed_channel() from None
        if not reply:
            raise closed_channel()
        return reply

    def close(self) -> None:
        with suppress(OSError):
            self._link.shutdown(socket.SHUT_RDWR)


def may_be_proxied(address: str) -> bool:
    """A proxy on a Unix socket needs a link to the server's own socket for regions."""
    return not address.startswith("unix:") or Path(_socket_name(address, "")).is_symlink()


def _socket_name(address: str, instance_id: str) -> str:
    path = address.removeprefix("unix:")
    return f"{path}.shm" if path != address else f"\0mla-{instance_id}"


def _connect(
    address: str, request: Message, files: list[int], seconds: float
) -> tuple[socket.socket, int]:
    """Returns the connection, and the id of the region in `files`."""
    failure = f"{address}: transport 'shm' cannot register memory"
    link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    try:
        link.settimeout(seconds)
        try:
            link.connect(_socket_name(address, request.instance_id))
            socket.send_fds(link, [request.SerializeToString()], files)
            reply = contract.response("RegisterRegion", link.recv(MAX_REPLY_BYTES))
        except OSError as error:
            raise Unavailable(f"{failure}: {error}. Is the server on this host?") from None
        if reply.code != 0:
            raise from_reply(address, reply)
        if reply.region_id == 0:
            raise Unavailable(f"{failure}: the server hung up")
    except BaseException:
        link.close()
        raise
    return link, int(reply.region_id)
