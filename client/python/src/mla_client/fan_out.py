"""Sends a batch to its servers, and puts the answers back in order."""

from contextlib import nullcontext
from typing import Any, cast

import numpy as np

from . import contract, gpu, readers
from .attention import Attention, merge_stacked
from .batch import Arithmetic, Batch
from .errors import MlaError
from .ledger import Ledger
from .plan import Call, Plan
from .resuming import repeated
from .runtime import near_tensors
from .shared import Pool
from .tensors import BF16, Array, any_on_device, pack_positions
from .tracking import Part, Tracked
from .transfer import Transfer

Answer = tuple[Call, Attention[Array]]


@repeated
async def decode(
    ledger: Ledger, sequences: list[Tracked], layer: int, batch: Batch, arithmetic: Arithmetic
) -> Attention[Any]:
    """No sequence's length moves until the whole answer is ready."""
    writes = batch.new_rows is not None
    runtime, pool = ledger.fleet.runtime, ledger.pool

    async def send(calls: "list[Call]") -> "list[Answer]":
        return [(call, await _send(call, layer, batch, pool)) for call in calls]

    def convert() -> "Attention[Any]":
        gpu.pin_for(batch.example, pool, joined.output)
        return batch.like_query(joined, float32=arithmetic.float32_output)

    def undo() -> None:
        for sequence, position in zip(sequences, plan.positions, strict=True):
            sequence.cut({layer: position})

    with ledger.claim(sequences, layer, changes=writes):
        plan = Plan.of(sequences, layer, batch, arithmetic)
        if not writes:
            await readers.announce(ledger, sequences, layer)
        try:
            with ledger.undoing(undo) if writes else nullcontext():
                by_server = await ledger.run(send, plan.calls, _parts)
                joined = _join([it for answers in by_server for it in answers], batch, plan.shards)
                answer = await near_tensors(runtime, any_on_device(batch.example), convert)
                if writes:
                    plan.confirm(layer)
        except MlaError:
            if writes:  # A server may have stored the rows, and would serve them to readers.
                await readers.announce(ledger, sequences, layer)
                for sequence in sequences:
                    sequence.end_waiting_readers()
            raise
        return answer


def _parts(calls: list[Call]) -> list[Part]:
    return [part for call in calls for part in call.parts]


async def _send(call: Call, layer: int, batch: Batch, pool: Pool) -> Attention[Array]:
    request = contract.request("Decode", layer=layer)
    if batch.sinks is not None and not call.is_merged:
        request.sinks.extend(batch.sinks.tolist())
    inputs = {"query": batch.query.take(call.tokens, batch.heads)}
    if batch.new_rows is not None and call.rows is not None:
        inputs["new_rows"] = batch.new_rows.take(call.rows)
        if batch.new_keys is not None:
            inputs["new_index_keys"] = batch.new_keys.take(call.rows)
    if batch.listed_rows is not None:
        inputs["listed_rows"] = pack_positions(call.listed_rows(batch.listed_rows))
    heads, shape = len(inputs["query"]), (len(call.shards), batch.heads)
    dtype = np.dtype(np.float32) if call.request.output_dtype else BF16
    results = {"output_to": heads * batch.value_width * dtype.itemsize, "lse_to": heads * 4}
    if (choice := batch.choice) is not None:
        inputs |= choice.inputs(call.tokens)
        if choice.return_rows:
            results["index.rows_to"] = shape[0] * choice.top_k * 4
    transfer = Transfer("Decode", request, inputs, results, pool, call.serialised)
    output, lse, *chosen = await call.server.transfer(transfer)
    answer = Attention(output.view(dtype).reshape(*shape, -1), lse.view("f4").reshape(shape))
    if chosen:
        answer.chosen_rows = chosen[0].view("i4").reshape(shape[0], -1)
    return answer


def _join(answers: list[Answer], batch: Batch, shards: int) -> Attention[Array]:
    if len(answers) == 1 and shards == 1:
        return answers[0][1]
    # Spread sequences' sinks are one more shard, with no output, so that they count once.
    sinks = batch.sinks if shards > 1 else None
    shape = (shards + (sinks is not None), sum(batch.counts), batch.heads)
    dtype = answers[0][1].output.dtype if answers and shards == 1 else np.float32
    outputs = np.zeros((*shape, batch.value_width), dtype)
    lses = np.full(shape, -np.inf, np.float32)
    if sinks is not None:
        lses[-1] = sinks
    tokens = np.arange(shape[1])
    for call, answer in answers:
        places = (call.shards, tokens[call.tokens])
        outputs[places], lses[places] = answer
    joined = Attention(outputs[0], lses[0]) if shards == 1 else merge_stacked(outputs, lses)
    for call, answer in answers:
        if shards > 1 and not call.is_merged:  # Its server has counted the sinks.
            joined.output[call.tokens], joined.lse[call.tokens] = answer
    if batch.choice is not None and batch.choice.return_rows:
        joined.chosen_rows = chosen = np.empty((shape[1], batch.choice.top_k), np.int32)
        for call, answer in answers:
            chosen[call.tokens] = cast(Array, answer.chosen_rows)
    return joined
