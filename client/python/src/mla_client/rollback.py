"""Dropping rows: truncations, the rejected tokens of drafts, and failed steps.

The client's lengths are cut before any call is made, so a cut holds whatever becomes of the call.
"""

import bisect
import operator
from contextlib import suppress
from typing import Any, cast

from .errors import InvalidRequest, MlaError, Resumed, integer, lists_numbers
from .ledger import Ledger
from .resuming import repeated
from .server import RELEASE_RETRY_SECONDS, Fields
from .tracking import Draft, Part, Tracked, loss_of, require_distinct, require_open


@repeated
async def truncate(ledger: Ledger, sequences: list[Tracked], lengths: list[Any]) -> None:
    """Each of `lengths` is one for all layers, or has one for each."""
    require_distinct(sequences)
    cuts = [_by_layer(*pair) for pair in zip(sequences, lengths, strict=True)]
    with ledger.claim(sequences, None, changes=True, only_cuts=True):
        await ledger.each_server(_send_truncations, _cut(sequences, cuts), operator.itemgetter(0))
        require_open([sequence for sequence in sequences if sequence.is_short])


async def undo(ledger: Ledger, before: dict[Tracked, list[int]]) -> None:
    """Ends a step that has failed."""
    for sequence in before:
        if sequence.is_reader:  # It cannot tell whether its writer's step has failed too.
            ledger.end(sequence, "ended by a failed step")
    still_open = [sequence for sequence in before if sequence.state == "open"]
    with ledger.claim(still_open, None, changes=True, only_cuts=True):
        await cut_after_error(ledger, before)


async def cut_after_error(ledger: Ledger, lengths: dict[Tracked, list[int]]) -> None:
    """Neither waits long for a server nor reports one's failure. All layers must be claimed."""
    sequences = [sequence for sequence in lengths if sequence.state == "open"]
    items = _cut(sequences, [dict(enumerate(lengths[sequence])) for sequence in sequences])
    for sequence in sequences:
        sequence.end_waiting_readers()
    with suppress(MlaError):
        await ledger.each_server(
            lambda own: _send_truncations(own, RELEASE_RETRY_SECONDS), items, operator.itemgetter(0)
        )


async def keep(
    ledger: Ledger, sequences: list[Tracked], paths: list[list[int]], layers: list[int]
) -> None:
    """It cannot be repeated, since a failure drops the drafts."""
    try:
        await _keep(ledger, sequences, paths, layers)
    except Resumed:
        if behind := [sequence for sequence in sequences if sequence.restored]:
            raise loss_of(behind) from None
        raise


async def _keep(
    ledger: Ledger, sequences: list[Tracked], paths: list[list[int]], layers: list[int]
) -> None:
    require_distinct(sequences)
    with ledger.claim(sequences, None, changes=True):
        drafts = [
            _check_path(f"paths[{index}]", sequence, path, layers)
            for index, (sequence, path) in enumerate(zip(sequences, paths, strict=True))
        ]
        moves: list[tuple[Part, Fields]] = []
        cuts: dict[Tracked, dict[int, int]] = {}
        after: dict[Tracked, dict[int, int]] = {}
        for sequence, path, draft in zip(sequences, paths, drafts, strict=True):
            for layer in layers:
                if sequence.lengths[layer] > draft.position:
                    sequence.drafts.pop(layer, None)
            if len(path) == len(draft.parents):
                continue
            kept = {layer: _kept(sequence.lengths[layer], draft.position, path) for layer in layers}
            part = sequence.parts[0]
            # Only a chain can be longer than a tree's limit, spread, or on an older server.
            if draft.is_chain and not (
                part.server.has("keep_paths")
                and len(sequence.parts) == 1
                and len(draft.parents) <= part.server.info.limits.max_tree_tokens
            ):
                cuts[sequence] = kept
                continue
            after[sequence] = kept
            sequence.cut(dict.fromkeys(layers, draft.position))
            moves.append((part, _stamped(part) | {"position": draft.position, "path": path}))

        def drop_the_drafts() -> None:
            for sequence, draft in zip(sequences, drafts, strict=True):
                sequence.cut(dict.fromkeys(layers, draft.position))

        async def send_moves(own: list[tuple[Part, Fields]]) -> None:
            server = own[0][0].server
            for group in server.batches([fields for _, fields in own]):
                await server.call("KeepPaths", items=group, layers=layers)
            for part, fields in own:
                part.acknowledge(cast(int, fields["revision"]))

        with ledger.undoing(drop_the_drafts):
            truncations = _cut(list(cuts), list(cuts.values()))
            await ledger.each_server(send_moves, moves, operator.itemgetter(0))
            await ledger.each_server(_send_truncations, truncations, operator.itemgetter(0))
            for sequence, kept in after.items():
                for layer, length in kept.items():
                    sequence.lengths[layer] = length


def _by_layer(sequence: Tracked, length: Any) -> dict[int, int]:
    layers = len(sequence.lengths)
    if not lists_numbers("length", length):
        return dict.fromkeys(range(layers), integer("length", length, 0, sequence.max_length))
    lengths = [integer("length", each, 0, sequence.max_length) for each in length]
    if len(lengths) != layers:
        raise InvalidRequest(f"length has {len(lengths)} entries, expected {layers}")
    return dict(enumerate(lengths))


def _check_path(name: str, sequence: Tracked, path: list[int], layers: list[int]) -> Draft:
    longest = max(sequence.lengths[layer] for layer in layers)
    held = {layer: draft for layer in layers if (draft := sequence.draft_ending(layer))}
    draft = next((it for it in held.values() if it.end == longest), None)
    if draft is None:
        raise InvalidRequest(
            f"sequence {sequence.id!r} does not end with a draft: decode it with parents first, "
            "and leave out of `layers` any that has gone further"
        )
    for layer, other in held.items():
        if other != draft and _disagree(draft, other):
            raise InvalidRequest(
                f"sequence {sequence.id!r} has another draft in layer {layer}, "
                "expected `layers` to name only those that hold the same one"
            )
    for parent, token in zip([-1, *path], path, strict=False):
        if not 0 <= token < len(draft.parents) or draft.parents[token] != parent:
            raise InvalidRequest(
                f"{name} is {path}, expected a path from a root down parents {list(draft.parents)}"
            )
    return draft


def _disagree(one: Draft, other: Draft) -> bool:
    """Whether they give one row different parents."""
    ones = one.parent_rows()
    return any(ones.get(row, parent) != parent for row, parent in other.parent_rows().items())


def _kept(held: int, position: int, path: list[int]) -> int:
    """A layer that is behind keeps as much of the path as it holds."""
    return held if held <= position else position + bisect.bisect_left(path, held - position)


def _stamped(part: Part) -> Fields:
    sequence = part.sequence
    return part.fields() | {"revision": sequence.take_revisions(), "epoch": sequence.epoch}


def _cut(sequences: list[Tracked], cuts: list[dict[int, int]]) -> list[tuple[Part, Fields]]:
    """Returns the truncations that make the servers agree."""
    items = []
    for sequence, cut in zip(sequences, cuts, strict=True):
        sequence.cut(cut)
        longest = max(sequence.lengths)
        for part in sequence.parts:
            lengths: Fields = {"length": part.length(longest)}
            if min(sequence.lengths) < longest and part.server.has("batch_calls"):
                lengths = {"layer_lengths": [part.length(each) for each in sequence.lengths]}
            items.append((part, _stamped(part) | lengths))
    return items


async def _send_truncations(items: list[tuple[Part, Fields]], seconds: float | None = None) -> None:
    server = items[0][0].server
    for group in server.batches([fields for _, fields in items]):
        await server.call_for_each("TruncateSequence", group, seconds)
