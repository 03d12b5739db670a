"""One attempt at a call, over whichever transport the client has chosen."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from operator import attrgetter

import grpc
import numpy as np

from . import contract
from .addresses import Endpoint
from .contract import Message
from .errors import MlaError, NotFound
from .forks import disown_in_children, require_working_grpc
from .info import ServerInfo, server_info
from .options import SecretFiles, Settings
from .region import Region
from .runtime import CallFailed, ChannelOptions, Runtime, Stream
from .statuses import from_failure, from_reply
from .tensors import Array, Packed

MAX_LANES = 16  # For each server, which allows few streams and regions. Further calls go unary.
SPAN_ALIGNMENT = 64
MIN_REGION_BYTES = 1 << 20
KEEPALIVE: ChannelOptions = [
    ("grpc.keepalive_time_ms", 15_000),
    # How long an answer may take. Which of the two names counts depends on gRPC's version.
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
]
# Where a reply holds the result that a request's span would have taken.
INLINE_RESULTS = {
    "output_to": attrgetter("output.data"),
    "lse_to": attrgetter("lse.data"),
    "data_to": attrgetter("rows.data"),
    "scales_to": attrgetter("rows.scales"),
}


@dataclass
class Transfer:
    """A call that carries tensors."""

    method: str
    request: Message
    inputs: dict[str, Packed] = field(default_factory=dict)  # By the request's Tensor fields.
    results: dict[str, int] = field(default_factory=dict)  # Bytes, by its RegionSpan fields.

    def region_bytes(self) -> int:
        inputs = sum(len(tensor) * tensor.line_bytes for tensor in self.inputs.values())
        spans = 2 * len(self.inputs) + len(self.results)
        return inputs + sum(self.results.values()) + spans * SPAN_ALIGNMENT

    def fill(self, region: Region | None) -> dict[str, Array]:
        """Puts the inputs in the request or the region. Returns the results' places in that."""
        end = 0

        def allot(span: Message, size: int) -> Array:
            nonlocal end
            assert region is not None
            span.region_id, span.offset, span.bytes = region.id, end, size
            end += size + -size % SPAN_ALIGNMENT
            return region.bytes[span.offset : span.offset + size]

        for name in (*self.inputs, *self.results):
            self.request.ClearField(name)
        for name, packed in self.inputs.items():
            tensor = getattr(self.request, name)
            tensor.dtype = packed.dtype
            for part, lines in (("data", packed.data), ("scales", packed.scales)):
                if region is None:
                    setattr(tensor, part, lines.tobytes())
                elif lines.size:
                    allot(getattr(tensor, f"shared_{part}"), lines.size)[:] = lines.reshape(-1)
        shared = {} if region is None else self.results
        return {name: allot(getattr(self.request, name), n) for name, n in shared.items() if n}


@dataclass(eq=False)
class Lane:
    """A stream and a region, which one call uses at a time."""

    stream: Stream | None = None
    region: Region | None = None

    def reset(self) -> None:
        for held in (self.stream, self.region):
            if held is not None:
                held.close()
        self.stream = self.region = None


class Connection:
    def __init__(
        self,
        endpoint: Endpoint,
        settings: Settings,
        secrets: SecretFiles,
        runtime: Runtime,
        *,
        keepalive: bool,
    ) -> None:
        require_working_grpc()
        self._address = endpoint.address
        self._settings = settings
        self._secrets = secrets
        self._runtime = runtime
        self._lock = threading.Lock()
        self._lanes = [] if settings.transport == "unary" else [Lane() for _ in range(MAX_LANES)]
        self._idle = list(self._lanes)
        self._is_closed = False
        self.pems = secrets.current.pems
        options: ChannelOptions = [
            ("grpc.enable_http_proxy", 0),
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.max_send_message_length", -1),
            ("grpc.max_receive_message_length", -1),
            ("grpc.http2.max_frame_size", (1 << 24) - 1),
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 1000),
            # Despite its name, the time that an attempt to connect is given.
            ("grpc.min_reconnect_backoff_ms", max(100, int(settings.connect_seconds * 1000))),
            *(KEEPALIVE if keepalive else ()),
        ]
        credentials = None
        if settings.tls is not None and self.pems is not None:
            credentials = grpc.ssl_channel_credentials(*self.pems)
            name = settings.tls.server_name or endpoint.host
            options.append(("grpc.ssl_target_name_override", name))
        self._channel = runtime.connect(endpoint.target, credentials, options)
        disown_in_children(self)

    async def call(self, method: str, request: Message, seconds: float | None = None) -> Message:
        try:
            reply = await self._channel.call(
                contract.SERVICE + method,
                request.SerializeToString(),
                self._secrets.current.metadata,
                seconds or self._settings.timeout_seconds,
            )
            if not isinstance(reply, bytes):  # gRPC ended the call just as its reply came.
                raise CallFailed(grpc.StatusCode.UNAVAILABLE, "the call's reply was lost")
        except CallFailed as failure:
            raise from_failure(self._address, failure) from None
        return contract.response(method, reply)

    async def info(self) -> ServerInfo:
        request = contract.request("GetInfo")
        reply = await self.call("GetInfo", request, self._settings.connect_seconds)
        return server_info(self._address, reply)

    async def transfer(self, transfer: Transfer) -> list[Array]:
        """Returns the results' bytes, which are the caller's to keep and to change."""
        with self._lane() as lane:
            had_region = lane is not None and lane.region is not None
            try:
                return await self._transfer(transfer, lane)
            except NotFound:
                if lane is None or not had_region:
                    raise
                lane.reset()  # A restarted server has forgotten the region, too.
                return await self._transfer(transfer, lane)

    async def close(self) -> None:
        for lane in self._lanes:
            lane.reset()
        await self._channel.close()
        self._is_closed = True

    def disown(self) -> bool:
        # A child's copy of a region's socket would keep it registered after the parent's close.
        for lane in self._lanes:
            if lane.region is not None:
                lane.region.close()
        return self._channel.is_busy and not self._is_closed

    @contextmanager
    def _lane(self) -> Iterator[Lane | None]:
        with self._lock:
            lane = self._idle.pop() if self._idle else None
        if lane is None:
            yield None
            return
        try:
            yield lane
        except BaseException as error:
            # An unanswered call may yet be answered on its stream, and read or write its region.
            if not isinstance(error, MlaError) or error.ambiguous:
                lane.reset()
            raise
        finally:
            with self._lock:
                self._idle.append(lane)

    async def _transfer(self, transfer: Transfer, lane: Lane | None) -> list[Array]:
        region = None
        if lane is not None and self._settings.transport == "shm":
            region = await self._region(lane, transfer.region_bytes())
        places = transfer.fill(region)
        if lane is not None and transfer.method == "Decode":
            reply = await self._exchange(lane, transfer.request)
        else:
            reply = await self.call(transfer.method, transfer.request)
        return [
            np.array(
                places[name] if name in places else np.frombuffer(INLINE_RESULTS[name](reply), "u1")
            )
            for name in transfer.results
        ]

    async def _region(self, lane: Lane, needed: int) -> Region:
        if lane.region is None or len(lane.region.bytes) < needed:
            lane.reset()
            server = await self.info()
            size = max(MIN_REGION_BYTES, 1 << (needed - 1).bit_length())
            token, seconds = self._secrets.current.token, self._settings.timeout_seconds
            lane.region = await self._runtime.offload(lambda: Region(server, size, token, seconds))
        return lane.region

    async def _exchange(self, lane: Lane, request: Message) -> Message:
        message = contract.request("DecodeStream", request=request).SerializeToString()
        try:
            lane.stream = lane.stream or self._channel.open_stream(
                contract.SERVICE + "DecodeStream",
                self._secrets.current.metadata,
                self._settings.timeout_seconds,
            )
            reply = contract.response("DecodeStream", await lane.stream.exchange(message))
        except CallFailed as failure:
            lane.reset()
            raise from_failure(self._address, failure) from None
        if reply.code != 0:
            raise from_reply(self._address, reply)
        return reply.response
