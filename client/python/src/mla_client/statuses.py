"""From the status of a failed call to the exception for it."""

import re
from typing import Any

from google.protobuf import any_pb2, empty_pb2, unknown_fields
from google.protobuf.message import DecodeError
from grpc import StatusCode

from . import contract
from .contract import Message
from .errors import (
    CacheFull,
    Draining,
    InvalidRequest,
    Mismatch,
    MlaError,
    NotFound,
    NotOwner,
    Overloaded,
    RowsNotWritten,
    RowsReplaced,
    SequenceExists,
    TimedOut,
    Unauthenticated,
    Unavailable,
)
from .runtime import CallFailed

_BY_REASON: dict[str, type[MlaError]] = {
    "INVALID_REQUEST": InvalidRequest,
    "MESSAGE_TOO_LARGE": InvalidRequest,
    "SEQUENCE_NOT_FOUND": NotFound,
    "SEQUENCE_EXISTS": SequenceExists,
    "NOT_OWNER": NotOwner,
    "STALE_REVISION": Mismatch,
    "PAST_LENGTH": Mismatch,
    "CACHE_FULL": CacheFull,
    "OVERLOADED": Overloaded,
    "DRAINING": Draining,
    "NOT_SERVING": Unavailable,
    "DEVICE_FAILED": Unavailable,
    "ABANDONED": TimedOut,
    "ACCESS_DENIED": Unauthenticated,
    "REGION_NOT_FOUND": NotFound,
    "ROWS_NOT_WRITTEN": RowsNotWritten,
    "ROWS_REPLACED": RowsReplaced,
    "UNSUPPORTED": InvalidRequest,
}
_BY_CODE: dict[StatusCode, type[MlaError]] = {
    StatusCode.INVALID_ARGUMENT: InvalidRequest,
    StatusCode.UNIMPLEMENTED: InvalidRequest,
    StatusCode.NOT_FOUND: NotFound,
    StatusCode.FAILED_PRECONDITION: Mismatch,
    StatusCode.OUT_OF_RANGE: Mismatch,
    StatusCode.ABORTED: Mismatch,
    StatusCode.ALREADY_EXISTS: SequenceExists,
    StatusCode.RESOURCE_EXHAUSTED: Overloaded,
    StatusCode.DEADLINE_EXCEEDED: TimedOut,
    StatusCode.UNAUTHENTICATED: Unauthenticated,
    StatusCode.PERMISSION_DENIED: Unauthenticated,
}
# The first release gives no reasons. These words of its messages stand for them.
_RELEASED_WORDS = [
    (StatusCode.FAILED_PRECONDITION, "^the server is draining", "DRAINING"),
    (StatusCode.RESOURCE_EXHAUSTED, "^the queue is full", "OVERLOADED"),
    (StatusCode.RESOURCE_EXHAUSTED, "^the (cache|page table) is full|max_sequences", "CACHE_FULL"),
    (StatusCode.RESOURCE_EXHAUSTED, "max_message_bytes|larger than max", "MESSAGE_TOO_LARGE"),
    (StatusCode.UNAVAILABLE, "^the server is at max_connections", "OVERLOADED"),
]
_CODES = {code.value[0]: code for code in StatusCode}
_REASONS = contract.enum_names("ErrorReason", "ERROR_REASON_")


def from_failure(address: str, failure: CallFailed) -> MlaError:
    """For a unary call, or a whole stream."""
    reason = _reason_in(failure.trailers.get("grpc-status-details-bin", b""))
    return _error(address, failure.code, failure.details or failure.code.name, reason)


def from_reply(address: str, reply: Message) -> MlaError:
    """For a reply that holds its own status: one on a stream, or to a region's registration."""
    code = _CODES.get(reply.code, StatusCode.UNKNOWN)
    reason = _REASONS.get(reply.reason, "unknown") if reply.reason else ""
    error = _error(address, code, reply.message or code.name, reason)
    error.answered = True
    return error


def _error(address: str, code: StatusCode, details: str, reason: str) -> MlaError:
    reason = reason or _reason_of_words(code, details)
    kind = _BY_REASON.get(reason) or _BY_CODE.get(code, Unavailable)
    error = kind(f"{address}: {details}")
    # gRPC makes up the other two kinds by itself when it gets no answer.
    error.answered = bool(reason) or kind not in (Unavailable, TimedOut)
    if kind is Overloaded:
        error.ambiguous = reason != "OVERLOADED"  # gRPC's own refusal can follow the work.
    return error


def _reason_of_words(code: StatusCode, details: str) -> str:
    for its_code, words, reason in _RELEASED_WORDS:
        if code is its_code and re.search(words, details):
            return reason
    return ""


def _reason_in(status: bytes) -> str:
    """Reads a google.rpc.Status by its field numbers, which spares a dependency on googleapis."""
    try:
        for detail in map(any_pb2.Any.FromString, _field(status, 3)):
            is_info = detail.type_url.endswith("/google.rpc.ErrorInfo")
            if is_info and _field(detail.value, 2) == [b"mla-serve"]:
                return b"".join(_field(detail.value, 1)).decode(errors="replace")
    except DecodeError:
        pass
    return ""


def _field(message: bytes, number: int) -> list[bytes]:
    fields: Any = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(message))
    return [it.data for it in fields if it.field_number == number and isinstance(it.data, bytes)]
