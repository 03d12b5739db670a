"""Rows to and from one server, a chunk at a time. A chunk that fails is retried where it was."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from . import contract
from .contract import Message
from .tensors import Array, Packed, empty_rows
from .tracking import Part
from .transfer import Transfer


@dataclass(frozen=True, eq=False)
class Run:
    """A part's rows from `position` on. `data` and `scales` are uint8 (layers, rows, bytes).

    Writing it uses up to len(run) + 1 revisions. They rise, so that a late chunk is refused.
    """

    part: Part
    position: int
    dtype: int
    data: Array
    scales: Array
    revision: int = 0
    epoch: int = 0

    @classmethod
    def to_read(cls, part: Part, layers: int, position: int, count: int) -> "Run":
        rows = empty_rows(part.kv_format, part.sequence.row_width, layers, count)
        return cls(part, position, rows.dtype, *rows.unflattened())

    def __len__(self) -> int:
        return int(self.data.shape[1])

    def cut(self, layers: slice, first: int, count: int) -> "Run":
        own = (layers, slice(first, first + count))
        return replace(
            self,
            position=self.position + first,
            data=self.data[own],
            scales=self.scales[own],
            revision=self.revision + first,
        )

    def fields(self) -> dict[str, object]:
        return self.part.fields() | {"position": self.position}


async def write_runs(runs: list[Run], layers: list[int], chunk_bytes: int) -> None:
    """Even a run of no rows is sent, which cuts its layers on the server too."""
    for its_layers, chunk in _chunks(runs, layers, chunk_bytes):
        items = [run.fields() | {"revision": run.revision, "epoch": run.epoch} for run in chunk]
        data, scales = _lines([run.data for run in chunk]), _lines([run.scales for run in chunk])
        rows = Packed(chunk[0].dtype, (len(data),), data, scales)
        if len(chunk) == len(its_layers) == 1:
            method = "WriteKv"
            request = contract.request(method, layer=its_layers[0], **items[0])
        else:
            method, request = _batch("WriteKvBatch", chunk, items, its_layers)
        await _transfer(chunk[0].part, Transfer(method, request, {"rows": rows}))


async def read_runs(runs: list[Run], layers: list[int], chunk_bytes: int) -> None:
    """Fills them in."""
    for its_layers, chunk in _chunks([run for run in runs if len(run)], layers, chunk_bytes):
        items = [run.fields() for run in chunk]
        if len(chunk) == len(its_layers) == 1:
            method, count = "ReadKv", len(chunk[0])
            request = contract.request(method, layer=its_layers[0], count=count, **items[0])
        else:
            method, request = _batch("ReadKvBatch", chunk, items, its_layers)
        targets = [run.data for run in chunk], [run.scales for run in chunk]
        data_bytes, scale_bytes = (sum(array.size for array in arrays) for arrays in targets)
        sizes = {"data_to": data_bytes, "scales_to": scale_bytes}
        results = await _transfer(chunk[0].part, Transfer(method, request, results=sizes))
        ends = np.cumsum([len(run) for run in chunk])
        for arrays, result in zip(targets, results, strict=True):
            rows = result.reshape(len(its_layers), ends[-1], arrays[0].shape[2])
            for array, own in zip(arrays, np.split(rows, ends[:-1], axis=1), strict=True):
                array[:] = own


async def _transfer(part: Part, transfer: Transfer) -> list[Array]:
    transfer.request.row_width = part.sequence.row_width
    return await part.server.transfer(transfer)


def _batch(
    method: str, chunk: list[Run], items: list[dict[str, object]], layers: list[int]
) -> tuple[str, Message]:
    counted = [item | {"count": len(run)} for item, run in zip(items, chunk, strict=True)]
    return method, contract.request(method, items=counted, layers=layers)


def _lines(arrays: list[Array]) -> Array:
    joined = arrays[0] if len(arrays) == 1 else np.concatenate(arrays, axis=1)
    layers, rows, width = joined.shape
    return joined.reshape(layers * rows, width)


def _chunks(
    runs: list[Run], layers: list[int], chunk_bytes: int
) -> Iterator[tuple[list[int], list[Run]]]:
    """What each call carries. A server with no batch calls takes one layer of one run."""
    if not runs:
        return
    most = runs[0].part.server.max_batch_items
    step = len(layers) if most > 1 else 1
    for some in (slice(first, first + step) for first in range(0, len(layers), step)):
        chunk: list[Run] = []
        room = chunk_bytes
        for run in runs:
            row_bytes = step * (run.data.shape[2] + run.scales.shape[2])
            first = 0
            while first < max(len(run), 1):
                if chunk and (
                    room < row_bytes or len(chunk) == most or run.dtype != chunk[0].dtype
                ):
                    yield layers[some], chunk
                    chunk, room = [], chunk_bytes
                count = max(1, room // row_bytes)
                chunk.append(run.cut(some, first, count))
                room -= len(chunk[-1]) * row_bytes
                first += count
        yield layers[some], chunk
