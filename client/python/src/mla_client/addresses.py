"""From the addresses that a caller gives to the servers behind them."""

import re
import socket
from dataclasses import dataclass

from .errors import InvalidRequest

_HOST_AND_PORT = re.compile(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+)):([0-9]{1,5})", re.ASCII)


@dataclass(frozen=True)
class Endpoint:
    address: str  # IP:PORT, [IPV6]:PORT or unix:PATH.
    host: str  # As the caller gave it, for TLS to verify.

    @property
    def target(self) -> str:
        """The address as gRPC takes it, with no resolver of its own."""
        if self.address.startswith("unix:"):
            return self.address
        return ("ipv6:" if self.address.startswith("[") else "ipv4:") + self.address


@dataclass(frozen=True)
class Address:
    host: str
    port: int = 0
    path: str = ""

    @classmethod
    def parse(cls, text: object) -> "Address":
        if isinstance(text, str):
            if text.startswith("unix:") and text != "unix:":
                return cls("localhost", path=text.removeprefix("unix:"))
            if (match := _HOST_AND_PORT.fullmatch(text)) and 0 < int(match[3]) < 65536:
                return cls(match[1] or match[2], int(match[3]))
        raise InvalidRequest(
            f"an address is {text!r}, expected HOST:PORT, [IPV6]:PORT or unix:PATH"
        )

    def resolve(self) -> list[Endpoint]:
        """May block. Raises OSError or UnicodeError for a name that DNS does not know."""
        if self.path:
            return [Endpoint(f"unix:{self.path}", self.host)]
        answers = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        found = {(str(answer[4][0]), str(answer[4][1])) for answer in answers}
        addresses = (f"[{ip}]:{port}" if ":" in ip else f"{ip}:{port}" for ip, port in found)
        return [Endpoint(address, self.host) for address in sorted(addresses)]
