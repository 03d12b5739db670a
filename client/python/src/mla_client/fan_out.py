"""Deals a batch to the servers that hold its sequences, and puts the answers back in order."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from . import contract
from .attention import Attention, merge_stacked
from .batch import Batch
from .connection import Transfer
from .contract import Message
from .errors import InvalidRequest
from .ledger import Ledger
from .server import Server
from .tensors import BF16, LATENT_VALUES, Array, pack_positions
from .tracking import Part, Tracked, claim

ITEM_BYTES = 512  # More than an item's own fields take.


@dataclass
class Call:
    """One Decode."""

    server: Server
    request: Message
    parts: list[Part] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)  # The batch's tokens that it answers.
    shards: list[int] = field(default_factory=list)  # For each of those, from which part.
    rows: list[int] = field(default_factory=list)  # The batch's new rows that it writes.
    listed: list[Array] = field(default_factory=list)
    bytes: int = 0

    def fits(self, more_bytes: int) -> bool:
        limits = self.server.info.limits
        room = limits.max_message_bytes - ITEM_BYTES
        return len(self.parts) < limits.max_items and self.bytes + more_bytes <= room

    def add(self, batch: Batch, index: int, part: Part, position: int, revision: int) -> None:
        """Adds the share of the batch's sequence `index`, which has `position` rows so far."""
        stripes = part.owner.stripes
        first, end = batch.starts[index : index + 2]
        count = end - first
        item = self.request.items.add(sequence_id=part.id, query_tokens=count)
        self.parts.append(part)
        self.tokens += range(first, end)
        self.shards += [part.index] * count
        length = position
        if batch.new_rows is not None:
            length += count
            own = stripes.offsets(part.index, position, count)
            self.rows += range(first, end) if isinstance(own, slice) else (first + own).tolist()
            item.position, item.revision = part.length(position), revision
            item.new_rows = part.length(length) - item.position
        if batch.listed_rows is not None:
            if self.server.info.limits.max_listed_rows == 0:  # It would answer over every row.
                raise InvalidRequest(
                    f"listed_rows is given, but {self.server.address} has no sparse attention"
                )
            item.listed_rows = batch.listed_rows.shape[1]
            listed = batch.listed_rows[first:end].astype(np.int64)
            self.listed.append(stripes.positions(part.index, listed))
        elif batch.visible_rows is not None:
            item.visible_rows.extend(map(part.length, batch.visible_rows[first:end].tolist()))
        elif batch.new_rows is None or stripes.parts > 1:
            # Only a write makes the server's length ours. It may hold more rows, or fewer.
            causal = range(length - count + 1, length + 1)
            item.visible_rows.extend(part.length(max(visible, 0)) for visible in causal)

    async def send(self, batch: Batch) -> Attention[Array]:
        shape = (len(self.tokens), batch.heads)
        everything = list(range(batch.starts[-1]))
        inputs = {"query": batch.query}
        if self.tokens != everything:
            lines = np.add.outer(np.multiply(self.tokens, batch.heads), np.arange(batch.heads))
            inputs["query"] = batch.query.take(lines.reshape(-1))
        if batch.new_rows is not None and self.rows:
            all_rows = self.rows == everything
            inputs["new_rows"] = batch.new_rows.take(
                slice(None) if all_rows else np.array(self.rows)
            )
        if self.listed:
            inputs["listed_rows"] = pack_positions(np.concatenate(self.listed))
        heads = shape[0] * shape[1]
        results = {"output_to": heads * LATENT_VALUES * 2, "lse_to": heads * 4}
        output, lse = await self.server.transfer(Transfer("Decode", self.request, inputs, results))
        return Attention(output.view(BF16).reshape(*shape, -1), lse.view("f4").reshape(shape))


async def decode(
    ledger: Ledger, sequences: list[Tracked], layer: int, batch: Batch, **fields: object
) -> Attention[Any]:
    """No sequence's length moves until the whole answer is ready."""
    writes = batch.new_rows is not None
    if writes and len(set(sequences)) < len(sequences):
        raise InvalidRequest("a sequence appears twice, expected once when there are new_rows")
    with claim(sequences, layer, changes=writes):
        calls, lengths = _plan(sequences, layer, batch, fields)
        answers = await ledger.run(lambda call: call.send(batch), calls, lambda call: call.parts)
        shards = max(sequence.stripes.parts for sequence in sequences)
        answer = batch.like_query(_join(calls, answers, batch, shards))
        if writes:
            for sequence, length in zip(sequences, lengths, strict=True):
                sequence.confirm(layer, length)
        return answer


def _join(
    calls: list[Call], answers: list[Attention[Array]], batch: Batch, shards: int
) -> Attention[Array]:
    if len(calls) == 1 and shards == 1:
        return answers[0]
    shape = (shards, batch.starts[-1], batch.heads)
    outputs = np.zeros((*shape, LATENT_VALUES), BF16 if shards == 1 else np.float32)
    lses = np.full(shape, -np.inf, np.float32)
    for call, answer in zip(calls, answers, strict=True):
        outputs[call.shards, call.tokens], lses[call.shards, call.tokens] = answer
    return Attention(outputs[0], lses[0]) if shards == 1 else merge_stacked(outputs, lses)


def _plan(
    sequences: list[Tracked], layer: int, batch: Batch, fields: dict[str, object]
) -> tuple[list[Call], list[int]]:
    """Returns the calls, and each sequence's length after them."""
    # A token's share of the request or of the reply, whichever is larger.
    token_bytes = batch.heads * max(batch.query.line_bytes, LATENT_VALUES * 2 + 4)
    token_bytes += 0 if batch.new_rows is None else batch.new_rows.line_bytes
    token_bytes += 0 if batch.listed_rows is None else batch.listed_rows.shape[1] * 4
    by_server: dict[Server, list[Call]] = {}
    lengths = []
    for index, sequence in enumerate(sequences):
        count = batch.starts[index + 1] - batch.starts[index]
        position = sequence.lengths[layer]
        lengths.append(position if batch.new_rows is None else position + count)
        batch.check_rows_exist(index, lengths[-1])
        revision = 0 if batch.new_rows is None else sequence.take_revisions()
        item_bytes = ITEM_BYTES + count * token_bytes
        for part in sequence.parts:
            calls = by_server.setdefault(part.server, [])
            if not calls or not calls[-1].fits(item_bytes):
                request = contract.request(
                    "Decode", layer=layer, heads=batch.heads, return_lse=True, **fields
                )
                calls.append(Call(part.server, request))
            calls[-1].add(batch, index, part, position, revision)
            calls[-1].bytes += item_bytes
    return [call for calls in by_server.values() for call in calls], lengths
