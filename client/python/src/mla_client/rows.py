"""Rows to and from one part, a chunk at a time. A chunk that fails is retried where it was."""

from . import contract
from .connection import Transfer
from .tensors import Packed, empty_rows
from .tracking import Part


async def write_rows(
    part: Part, layer: int, position: int, rows: Packed, revision: int, chunk_bytes: int
) -> None:
    """Uses up to len(rows) + 1 revisions. They rise, so that a late copy of a chunk is refused.

    Even with no rows it makes a call, which cuts the layer on the server too.
    """
    step = chunk_bytes // rows.line_bytes
    for first in range(0, max(len(rows), 1), step):
        request = contract.request(
            "WriteKv",
            sequence_id=part.id,
            owner=part.owner,
            layer=layer,
            position=position + first,
            revision=revision + first,
        )
        chunk = rows.take(slice(first, first + step))
        await part.server.transfer(Transfer("WriteKv", request, {"rows": chunk}))


async def read_rows(part: Part, layer: int, position: int, count: int, chunk_bytes: int) -> Packed:
    rows = empty_rows(part.sequence.kv_format, count)
    step = chunk_bytes // rows.line_bytes
    for first in range(0, count, step):
        chunk = rows.take(slice(first, first + step))
        request = contract.request(
            "ReadKv",
            sequence_id=part.id,
            owner=part.owner,
            layer=layer,
            position=position + first,
            count=len(chunk),
        )
        sizes = {"data_to": chunk.data.size, "scales_to": chunk.scales.size}
        data, scales = await part.server.transfer(Transfer("ReadKv", request, results=sizes))
        chunk.data[:] = data.reshape(chunk.data.shape)
        chunk.scales[:] = scales.reshape(chunk.scales.shape)
    return rows
