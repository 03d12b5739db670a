"""Checks the arguments of the calls that take many sequences."""

from typing import Any

from .errors import InvalidRequest, integer, is_list, lists_numbers, text
from .indexer import pack_keys
from .ledger import Ledger
from .prefixes import Prompt
from .rows import Contents
from .sequence import SequenceHandle
from .tensors import pack, row_width_of, to_integers
from .tracking import Tracked

MAX_CREATED = 1 << 20


def own(ledger: Ledger, sequences: Any, *, or_readers: bool = False) -> list[Tracked]:
    tracked: list[Tracked] = []
    for handle in listed("sequences", sequences):
        if not isinstance(handle, SequenceHandle) or handle._ledger is not ledger:
            raise InvalidRequest(f"sequences[{len(tracked)}] is {handle!r}, expected this client's")
        if not or_readers and handle._tracked.is_reader:
            raise InvalidRequest(f"sequences[{len(tracked)}] is a reader, which can only decode")
        tracked.append(handle._tracked)
    return tracked


def listed(name: str, values: Any) -> list[Any]:
    if not is_list(values):
        raise InvalidRequest(f"{name} is {values!r:.80}, expected a list of them")
    return list(values)


def in_order(name: str, values: Any) -> list[Any]:
    """For entries that belong to sequences or layers by their places."""
    if isinstance(values, set | frozenset) and len(values) > 1:
        raise InvalidRequest(f"{name} is a set, which has no order; expected a list")
    return listed(name, values)


def each(name: str, values: Any, sequences: list[Tracked]) -> list[Any]:
    if len(entries := in_order(name, values)) != len(sequences):
        raise InvalidRequest(
            f"{name} has {len(entries)} entries, expected {len(sequences)}, one a sequence"
        )
    return entries


def one_or_each(name: str, value: Any, sequences: list[Tracked]) -> list[Any]:
    return each(name, value, sequences) if lists_numbers(name, value) else [value] * len(sequences)


def ids(value: Any) -> list[str | None]:
    if is_list(value):
        return [text("sequence_id", it) for it in in_order("ids", value)]
    return [None] * integer("ids", value, 0, MAX_CREATED)


def prompts(values: list[Any], count: int, namespace: str) -> list[Prompt]:
    if len(values) != count:
        raise InvalidRequest(f"tokens has {len(values)} entries, expected {count}, one a sequence")
    return [Prompt(f"tokens[{n}]", it, namespace) for n, it in enumerate(values)]


def layers(value: Any, sequences: list[Tracked]) -> list[int]:
    counts = {len(sequence.lengths) for sequence in sequences}
    if not counts:
        return []
    if value is None and len(counts) > 1:
        raise InvalidRequest(
            f"the sequences have {min(counts)} to {max(counts)} layers: choose some"
        )
    if value is None:
        return list(range(counts.pop()))
    chosen = [integer("layer", it, 0, min(counts) - 1) for it in in_order("layers", value)]
    if not chosen or len(set(chosen)) < len(chosen):
        raise InvalidRequest(f"layers is {chosen}, expected at least one, and each once")
    return chosen


def row_width(sequences: list[Tracked], query: Any) -> int:
    widths = {sequence.row_width for sequence in sequences} or {row_width_of(query)}
    if len(widths) > 1:
        raise InvalidRequest(f"the sequences have rows of {sorted(widths)}, expected one width")
    return widths.pop()


def contents(rows: Any, keys: Any, sequences: list[Tracked], layer_count: int) -> list[Contents]:
    own_keys = [None] * len(sequences) if keys is None else each("index_keys", keys, sequences)
    checked = []
    for index, own in enumerate(each("rows", rows, sequences)):
        packed = pack(f"rows[{index}]", own, sequences[index].row_width)
        if packed.shape[:-1] != (layer_count,):
            raise InvalidRequest(
                f"rows[{index}] has the leading axes {packed.shape}, expected ({layer_count}, n)"
            )
        checked.append(Contents(packed, pack_keys(f"index_keys[{index}]", own_keys[index], own)))
    return checked


def paths(values: Any, sequences: list[Tracked]) -> list[list[int]]:
    entries = each("paths", values, sequences)
    arrays = [to_integers(f"paths[{n}]", it) for n, it in enumerate(entries)]
    for index, array in enumerate(arrays):
        if array.ndim != 1:
            raise InvalidRequest(f"paths[{index}] has shape {array.shape}, expected one axis")
    return [array.tolist() for array in arrays]
