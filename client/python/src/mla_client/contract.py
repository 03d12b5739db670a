"""The messages of mla/v1/decode.proto, from the descriptor that the package's build compiles.

They live in a pool of their own, so a program may also hold its own generated copy. Unlike
generated code, a descriptor does not require a protobuf as new as the protoc that made it.
"""

from importlib import resources
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

Message = Any

_compiled = resources.files(__package__).joinpath("decode.binpb").read_bytes()
_pool: Any = descriptor_pool.DescriptorPool()
_file = _pool.AddSerializedFile(
    descriptor_pb2.FileDescriptorSet.FromString(_compiled).file[0].SerializeToString()
)

SERVICE = "/mla.v1.DecodeService/"
MESSAGES: dict[str, Any] = {
    name: message_factory.GetMessageClass(descriptor)
    for name, descriptor in _file.message_types_by_name.items()
}
ENUMS: dict[str, int] = {
    value.name: value.number for enum in _file.enum_types_by_name.values() for value in enum.values
}
_STREAMED_DECODE_KEY = MESSAGES["DecodeStreamRequest"].REQUEST_FIELD_NUMBER << 3 | 2


def enum_names(enum: str, prefix: str) -> dict[int, str]:
    """An enum's names without their prefix, by number."""
    values = _file.enum_types_by_name[enum].values
    return {value.number: value.name.removeprefix(prefix) for value in values}


def request(method: str, **fields: object) -> Message:
    return MESSAGES[f"{method}Request"](**fields)


def on_stream(serialised_decode: bytes) -> bytes:
    """The DecodeStreamRequest that holds it."""
    head, size = bytearray([_STREAMED_DECODE_KEY]), len(serialised_decode)
    while size >= 0x80:
        head.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes((*head, size)) + serialised_decode


def response(method: str, serialised: bytes) -> Message:
    return MESSAGES[f"{method}Response"].FromString(serialised)
