"""Rows to and from one server, a chunk at a time. A chunk that fails is retried where it was."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from . import contract
from .contract import Message
from .tensors import INDEX_WIDTH, Array, Format, Lines, Packed, empty_rows
from .tracking import Part, Tracked
from .transfer import Transfer

ALL = slice(None)


class Block(NamedTuple):
    """Rows, or their index keys. `data` and `scales` are uint8 (layers, rows, bytes)."""

    dtype: int
    data: Array
    scales: Array

    @classmethod
    def of(cls, packed: Packed) -> "Block":
        """A view of a tensor whose leading axes are (layers, rows)."""
        return cls(packed.dtype, *packed.unflattened())

    @property
    def row_bytes(self) -> int:
        """In all its layers."""
        return len(self.data) * int(self.data.shape[2] + self.scales.shape[2])

    def take(self, layers: slice, rows: Lines) -> "Block":
        return Block(self.dtype, self.data[layers, rows], self.scales[layers, rows])


class Contents(NamedTuple):
    """A sequence's rows in some layers, and their keys in those of the layers that have any."""

    rows: Packed
    keys: Packed | None

    @classmethod
    def empty(cls, sequence: Tracked, kv_format: Format, layers: list[int], n: int) -> "Contents":
        indexed = len(sequence.indexed(layers))
        return cls(
            empty_rows(kv_format, sequence.row_width, len(layers), n),
            empty_rows("fp8", INDEX_WIDTH, indexed, n) if indexed else None,
        )

    def reshaped(self, *shape: int) -> "Contents":
        """For those of one layer, with that axis or without."""
        keys = None if self.keys is None else replace(self.keys, shape=shape)
        return Contents(replace(self.rows, shape=shape), keys)

    def blocks(self, rows: Lines = ALL) -> list[Block]:
        return [Block.of(it).take(ALL, rows) for it in self if it is not None]


@dataclass(frozen=True, eq=False)
class Run:
    """A part's rows from `position` on. `blocks` has those, and then any keys.

    Writing it uses up to len(run) + 1 revisions. They rise, so that a late chunk is refused.
    """

    part: Part
    position: int
    blocks: list[Block]
    revision: int = 0
    epoch: int = 0

    @classmethod
    def to_read(cls, part: Part, layers: list[int], position: int, count: int) -> "Run":
        empty = Contents.empty(part.sequence, part.kv_format, layers, count)
        return cls(part, position, empty.blocks())

    def __len__(self) -> int:
        return int(self.blocks[0].data.shape[1])

    @property
    def row_bytes(self) -> int:
        return sum(block.row_bytes for block in self.blocks)

    @property
    def layout(self) -> list[tuple[int, int]]:
        """Runs share a call only if this is the same."""
        return [(block.dtype, len(block.data)) for block in self.blocks]

    def cut(self, first: int, count: int) -> "Run":
        blocks = [block.take(ALL, slice(first, first + count)) for block in self.blocks]
        position, revision = self.position + first, self.revision + first
        return Run(self.part, position, blocks, revision, self.epoch)

    def in_layer(self, index: int) -> "Run":
        return replace(self, blocks=[it.take(slice(index, index + 1), ALL) for it in self.blocks])

    def fields(self) -> dict[str, object]:
        return self.part.fields() | {"position": self.position}


async def write_runs(runs: list[Run], layers: list[int], chunk_bytes: int) -> None:
    """Even a run of no rows is sent, which cuts its layers on the server too."""
    for its_layers, chunk in _chunks(runs, layers, chunk_bytes):
        items = [run.fields() | {"revision": run.revision, "epoch": run.epoch} for run in chunk]
        inputs = dict(zip(("rows", "index_keys"), map(_joined, _by_kind(chunk)), strict=False))
        if len(chunk) == len(its_layers) == 1:
            method = "WriteKv"
            request = contract.request(method, layer=its_layers[0], **items[0])
        else:
            method, request = _batch("WriteKvBatch", chunk, items, its_layers)
        await _transfer(chunk[0].part, Transfer(method, request, inputs))


async def read_runs(runs: list[Run], layers: list[int], chunk_bytes: int) -> None:
    """Fills them in."""
    for its_layers, chunk in _chunks([run for run in runs if len(run)], layers, chunk_bytes):
        items = [run.fields() for run in chunk]
        if len(chunk) == len(its_layers) == 1:
            method, count = "ReadKv", len(chunk[0])
            request = contract.request(method, layer=its_layers[0], count=count, **items[0])
        else:
            method, request = _batch("ReadKvBatch", chunk, items, its_layers)
        rows, *keys = _by_kind(chunk)
        request.return_index_keys = bool(keys)
        sizes = {
            "data_to": sum(block.data.size for block in rows),
            "scales_to": sum(block.scales.size for block in rows),
        }
        transfer = Transfer(method, request, results=sizes)
        _fill(rows, *await _transfer(chunk[0].part, transfer))
        if keys:
            sent = transfer.reply.index_keys
            _fill(keys[0], np.frombuffer(sent.data, np.uint8), np.frombuffer(sent.scales, np.uint8))


async def _transfer(part: Part, transfer: Transfer) -> list[Array]:
    transfer.request.row_width = part.sequence.row_width
    return await part.server.transfer(transfer)


def _batch(
    method: str, chunk: list[Run], items: list[dict[str, object]], layers: list[int]
) -> tuple[str, Message]:
    counted = [item | {"count": len(run)} for item, run in zip(items, chunk, strict=True)]
    return method, contract.request(method, items=counted, layers=layers)


def _by_kind(chunk: list[Run]) -> list[tuple[Block, ...]]:
    """Every run's rows, and then every run's keys if they have any."""
    return list(zip(*(run.blocks for run in chunk), strict=True))


def _joined(blocks: tuple[Block, ...]) -> Packed:
    data, scales = _lines([it.data for it in blocks]), _lines([it.scales for it in blocks])
    return Packed(blocks[0].dtype, (len(data),), data, scales)


def _lines(arrays: list[Array]) -> Array:
    joined = arrays[0] if len(arrays) == 1 else np.concatenate(arrays, axis=1)
    layers, rows, width = joined.shape
    return joined.reshape(layers * rows, width)


def _fill(blocks: tuple[Block, ...], data: Array, scales: Array) -> None:
    """The reverse of `_joined`."""
    ends = np.cumsum([block.data.shape[1] for block in blocks])
    for arrays, result in (
        ([it.data for it in blocks], data),
        ([it.scales for it in blocks], scales),
    ):
        rows = result.reshape(len(arrays[0]), ends[-1], arrays[0].shape[2])
        for array, own in zip(arrays, np.split(rows, ends[:-1], axis=1), strict=True):
            array[:] = own


def _chunks(
    runs: list[Run], layers: list[int], chunk_bytes: int
) -> Iterator[tuple[list[int], list[Run]]]:
    """What each call carries."""
    if not runs:
        return
    server = runs[0].part.server
    if len(layers) > 1 and not server.has("batch_calls"):  # Such a server has no index keys.
        for index, layer in enumerate(layers):
            yield from _chunks([run.in_layer(index) for run in runs], [layer], chunk_bytes)
        return
    chunk: list[Run] = []
    room, most = chunk_bytes, server.max_batch_items
    for run in runs:
        first, row_bytes = 0, run.row_bytes
        while first < max(len(run), 1):
            if chunk and (room < row_bytes or len(chunk) == most or run.layout != chunk[0].layout):
                yield layers, chunk
                chunk, room = [], chunk_bytes
            count = max(1, room // row_bytes)
            chunk.append(run.cut(first, count))
            room -= len(chunk[-1]) * row_bytes
            first += count
    yield layers, chunk
