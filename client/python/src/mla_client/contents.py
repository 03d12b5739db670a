"""Writing, reading, reserving and fetching the rows of many sequences, in many layers."""

from collections.abc import Awaitable, Callable
from typing import Any

from . import rollback
from .errors import CacheFull, InvalidRequest, Mismatch, integer
from .indexer import require_keys
from .ledger import Ledger
from .resuming import repeated
from .rows import Contents, Run, read_runs, write_runs
from .tensors import Lines
from .tracking import Part, Tracked, require_distinct, require_open


@repeated
async def write(
    ledger: Ledger,
    sequences: list[Tracked],
    layers: list[int],
    contents: list[Contents],
    positions: list[Any],
) -> None:
    """Each of `contents` has the leading axes (layers, rows)."""
    require_distinct(sequences)
    with ledger.claim(sequences, _claimed(layers), changes=True):
        spans = []
        for sequence, own, position in zip(sequences, contents, positions, strict=True):
            start = _row_number(sequence, layers, "position", position, 0)
            end = start + own.rows.shape[-1]
            if end > start or own.keys is not None:
                _check_keys(sequence, layers, own)
            for layer in layers if end > start else ():
                sequence.require_no_tree(layer, start)
            spans.append((start, integer("position + len(rows)", end, 0, sequence.max_length)))

        def undo() -> None:
            for sequence, (start, _) in zip(sequences, spans, strict=True):
                sequence.cut(dict.fromkeys(layers, start))

        runs = []
        for sequence, own, (start, end) in zip(sequences, contents, spans, strict=True):
            # Readers follow only decodes. A cut makes the server refuse them these rows.
            ends_readers = sequence.may_have_readers and end > start
            if ends_readers or any(sequence.lengths[layer] > start for layer in layers):
                sequence.cut(dict.fromkeys(layers, start))
                sequence.may_have_readers &= not ends_readers
            stamps = (sequence.take_revisions(end - start + 1), sequence.epoch)
            for part in sequence.parts:
                offsets = sequence.stripes.offsets(part.index, start, end - start)
                runs.append(Run(part, part.length(start), own.blocks(offsets), *stamps))
        try:
            with ledger.undoing(undo):
                await _send(ledger, write_runs, runs, layers)
                for sequence, (_, end) in zip(sequences, spans, strict=True):
                    sequence.confirm(layers, end)
                for run in runs:
                    run.part.acknowledge(run.revision)
        except CacheFull:
            # The chunks that did arrive may hold every free page. Freeing them cuts all layers, so
            # it needs the claim on all.
            if _claimed(layers) is None:
                await rollback.cut_after_error(ledger, {it: it.lengths for it in sequences})
            raise


@repeated
async def read(
    ledger: Ledger,
    sequences: list[Tracked],
    layers: list[int],
    positions: list[Any],
    counts: list[Any],
) -> list[Contents]:
    """Each has the leading axes (layers, rows)."""
    with ledger.claim(sequences, _claimed(layers), changes=False):
        results, runs = [], []
        stripes: list[tuple[Run, Contents, Lines]] = []
        for sequence, position, count in zip(sequences, positions, counts, strict=True):
            start = _row_number(sequence, layers, "position", position, 0)
            count = _row_number(sequence, layers, "count", count, start)
            results.append(whole := Contents.empty(sequence, sequence.kv_format(), layers, count))
            if sequence.stripes.parts == 1:
                runs.append(Run(sequence.parts[0], start, whole.blocks()))
                continue
            for part in sequence.parts:
                first, end = part.length(start), part.length(start + count)
                runs.append(Run.to_read(part, layers, first, end - first))
                offsets = sequence.stripes.offsets(part.index, start, count)
                stripes.append((runs[-1], whole, offsets))
        await _send(ledger, read_runs, runs, layers)
        for run, whole, offsets in stripes:
            for target, own in zip(whole.blocks(), run.blocks, strict=True):
                target.data[:, offsets], target.scales[:, offsets] = own.data, own.scales
        return results


@repeated
async def reserve(ledger: Ledger, sequence: Tracked, tokens: int) -> None:
    with ledger.claim([sequence], None, changes=False):
        await ledger.each_part(
            sequence, lambda part: part.call("ReservePages", tokens=part.length(tokens))
        )
        sequence.reserved = tokens
        for part in sequence.parts:
            part.server.empty.discard(part.id)


@repeated
async def fetch(ledger: Ledger, sequences: list[Tracked]) -> None:
    """It claims nothing, so that the calls for which it prepares need not wait for it."""

    async def send(own: list[Part]) -> None:
        server = own[0].server
        for items in server.batches([part.fields() for part in own]):
            await server.call("FetchSequences", items=items)

    with ledger.fleet.operation():
        require_open(sequences)
        parts = [part for it in dict.fromkeys(sequences) for part in it.parts]
        parts = [part for part in parts if part.server.has("fetch_sequences")]
        try:
            await ledger.each_server(send, parts, lambda part: part)
        except Mismatch:
            if all(part in part.sequence.parts for part in parts):
                raise
            await fetch(ledger, sequences)  # One has moved meanwhile.


def _check_keys(sequence: Tracked, layers: list[int], own: Contents) -> None:
    require_keys("index_keys", sequence, layers, given=own.keys is not None)
    expected = (len(sequence.indexed(layers)), own.rows.shape[-1])
    if own.keys is not None and own.keys.shape != expected:
        raise InvalidRequest(
            f"index_keys has the leading axes {own.keys.shape} for sequence {sequence.id!r}, "
            f"expected {expected}: the layers that have keys, and the rows"
        )


def _claimed(layers: list[int]) -> int | None:
    return layers[0] if len(layers) == 1 else None


def _row_number(sequence: Tracked, layers: list[int], name: str, value: Any, start: int) -> int:
    """Checks a number of rows from `start` on. None stands for all that the layers hold."""
    held = {sequence.lengths[layer] for layer in layers}
    if value is not None:
        return integer(name, value, 0, min(held) - start)
    if len(held) > 1:
        raise InvalidRequest(
            f"the layers of sequence {sequence.id!r} hold {min(held)} to {max(held)} rows, "
            f"expected one length: choose `layers`, or give its {name}"
        )
    return held.pop() - start


async def _send(
    ledger: Ledger,
    carry: Callable[[list[Run], list[int], int], Awaitable[None]],
    runs: list[Run],
    layers: list[int],
) -> None:
    chunk_bytes = ledger.fleet.settings.chunk_bytes
    await ledger.each_server(lambda own: carry(own, layers, chunk_bytes), runs, lambda it: it.part)
