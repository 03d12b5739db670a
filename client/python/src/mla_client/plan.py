"""Deals a batch to the servers that hold its sequences.

A token is a decode in each layer, and those differ only in their tensors. So a plan holds all that
depends on the sequences, and serves every layer of the token.
"""

import itertools
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from . import contract
from .batch import PRECISIONS, Arithmetic, Batch
from .contract import ENUMS, Message
from .errors import InvalidRequest
from .indexer import require_keys
from .server import Server, log
from .tensors import Array, Lines, as_lines
from .tracking import Draft, Part, Tracked, require_distinct

ITEM_BYTES = 512  # More than an item's own fields take, apart from those for each token.
# A call's tensors, each way. Far below the servers' limit on a message, since they also bound the
# bytes that all callers are sending at once.
CALL_BYTES = 64 << 20
READER_S_SHARE_OF_TIMEOUT = 0.9  # The rest is for hearing that its rows have not come.


class Item(NamedTuple):
    """Some of one sequence's tokens, as one of its parts is to answer them."""

    part: Part
    tokens: range  # In the batch.
    all_tokens: range  # The sequence's. Its first item writes the rows of them all.
    position: int  # The sequence's rows before the call.
    revision: int


class Route(NamedTuple):
    """Items may share a call only if this is the same."""

    server: Server
    is_merged: bool  # Whether it asks for results that suit a merge.

    @classmethod
    def of(cls, part: Part, shards: int) -> "Route":
        """A batch-invariant server's whole sequences are answered as if none were spread."""
        is_alone = part.sequence.stripes.parts == 1 and part.server.info.batch_invariant
        return cls(part.server, shards > 1 and not is_alone)


@dataclass
class Call:
    """One Decode, without its layer and its tensors."""

    server: Server
    is_merged: bool  # As in its Route.
    request: Message
    serialised: bytes = field(init=False)  # The request, from `finish` on.
    items: list[Item] = field(default_factory=list)
    bytes: int = 0
    # These are set by `finish`.
    parts: list[Part] = field(init=False)
    tokens: Lines = field(init=False)  # The batch's tokens that it answers.
    shards: Array = field(init=False)  # For each of those, from which part.
    rows: Lines | None = field(init=False)  # The batch's new rows that it writes.

    def fits(self, more_bytes: int) -> bool:
        limits = self.server.info.limits
        return len(self.items) < limits.max_items and self.bytes + more_bytes <= _room(self.server)

    def finish(self, batch: Batch) -> None:
        rows: list[int] = []
        for item in self.items:
            rows += self._describe(batch, item)
        self.serialised = self.request.SerializeToString()
        self.parts = [item.part for item in self.items]
        self.tokens = as_lines([token for item in self.items for token in item.tokens])
        self.shards = np.array([item.part.index for item in self.items for _ in item.tokens])
        self.rows = as_lines(rows) if rows else None

    def listed_rows(self, listed: Array) -> Array:
        """Its share of the batch's lists, as its parts number their rows."""
        if all(part.sequence.stripes.parts == 1 for part in self.parts):
            return listed[self.tokens]
        return np.concatenate(
            [
                part.sequence.stripes.positions(part.index, listed[tokens].astype(np.int64))
                for part, tokens, *_ in self.items
            ]
        )

    def _describe(self, batch: Batch, item: Item) -> range | list[int]:
        """Adds the item to the request. Returns the batch's new rows that it writes."""
        part, tokens, all_tokens, position, revision = item
        sequence, stripes = part.sequence, part.sequence.stripes
        message = self.request.items.add(
            sequence_id=part.id, owner=part.owner, query_tokens=len(tokens)
        )
        length = position if batch.new_rows is None else position + len(all_tokens)
        writes = batch.new_rows is not None and tokens.start == all_tokens.start
        draft = None if batch.parents is None else _draft(batch.parents, all_tokens, position)
        tree = None if draft is None or draft.is_chain else draft
        if tree is not None:
            _require_trees(part, tree, len(tokens))
        if batch.choice is not None and stripes.parts > 1:
            raise InvalidRequest(
                f"index is given, but sequence {sequence.id!r} is spread, "
                "so no server has all the rows to choose from"
            )
        if batch.listed_rows is not None:  # The lists stand for any tree, which `keep` still needs.
            if self.server.info.limits.max_listed_rows == 0:  # It would answer over every row.
                raise InvalidRequest(
                    f"listed_rows is given, but {self.server.address} has no sparse attention"
                )
            message.listed_rows = batch.listed_rows.shape[1]
        elif tree is not None:
            message.parents.extend(tree.parents)
        elif batch.visible_rows is not None:
            message.visible_rows.extend(map(part.length, batch.visible_rows[tokens].tolist()))
        elif not writes or stripes.parts > 1 or tokens != all_tokens:
            # The server's length is sure to match ours only after a write, so name the rows.
            last = length - all_tokens.stop + 1
            message.visible_rows.extend(part.length(max(last + token, 0)) for token in tokens)
        if sequence.is_reader:
            message.wait_for_length, message.epoch = length, sequence.epoch
            self.request.max_wait_seconds = READER_S_SHARE_OF_TIMEOUT * self.server.timeout_seconds
        if sequence.is_reader or not writes:
            return []
        message.position, message.revision = part.length(position), revision
        message.epoch = sequence.epoch
        message.new_rows = part.length(length) - message.position
        own = stripes.offsets(part.index, position, len(all_tokens))
        return all_tokens if isinstance(own, slice) else list((all_tokens.start + own).tolist())


class Plan:
    """`calls` has a list for each route, to be sent in order."""

    def __init__(
        self, sequences: list[Tracked], layer: int, batch: Batch, arithmetic: Arithmetic
    ) -> None:
        self._writes = batch.new_rows is not None
        if self._writes:
            require_distinct(sequences)
            if len({sequence.is_reader for sequence in sequences}) > 1:
                raise InvalidRequest("sequences mixes readers with others, expected one kind")
        self._key = (sequences, batch.outline(), arithmetic)
        self._layers = {layer}
        self.positions = [sequence.lengths[layer] for sequence in sequences]
        self.lengths = self.positions  # After the calls.
        if self._writes:
            self.lengths = [sum(it) for it in zip(self.positions, batch.counts, strict=True)]
        batch.check_rows_exist(self.lengths)
        ends = itertools.accumulate(batch.counts)
        self._tokens = [range(end - n, end) for end, n in zip(ends, batch.counts, strict=True)]
        self._drafts: list[tuple[Tracked, Draft]] = []
        if batch.parents is not None:
            for index, sequence in enumerate(sequences):
                draft = _draft(batch.parents, self._tokens[index], self.positions[index])
                _check_parents(index, draft)
                self._drafts.append((sequence, draft))
        self._revisions = [it.take_revisions() if self._writes else it.revision for it in sequences]
        self.shards = max((sequence.stripes.parts for sequence in sequences), default=1)
        self.calls = self._deal(sequences, batch, arithmetic)
        self._is_acknowledged = False

    @classmethod
    def of(
        cls, sequences: list[Tracked], layer: int, batch: Batch, arithmetic: Arithmetic
    ) -> "Plan":
        """The last layer's plan if it still holds, or a new one. The layer must be claimed."""
        if sequences and (sequences[0].index_layers or batch.new_keys or batch.choice):
            _check_indexing(sequences[0], layer, batch)
        if batch.parents is not None or (batch.visible_rows is None and batch.listed_rows is None):
            for sequence in sequences:
                if layer in sequence.drafts:
                    sequence.require_no_tree(layer)
        plan = sequences[0].plan if sequences else None
        if isinstance(plan, Plan) and plan._take(sequences, layer, batch, arithmetic):
            return plan
        plan = cls(sequences, layer, batch, arithmetic)
        if sequences:
            sequences[0].plan = plan
        return plan

    def confirm(self, layer: int) -> None:
        """The calls have written the layer."""
        for sequence, length in zip(self._key[0], self.lengths, strict=True):
            sequence.lengths[layer] = length
        for sequence, draft in self._drafts:
            sequence.drafts[layer] = draft
        if not self._is_acknowledged:  # The other layers have the same revisions.
            self._is_acknowledged = True
            for call in itertools.chain(*self.calls):
                for item, sent in zip(call.items, call.request.items, strict=True):
                    if sent.new_rows:
                        item.part.acknowledge(item.revision)
        for calls in self.calls:
            if empty := calls[0].server.empty:
                empty.difference_update([part.id for call in calls for part in call.parts])

    def _take(
        self, sequences: list[Tracked], layer: int, batch: Batch, arithmetic: Arithmetic
    ) -> bool:
        """Layers keep their own revisions, so one serves each of them once.

        Whatever else changes or moves a sequence takes a revision, and so ends the plan.
        """
        if (
            (self._writes and layer in self._layers)
            or self._key != (sequences, batch.outline(), arithmetic)
            or self._revisions != [sequence.revision for sequence in sequences]
            or self.positions != [sequence.lengths[layer] for sequence in sequences]
        ):
            return False
        if batch.listed_rows is not None:
            batch.check_rows_exist(self.lengths)
        self._layers.add(layer)
        return True

    def _deal(
        self, sequences: list[Tracked], batch: Batch, arithmetic: Arithmetic
    ) -> list[list[Call]]:
        # A token's share of the request or of the reply, whichever is larger.
        value_bytes = 4 if arithmetic.float32_output or self.shards > 1 else 2
        token_bytes = (
            batch.heads * max(batch.query.line_bytes, batch.value_width * value_bytes + 4) + 4
        )
        token_bytes += 0 if batch.listed_rows is None else batch.listed_rows.shape[1] * 4
        row_bytes = 0 if batch.new_rows is None else batch.new_rows.line_bytes
        token_bytes += 0 if batch.choice is None else batch.choice.token_bytes
        row_bytes += 0 if batch.new_keys is None else batch.new_keys.line_bytes
        by_route: dict[Route, list[Call]] = {}

        def add(item: Item, rows: int, *, apart: bool = False) -> None:
            route = Route.of(item.part, self.shards)
            calls = by_route.setdefault(route, [])
            size = ITEM_BYTES + len(item.tokens) * token_bytes + rows * row_bytes
            if apart or not calls or not calls[-1].fits(size):
                calls.append(Call(*route, _request(route, batch, arithmetic)))
            calls[-1].items.append(item)
            calls[-1].bytes += size

        later: dict[Route, list[Item]] = {}
        for sequence, tokens, position, revision in zip(
            sequences, self._tokens, self.positions, self._revisions, strict=True
        ):
            count = len(tokens)
            for part in sequence.parts if count else ():
                fit = (_room(part.server) - ITEM_BYTES - count * row_bytes) // token_bytes
                step = max(1, min(fit, part.server.info.limits.max_query_tokens))
                add(Item(part, tokens[:step], tokens, position, revision), count)
                for first in range(step, count, step):
                    rest = Item(part, tokens[first : first + step], tokens, position, revision)
                    later.setdefault(Route.of(part, self.shards), []).append(rest)
        for items in later.values():  # A call that writes a sequence may name it only once.
            for item in items:
                add(item, 0, apart=item is items[0])
        for calls in by_route.values():
            for call in calls:
                call.finish(batch)
        return list(by_route.values())


def _draft(parents: tuple[int, ...], tokens: range, position: int) -> Draft:
    return Draft(position, parents[tokens.start : tokens.stop])


def _check_indexing(sequence: Tracked, layer: int, batch: Batch) -> None:
    """One sequence stands for all. A server that differs from its own refuses the call."""
    if batch.choice is not None:
        require_keys("index", sequence, [layer], given=True)
    if batch.new_rows and not sequence.is_reader:
        name = "index_keys" if batch.choice is None else "index.new_keys"
        require_keys(name, sequence, [layer], given=batch.new_keys is not None)


def _check_parents(index: int, draft: Draft) -> None:
    for token, parent in enumerate(draft.parents):
        if not -1 <= parent < token:
            raise InvalidRequest(
                f"parents has {parent} for token {token} of sequences[{index}], "
                f"expected -1 to {token - 1}"
            )


def _require_trees(part: Part, draft: Draft, tokens_that_fit: int) -> None:
    server, problem = part.server, ""
    most = min(server.info.limits.max_tree_tokens, tokens_that_fit)
    if part.sequence.stripes.parts > 1:
        problem = "it is spread"
    elif not server.has("draft_trees"):
        problem = f"{server.address} has no draft trees"
    elif len(draft.parents) > most:
        problem = f"it has {len(draft.parents)} tokens, expected at most {most}"
    if problem:
        raise InvalidRequest(f"parents is a tree for sequence {part.sequence.id!r}, but {problem}")


def _room(server: Server) -> int:
    return min(server.info.limits.max_message_bytes - ITEM_BYTES, CALL_BYTES)


def _request(route: Route, batch: Batch, arithmetic: Arithmetic) -> Message:
    """A Decode with no items yet. It asks for nothing that an older server would ignore."""
    server, is_merged = route
    if arithmetic.precision == "bf16" and not server.has("precision_bf16"):
        raise InvalidRequest(f"precision is 'bf16', but {server.address} is too old for it")
    if batch.sinks is not None and not is_merged and not server.has("sinks"):
        raise InvalidRequest(f"sinks is given, but {server.address} is too old for it")
    if (batch.choice or batch.new_keys) and not server.has("indexer"):
        raise InvalidRequest(f"an index or its keys are given, but {server.address} has no indexer")
    request = contract.request(
        "Decode",
        heads=batch.heads,
        row_width=batch.row_width,
        softmax_scale=arithmetic.softmax_scale,
        precision=PRECISIONS[arithmetic.precision],
        return_lse=True,
    )
    if batch.choice is not None:
        batch.choice.describe(request.index, server)
    # Parts that cancel one another in a merge would magnify the error of rounding them to bf16.
    if arithmetic.float32_output or is_merged:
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
