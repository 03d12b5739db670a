"""What the client knows of a sequence. An answer only ever covers rows that this confirms."""

import secrets
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from .contract import Message
from .errors import InvalidRequest, RowsLost, SequenceLost, SequenceTakenOver, integer
from .info import ServerInfo
from .server import Fields, Orphan, Server
from .tensors import Array, Format

State = Literal["open", "released", "detached", "lost", "taken over", "ended by a failed step"]


@dataclass(frozen=True)
class Stripes:
    """Deals a sequence's rows to its parts in turn, `rows` at a time."""

    parts: int = 1
    rows: int = 1

    def length(self, part: int, length: int) -> int:
        """How many of the sequence's first `length` rows the part holds."""
        if self.parts == 1:
            return length
        rounds, rest = divmod(length, self.parts * self.rows)
        return rounds * self.rows + min(max(rest - part * self.rows, 0), self.rows)

    def covered(self, part: int, held: int) -> int:
        """The most rows of the sequence for which a part needs no more than `held`."""
        rounds, offset = divmod(held, self.rows)
        return (rounds * self.parts + part) * self.rows + offset

    def offsets(self, part: int, position: int, count: int) -> slice | Array:
        """Which of the `count` rows from `position` on the part holds."""
        if self.parts == 1:
            return slice(None)
        return np.flatnonzero(self.positions(part, np.arange(position, position + count)) >= 0)

    def positions(self, part: int, positions: Array) -> Array:
        """Where the part holds each of these rows: -1 for another's row, and for -1."""
        if self.parts == 1:
            return positions
        stripe, offset = np.divmod(positions, self.rows)
        rounds, holder = np.divmod(stripe, self.parts)
        return np.where((holder == part) & (positions >= 0), rounds * self.rows + offset, -1)


@dataclass(eq=False)
class Part:
    """A sequence on a server: the whole of ours, or its share of a spread one."""

    sequence: "Tracked"
    index: int
    server: Server
    # Every call on the part carries it, and the server refuses those that carry another.
    owner: int = field(default_factory=lambda: 1 + secrets.randbelow((1 << 64) - 1))
    instance_id: str = field(init=False)  # The server's, when it was made or resumed.
    kv_format: Format = field(init=False)
    acknowledged: int = 0  # A revision that the server has seen, and an old copy of it may not.

    def __post_init__(self) -> None:
        self.instance_id = self.server.info.instance_id
        self.kv_format = self.server.info.kv_format

    @property
    def id(self) -> str:
        return self.sequence.part_id(self.index)

    def length(self, length: int) -> int:
        return self.sequence.stripes.length(self.index, length)

    def fields(self) -> Fields:
        return {"sequence_id": self.id, "owner": self.owner}

    def acknowledge(self, revision: int) -> None:
        self.acknowledged = max(self.acknowledged, revision)

    async def call(self, method: str, **fields: object) -> Message:
        return await self.server.call(method, **self.fields(), **fields)

    def forget(self, *, release: bool) -> None:
        """With `release`, it becomes an orphan, which the fleet will release."""
        orphan = Orphan(self.owner, self.sequence.revision)
        self.server.forget(self.id, orphan if release else None)


class Draft(NamedTuple):
    """The tokens of a decode with `parents`, of which `keep` is to choose a path."""

    position: int
    parents: tuple[int, ...]

    @property
    def end(self) -> int:
        return self.position + len(self.parents)

    @property
    def is_chain(self) -> bool:
        return self.parents == tuple(range(-1, len(self.parents) - 1))

    def up_to(self, length: int) -> "Draft":
        """What is left of it in the layer's first `length` rows."""
        return Draft(self.position, self.parents[: max(length - self.position, 0)])

    def parent_rows(self) -> dict[int, int]:
        """The position of each token's parent, by the token's own."""
        return {self.position + n: self.position + it for n, it in enumerate(self.parents)}


class Tracked:
    def __init__(self, sequence_id: str, stripes: Stripes, server: ServerInfo) -> None:
        self.id = sequence_id
        self.stripes = stripes
        self.max_length = server.limits.max_sequence_tokens * stripes.parts
        self.row_width = server.row_width
        self.index_layers = server.index_layers
        self.parts: list[Part] = []
        # Confirmed rows, by layer. A server may hold more, from calls that failed or are late.
        self.lengths = [0] * server.layers
        # By layer: the rows that came back from a store, until a call that may add to them begins.
        # It is replaced and never changed, so it can be read without a lock.
        self.restored: dict[int, int] = {}
        self.reserved = 0
        # Starts from the clock, so that it is above any that an earlier sequence of this id used.
        self.revision = time.time_ns()
        # Rises with every change that readers cannot follow, which is all but a decode that works.
        self.epoch = 0
        self.may_have_readers = False
        self.announced: dict[int, int] = {}  # By layer: the last epoch that readers.announce gave.
        self.drafts: dict[int, Draft] = {}  # By layer: its last decode with `parents`.
        self.is_reader = False
        self.state: State = "open"
        self.loss = ""
        self.plan: object = None  # The last Plan of a batch that began with this sequence.
        self._revision_lock = threading.Lock()

    @property
    def is_short(self) -> bool:
        """Whether a store lacks confirmed rows. Only a cut ends that, so no caller can miss it."""
        lacks_rows = any(self.lengths[layer] > rows for layer, rows in self.restored.items())
        return lacks_rows and self.state == "open"

    @property
    def is_lost(self) -> bool:
        return self.state == "lost" or self.is_short

    def good_lengths(self) -> tuple[int, ...]:
        return tuple(min(n, self.restored.get(layer, n)) for layer, n in enumerate(self.lengths))

    def restore(self, part: Part, held: list[int]) -> None:
        """Notes all that the part still holds. A piece of a draft tree is of no use."""
        restored = {}
        for layer, rows in enumerate(held):
            good = self.stripes.covered(part.index, rows)
            if (draft := self.drafts.get(layer)) and not draft.is_chain and good < draft.end:
                good = min(good, draft.position)
            restored[layer] = min(good, self.restored.get(layer, good))
        self.restored = restored
        self.cut({})  # The server now refuses further rows to the readers of this epoch.

    def part_id(self, index: int) -> str:
        parts = self.stripes.parts
        return self.id if parts == 1 else f"{self.id}#{index + 1}/{parts}"

    def kv_format(self) -> Format:
        first, *others = {part.kv_format for part in self.parts}
        if others:
            raise InvalidRequest(
                f"sequence {self.id!r} is spread over caches of {first} and {others[0]}, "
                "expected one format"
            )
        return first

    def layer(self, layer: int) -> int:
        return integer("layer", layer, 0, len(self.lengths) - 1)

    def indexed(self, layers: list[int]) -> list[int]:
        """Those of them whose rows have index keys."""
        return [layer for layer in layers if layer in self.index_layers]

    def take_revisions(self, count: int = 1) -> int:
        """Returns the first. A call takes all of its own at once, so later calls have higher."""
        with self._revision_lock:
            self.revision += count
            return self.revision - count + 1

    def shorten(self, lengths: dict[int, int]) -> None:
        """Cuts the longer layers. What is left of a draft stays one only if it has a branch."""
        for layer, length in lengths.items():
            self.lengths[layer] = min(self.lengths[layer], length)
            if (draft := self.drafts.get(layer)) and length < draft.end:
                self.drafts[layer] = rest = draft.up_to(length)
                if rest.is_chain:
                    del self.drafts[layer]

    def cut(self, lengths: dict[int, int]) -> None:
        """Rolls layers back. It counts even if none is longer, as the server's may be."""
        self.shorten(lengths)
        if not self.is_reader:
            with self._revision_lock:
                self.epoch += 1
                self.revision += 1  # Ends any plan that has the old epoch.

    def end_waiting_readers(self) -> None:
        """After a failure's rollback: its next rows begin an epoch, which no older share gets."""
        if self.may_have_readers:
            self.cut({})

    def draft_ending(self, layer: int) -> Draft | None:
        """The draft that the layer ends with."""
        draft = self.drafts.get(layer)
        return draft if draft is not None and draft.end == self.lengths[layer] else None

    def require_no_tree(self, layer: int, length: int | None = None) -> None:
        """A token that follows a draft tree would see every branch."""
        draft = self.drafts.get(layer)
        end = self.lengths[layer] if length is None else length
        if draft and end <= draft.end and not draft.up_to(end).is_chain:
            remedy = "a new share" if self.is_reader else "keep or truncate"
            raise InvalidRequest(
                f"sequence {self.id!r} ends with a draft tree in layer {layer}, "
                f"expected {remedy} first"
            )

    def confirm(self, layers: list[int], length: int) -> None:
        for layer in layers:
            self.lengths[layer] = length
        for part in self.parts:
            if part.server.empty:
                part.server.empty.discard(part.id)


def require_distinct(sequences: Sequence[Tracked]) -> None:
    if len(set(sequences)) < len(sequences):
        raise InvalidRequest("a sequence appears twice, expected once in a call that changes it")


def loss_of(sequences: Sequence[Tracked]) -> SequenceLost:
    """Those that are still open have lost only rows."""
    lost = {sequence.id: sequence for sequence in sequences}
    more = f" and {len(lost) - 1} more" if len(lost) > 1 else ""
    if good := {name: it.good_lengths() for name, it in lost.items() if it.state == "open"}:
        name, lengths = next(iter(good.items()))
        message = (
            f"lost rows of sequence {name!r}{more}: its server's store had only the first "
            f"{min(lengths)}, so truncate it and write the rest again"
        )
        return RowsLost(message, tuple(lost), good)
    first = sequences[0]
    message = f"lost sequence {first.id!r}{more}: prefill again ({first.loss})"
    return SequenceLost(message, tuple(lost))


def require_open(sequences: Sequence[Tracked], *, or_short: bool = False) -> None:
    ended = [
        it
        for it in sequences
        if it.state != "open" or (it.restored and not or_short and it.is_short)
    ]
    if lost := [it for it in ended if it.state in ("lost", "open")]:
        raise loss_of(lost)
    if ended:
        kind = SequenceTakenOver if ended[0].state == "taken over" else InvalidRequest
        raise kind(f"sequence {ended[0].id!r} has been {ended[0].state}")
