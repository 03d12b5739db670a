"""One attempt at a call, over whichever transport the client has chosen."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import grpc

from . import contract
from .addresses import Endpoint
from .contract import Message
from .errors import MlaError, NotFound
from .forks import disown_in_children, require_working_grpc
from .info import ServerInfo, server_info
from .local_socket import DirectStream, Region, may_be_proxied
from .options import SecretFiles, Settings
from .runtime import CallFailed, ChannelOptions, Runtime, Stream
from .shared import Memory, Pool
from .statuses import from_failure, from_reply
from .tensors import Array
from .transfer import SharedQuery, Spans, Transfer

MAX_LANES = 16  # For each server, which allows few streams and regions. Further calls go unary.
KEEPALIVE: ChannelOptions = [
    ("grpc.keepalive_time_ms", 15_000),
    # How long an answer may take. Which of the two names counts depends on gRPC's version.
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
]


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
        self._pooled: dict[Memory, Region] = {}
        self._direct_stream_key = 0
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
        return await self._call(method, request.SerializeToString(), seconds)

    async def _call(self, method: str, request: bytes, seconds: float | None = None) -> Message:
        try:
            reply = await self._channel.call(
                contract.SERVICE + method,
                request,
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
        self._direct_stream_key = reply.direct_stream_key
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
        self._unregister(lambda *_: True)
        await self._channel.close()
        self._is_closed = True

    def disown(self) -> bool:
        # A child's copy of a region's socket would keep it registered after the parent's close.
        for region in (*(lane.region for lane in self._lanes), *self._pooled.values()):
            if region is not None:
                region.close()
        for lane in self._lanes:
            if isinstance(lane.stream, DirectStream):
                lane.stream.close_descriptor()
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
            if _may_go_on(error):
                lane.reset()
            raise
        finally:
            with self._lock:
                self._idle.append(lane)

    async def _transfer(self, transfer: Transfer, lane: Lane | None) -> list[Array]:
        if lane is None or self._settings.transport != "shm":
            transfer.fill_inline()
            await self._send(transfer, lane)
            return transfer.inline_results()
        pool, query = transfer.pool, None
        place = None if pool is None else pool.locate(transfer.inputs["query"].data)
        lends = pool is not None and place is not None and pool.has_room_for_result()
        needed = transfer.input_bytes() + (0 if lends else transfer.result_bytes())
        needed -= 0 if place is None else transfer.inputs["query"].data.size
        if lane.region is None or len(lane.region.bytes) < needed:
            lane.reset()
            lane.region = await self._register(Memory(needed))
        scratch = Spans(lane.region.id, lane.region.bytes)
        if place is not None:
            query = SharedQuery(await self._region_id(place.memory), place.offset)
        if pool is not None and lends:
            return await self._lend_results(transfer, lane, pool, scratch, query)
        results = transfer.fill_shared(scratch, scratch, query)
        await self._send(transfer, lane)
        return [result.copy() for result in results]

    async def _lend_results(
        self, transfer: Transfer, lane: Lane, pool: Pool, scratch: Spans, query: SharedQuery | None
    ) -> list[Array]:
        memory, loan = pool.lend(transfer.result_bytes(), is_result=True)
        results = transfer.fill_shared(scratch, Spans(await self._region_id(memory), loan), query)
        try:
            await self._send(transfer, lane)
        except BaseException as error:
            if _may_go_on(error):
                pool.retire(memory)
            raise
        return results

    async def _region_id(self, memory: Memory) -> int:
        """Registers one of the pool's memories when it is first used here."""
        if (region := self._pooled.get(memory)) is None:
            new = await self._register(memory)
            with self._lock:
                region = self._pooled.setdefault(memory, new)
            if region is not new:
                new.close()
        return region.id

    async def _register(self, memory: Memory) -> Region:
        server = await self.info()
        self._unregister(lambda it, old: it.is_retired or old.instance_id != server.instance_id)
        token, seconds = self._secrets.current.token, self._settings.timeout_seconds
        return await self._runtime.offload(lambda: Region(server, memory, token, seconds))

    def _unregister(self, is_unwanted: Callable[[Memory, Region], bool]) -> None:
        with self._lock:
            for memory in [it for it, region in self._pooled.items() if is_unwanted(it, region)]:
                self._pooled.pop(memory).close()

    async def _send(self, transfer: Transfer, lane: Lane | None) -> None:
        if lane is not None and transfer.method == "Decode":
            transfer.reply = await self._exchange(lane, transfer.serialised())
        else:
            transfer.reply = await self._call(transfer.method, transfer.serialised())

    async def _exchange(self, lane: Lane, request: bytes) -> Message:
        message = contract.on_stream(request)
        try:
            lane.stream = stream = lane.stream or await self._open_stream()
            if isinstance(stream, DirectStream) and len(message) > stream.MAX_REQUEST_BYTES:
                return await self._call("Decode", request)
            reply = contract.response("DecodeStream", await stream.exchange(message))
        except CallFailed as failure:
            lane.reset()
            raise from_failure(self._address, failure) from None
        if reply.code != 0:
            raise from_reply(self._address, reply)
        return reply.response

    async def _open_stream(self) -> Stream:
        """A direct one, unless that would pass a proxy by."""
        secrets, seconds = self._secrets.current, self._settings.timeout_seconds
        address, key = self._address, self._direct_stream_key
        if key and self._settings.transport == "shm" and not may_be_proxied(address):
            with suppress(MlaError):  # gRPC's stream then serves, or tells what is wrong.
                return await self._runtime.offload(
                    lambda: DirectStream(self._runtime, address, key, secrets.token, seconds)
                )
        return self._channel.open_stream(
            contract.SERVICE + "DecodeStream", secrets.metadata, seconds
        )


def _may_go_on(error: BaseException) -> bool:
    """An unanswered call may yet be answered on its stream, and read or write its regions."""
    return not isinstance(error, MlaError) or error.ambiguous
