"""Stands between a client and a real server, and does to chosen calls what a network may."""

import collections
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
from mla_client import contract

LOST = grpc.StatusCode.UNAVAILABLE
DETAILS = "grpc-status-details-bin"
NEWER_METHODS = ("AttachSequence", "RenewLeases", "KeepPaths", "WriteKvBatch", "ReadKvBatch")
NEWER_METHODS += ("CreateSequences", "ForkSequences", "TruncateSequences", "ReleaseSequences")
NEWER_METHODS += ("PublishPages", "FindPages", "KeyPages", "FetchSequences")
NEWER_FIELDS = ("owner", "parent_owner", "output_dtype", "features")
NEWER_FIELDS += ("epoch", "layer_lengths", "parents", "wait_for_length", "sinks")
NEWER_FIELDS += ("row_width", "value_width", "page_keys", "index_layers", "index")


def status_with(reason):
    """A google.rpc.Status that holds an ErrorInfo."""

    def field(number, value):
        return bytes([number << 3 | 2, len(value)]) + value

    info = field(1, reason.encode()) + field(2, b"mla-serve")
    return field(3, field(1, b"type.googleapis.com/google.rpc.ErrorInfo") + field(2, info))


def reason_of(error):
    details = dict(error.trailing_metadata() or ()).get(DETAILS, b"")
    reasons = contract.enum_names("ErrorReason", "ERROR_REASON_").values()
    return next((it for it in reasons if bytes([len(it)]) + it.encode() in details), "")


def without_newer_fields(name, data):
    message = contract.MESSAGES[name].FromString(data)
    for part in (message, *getattr(message, "items", ())):
        for field in set(NEWER_FIELDS) & set(part.DESCRIPTOR.fields_by_name):
            part.ClearField(field)
    if name == "GetInfoResponse":
        message.limits.max_query_tokens = 8
    return message.SerializeToString()


class FaultyProxy(grpc.GenericRpcHandler):
    """`plan(method, fault...)` gives that method's next calls a fault each, or None for none:

    "drop": the call takes effect and its reply is lost.
    "delay": the caller sees a failure, and the request stays in `delayed` until `deliver`.
    "slow": the call takes a tenth of a second longer.
    "stall": the call takes effect, and its reply waits for `resume` or for the caller to give up.
    "stall and drop": likewise, and the reply is then lost.
    (code, message) or (code, message, reason): the call is refused.

    A request on a stream counts as a Decode. With `as_released` set, the server looks like one of
    the first release: it has no features, gives no reasons, and is sent none of the newer fields.
    """

    def __init__(self, upstream):
        self.calls = collections.Counter()
        self._requests = collections.defaultdict(list)
        self.as_released = False
        self.delayed = []
        self.stalled = queue.SimpleQueue()
        self._plans = collections.defaultdict(collections.deque)
        options = [
            ("grpc.enable_http_proxy", 0),
            ("grpc.max_receive_message_length", -1),
            ("grpc.initial_reconnect_backoff_ms", 100),
        ]
        self._channel = grpc.insecure_channel(upstream, options)
        options.append(("grpc.http2.max_ping_strikes", 0))  # Allows any keepalive.
        self._server = grpc.server(ThreadPoolExecutor(32), [self], options=options)
        self.address = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        self._server.start()

    def plan(self, method, *faults):
        self._plans[method].extend(faults)

    def requests(self, method):
        """All that have come."""
        return [
            contract.MESSAGES[f"{method}Request"].FromString(it) for it in self._requests[method]
        ]

    def wait_for_stall(self):
        """Returns the function that lets the reply go on."""
        return self.stalled.get(timeout=60).set

    def deliver(self):
        """Sends the delayed requests on, and returns the names of their status codes."""
        codes = [self._forward(*call)[0].name for call in self.delayed]
        self.delayed.clear()
        return codes

    def close(self):
        self._server.stop(None).wait()
        self._channel.close()

    def service(self, details):
        method = details.method.rpartition("/")[2]
        if method == "DecodeStream":
            return grpc.stream_stream_rpc_method_handler(self._stream)

        def unary(request, context):
            code, message, reason, reply = self._relay(method, request, context)
            if code is grpc.StatusCode.OK:
                return reply
            if reason:
                context.set_trailing_metadata([(DETAILS, status_with(reason))])
            return context.abort(code, message)

        return grpc.unary_unary_rpc_method_handler(unary)

    def _stream(self, messages, context):
        for data in messages:
            request = contract.MESSAGES["DecodeStreamRequest"].FromString(data).request
            code, message, reason, reply = self._relay(
                "Decode", request.SerializeToString(), context
            )
            yield contract.MESSAGES["DecodeStreamResponse"](
                code=code.value[0],
                message=message,
                response=contract.response("Decode", reply),
                reason=f"ERROR_REASON_{reason or 'UNSPECIFIED'}",
            ).SerializeToString()

    def _relay(self, method, request, context):
        self.calls[method] += 1
        self._requests[method].append(request)
        fault = self._plans[method].popleft() if self._plans[method] else None
        if isinstance(fault, tuple):
            code, message, reason = (*fault, "")[:3]
            return code, message, reason, b""
        if fault == "delay":
            self.delayed.append((method, request))
            context.abort(LOST, "the request is delayed")
        if fault == "slow":
            time.sleep(0.1)
        result = self._forward(method, request)
        if fault in ("stall", "stall and drop"):
            resumed = threading.Event()
            self.stalled.put(resumed)
            if context.add_callback(resumed.set):
                resumed.wait()
        if fault in ("drop", "stall and drop"):
            context.abort(LOST, "the reply was dropped")
        return result

    def _forward(self, method, request):
        if not self.as_released:
            return self._call(method, request)
        if method in NEWER_METHODS:
            return grpc.StatusCode.UNIMPLEMENTED, "", "", b""
        request = without_newer_fields(f"{method}Request", request)
        code, message, _, reply = self._call(method, request)
        return code, message, "", without_newer_fields(f"{method}Response", reply)

    def _call(self, method, request):
        try:
            reply = self._channel.unary_unary(contract.SERVICE + method)(request, timeout=60)
        except grpc.RpcError as error:
            return error.code(), error.details(), reason_of(error), b""
        return grpc.StatusCode.OK, "", "", reply
