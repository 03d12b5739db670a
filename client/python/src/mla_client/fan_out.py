"""Deals a batch to the servers that hold its sequences, and puts the answers back in order."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from . import contract
from .attention import Attention, merge_stacked
from .batch import PRECISIONS, Arithmetic, Batch
from .connection import Transfer
from .contract import ENUMS, Message
from .errors import InvalidRequest
from .ledger import Ledger
from .runtime import near_tensors
from .server import Server, log
from .tensors import BF16, LATENT_VALUES, Array, any_on_device, pack_positions
from .tracking import Part, Tracked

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
        stripes = part.sequence.stripes
        first, end = batch.starts[index : index + 2]
        count = end - first
        item = self.request.items.add(sequence_id=part.id, owner=part.owner, query_tokens=count)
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
            # The server's length is sure to match ours only after a write, so name the rows.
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
        dtype = np.dtype(np.float32) if self.request.output_dtype else BF16
        results = {"output_to": heads * LATENT_VALUES * dtype.itemsize, "lse_to": heads * 4}
        output, lse = await self.server.transfer(Transfer("Decode", self.request, inputs, results))
        return Attention(output.view(dtype).reshape(*shape, -1), lse.view("f4").reshape(shape))


async def decode(
    ledger: Ledger, sequences: list[Tracked], layer: int, batch: Batch, arithmetic: Arithmetic
) -> Attention[Any]:
    """No sequence's length moves until the whole answer is ready."""
    writes = batch.new_rows is not None
    if writes and len(set(sequences)) < len(sequences):
        raise InvalidRequest("a sequence appears twice, expected once when there are new_rows")
    runtime = ledger.fleet.runtime
    with ledger.claim(sequences, layer, changes=writes):
        shards = max(sequence.stripes.parts for sequence in sequences)
        before = [sequence.lengths[layer] for sequence in sequences]
        calls, lengths = _plan(sequences, layer, batch, arithmetic, shards)
        answers = await ledger.run(lambda call: call.send(batch), calls, lambda call: call.parts)
        joined = _join(calls, answers, batch, shards)
        answer = await near_tensors(
            runtime,
            any_on_device(batch.given_query),
            lambda: batch.like_query(joined, float32=arithmetic.float32_output),
        )

        def undo() -> None:
            for sequence, length in zip(sequences, before, strict=True):
                sequence.cut(layer, length)

        if writes:
            for sequence, length in zip(sequences, lengths, strict=True):
                sequence.confirm(layer, length)
            runtime.undo_if_unseen(undo)
        return answer


def _request(
    server: Server, layer: int, heads: int, arithmetic: Arithmetic, shards: int
) -> Message:
    """A Decode with no items yet. It asks for nothing that an older server would ignore."""
    if arithmetic.precision == "bf16" and not server.has("precision_bf16"):
        raise InvalidRequest(f"precision is 'bf16', but {server.address} is too old for it")
    request = contract.request(
        "Decode",
        layer=layer,
        heads=heads,
        softmax_scale=arithmetic.softmax_scale,
        precision=PRECISIONS[arithmetic.precision],
        return_lse=True,
    )
    # Parts that cancel one another in a merge would magnify the error of rounding them to bf16.
    if arithmetic.float32_output or shards > 1:
        if server.has("f32_output"):
            request.output_dtype = ENUMS["DTYPE_F32"]
        elif arithmetic.float32_output:
            raise InvalidRequest(f"output_dtype is float32, but {server.address} is too old for it")
        elif not server.has_warned_of_bf16:
            server.has_warned_of_bf16 = True
            log.warning(
                "%s is too old for float32 outputs: spread sequences may pass the accuracy bound",
                server.address,
            )
    return request


def _join(
    calls: list[Call], answers: list[Attention[Array]], batch: Batch, shards: int
) -> Attention[Array]:
    if len(calls) == 1 and shards == 1:
        return answers[0]
    shape = (shards, batch.starts[-1], batch.heads)
    outputs = np.zeros(
        (*shape, LATENT_VALUES), answers[0].output.dtype if shards == 1 else np.float32
    )
    lses = np.full(shape, -np.inf, np.float32)
    for call, answer in zip(calls, answers, strict=True):
        outputs[call.shards, call.tokens], lses[call.shards, call.tokens] = answer
    return Attention(outputs[0], lses[0]) if shards == 1 else merge_stacked(outputs, lses)


def _plan(
    sequences: list[Tracked], layer: int, batch: Batch, arithmetic: Arithmetic, shards: int
) -> tuple[list[Call], list[int]]:
    """Returns the calls, and each sequence's length after them."""
    # A token's share of the request or of the reply, whichever is larger.
    value_bytes = 4 if arithmetic.float32_output or shards > 1 else 2
    token_bytes = batch.heads * max(batch.query.line_bytes, LATENT_VALUES * value_bytes + 4)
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
                request = _request(part.server, layer, batch.heads, arithmetic, shards)
                calls.append(Call(part.server, request))
            calls[-1].add(batch, index, part, position, revision)
            calls[-1].bytes += item_bytes
    return [call for calls in by_server.values() for call in calls], lengths
