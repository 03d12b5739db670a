"""A client's options, and the secrets that they name."""

import os
import ssl
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypedDict, get_args

from .errors import InvalidRequest, integer, text

Transport = Literal["unary", "stream", "shm"]
File = str | os.PathLike[str]
Pems = tuple[bytes | None, bytes | None, bytes | None]  # The authorities, our key, our chain.


@dataclass(frozen=True)
class Tls:
    """PEM files. Without `ca`, gRPC's own roots are trusted. `cert` and `key` are for mutual TLS.

    A server's certificate must hold `server_name`, or else the host in its address.
    """

    ca: File | None = None
    cert: File | None = None
    key: File | None = None
    server_name: str | None = None


class Options(TypedDict, total=False):
    """The keywords of a client's constructor. Settings has their meanings and defaults."""

    transport: Transport
    timeout_seconds: float
    connect_seconds: float
    retry_seconds: float
    give_up: bool
    resolve_seconds: float
    chunk_bytes: int
    tls: Tls | None
    token_file: File | None
    namespace: str


@dataclass(frozen=True)
class Settings:
    transport: Transport = "unary"
    timeout_seconds: float = 60  # The deadline of each attempt at a call.
    connect_seconds: float = 3  # A server that does not answer GetInfo in this time is down.
    retry_seconds: float = 30  # From a call's first failure to the start of its last attempt.
    give_up: bool = True  # Whether a call's sequences are lost when their server stays silent.
    resolve_seconds: float = 10  # How long a DNS answer is used.
    chunk_bytes: int = 2 << 20  # Of the rows in one WriteKv or ReadKv.
    tls: Tls | None = None
    # Its first line is the bearer token. It and the TLS files are read again after a failure.
    token_file: File | None = None
    namespace: str = ""  # Published pages are found only within it: name the model and the tenant.

    def __post_init__(self) -> None:
        if self.transport not in get_args(Transport):
            expected = ", ".join(get_args(Transport))
            raise InvalidRequest(f"transport is {self.transport!r}, expected one of {expected}")
        shortest = {"timeout": 0.001, "connect": 0.001, "retry": 0, "resolve": 0}
        for name, lowest in shortest.items():
            value = getattr(self, f"{name}_seconds")
            if not (isinstance(value, int | float) and lowest <= value <= 86400):
                raise InvalidRequest(f"{name}_seconds is {value!r}, expected {lowest} to 86400")
        if not isinstance(self.give_up, bool):
            raise InvalidRequest(f"give_up is {self.give_up!r}, expected True or False")
        integer("chunk_bytes", self.chunk_bytes, 4096, 128 << 20)
        text("namespace", self.namespace, shortest=0)
        if not isinstance(self.tls, Tls | None):
            raise InvalidRequest(f"tls is of type {type(self.tls).__name__}, expected a Tls")


@dataclass(frozen=True)
class Secrets:
    token: str = field(repr=False)
    pems: Pems | None = field(repr=False)

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        return (("authorization", f"Bearer {self.token}"),) if self.token else ()


class SecretFiles:
    """The last good contents of the token and TLS files, which may be replaced at any time."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.current = self._read()

    def reload(self) -> None:
        with suppress(InvalidRequest):  # The files may be halfway through being replaced.
            self.current = self._read()

    def _read(self) -> Secrets:
        token_file, tls = self._settings.token_file, self._settings.tls
        token = "" if token_file is None else _read_token(token_file)
        return Secrets(token, None if tls is None else _read_pems(tls))


def _read(name: str, path: File) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        # Without the path, which could be the secret itself, given by mistake.
        raise InvalidRequest(f"cannot read the file named by {name}: {error.strerror}") from None


def _read_token(path: File) -> str:
    token = _read("token_file", path).partition(b"\n")[0].strip()
    if not token or not all(0x20 <= byte < 0x7F for byte in token):
        raise InvalidRequest(f"token_file {path}: expected printable ASCII on the first line")
    return token.decode()


def _read_pems(tls: Tls) -> Pems:
    if (tls.cert is None) != (tls.key is None):
        raise InvalidRequest("only one of tls.cert and tls.key is set, expected both or neither")
    ca, key, cert = (
        None if path is None else _read(f"tls.{name}", path)
        for name, path in (("ca", tls.ca), ("key", tls.key), ("cert", tls.cert))
    )
    # gRPC would report a bad file only as a failure to connect.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        if tls.ca is not None:
            context.load_verify_locations(tls.ca)
    except OSError:
        raise InvalidRequest(f"tls.ca {tls.ca}: expected PEM certificates") from None
    try:
        if tls.cert is not None:
            context.load_cert_chain(tls.cert, tls.key, password="")
    except OSError:
        expected = "expected a PEM certificate and its unencrypted key"
        raise InvalidRequest(f"tls.cert {tls.cert} and tls.key {tls.key}: {expected}") from None
    return ca, key, cert
