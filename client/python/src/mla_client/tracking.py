"""What the client knows of a sequence. An answer only ever covers rows that this confirms."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

import numpy as np

from .errors import InvalidRequest, SequenceBusy, SequenceLost, SequenceTakenOver, integer
from .info import ServerInfo
from .server import Server
from .tensors import Array

State = Literal["open", "released", "detached", "lost", "taken over"]

_lock = threading.Lock()  # For every sequence's claims and revision.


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


@dataclass(frozen=True, eq=False)
class Part:
    """A sequence on a server: the whole of ours, or its share of a spread one."""

    owner: "Tracked"
    index: int
    server: Server

    @property
    def id(self) -> str:
        return self.owner.part_id(self.index)

    def length(self, length: int) -> int:
        return self.owner.stripes.length(self.index, length)


class Tracked:
    def __init__(self, sequence_id: str, stripes: Stripes, server: ServerInfo) -> None:
        self.id = sequence_id
        self.stripes = stripes
        self.kv_format = server.kv_format
        self.max_length = server.limits.max_sequence_tokens * stripes.parts
        self.parts: list[Part] = []
        # Confirmed rows, by layer. A server may hold more, from calls that failed or are late.
        self.lengths = [0] * server.layers
        self.reserved = 0
        # From the clock, so that late calls on an earlier sequence of this id are fenced too.
        self.revision = time.time_ns()
        self.state: State = "open"
        self.loss = ""
        self._claims: list[tuple[int | None, bool]] = []

    def part_id(self, index: int) -> str:
        parts = self.stripes.parts
        return self.id if parts == 1 else f"{self.id}#{index + 1}/{parts}"

    def suits(self, server: ServerInfo) -> bool:
        return (server.layers, server.kv_format) == (len(self.lengths), self.kv_format)

    def layer(self, layer: int) -> int:
        return integer("layer", layer, 0, len(self.lengths) - 1)

    def take_revisions(self, count: int = 1) -> int:
        """Returns the first. A call takes all at once, so that it never outranks a later one."""
        with _lock:
            self.revision += count
            return self.revision - count + 1

    def confirm(self, layer: int, length: int) -> None:
        self.lengths[layer] = length
        for part in self.parts:
            if part.server.empty:
                part.server.empty.discard(part.id)


def require_open(sequences: Sequence[Tracked]) -> None:
    ended = [sequence for sequence in sequences if sequence.state != "open"]
    if lost := {sequence.id: sequence for sequence in ended if sequence.state == "lost"}:
        first, *others = lost.values()
        more = f" and {len(others)} more" if others else ""
        message = f"lost sequence {first.id!r}{more}: prefill again ({first.loss})"
        raise SequenceLost(message, tuple(lost))
    if ended:
        kind = SequenceTakenOver if ended[0].state == "taken over" else InvalidRequest
        raise kind(f"sequence {ended[0].id!r} has been {ended[0].state}")


@contextmanager
def claim(sequences: Sequence[Tracked], layer: int | None, *, changes: bool) -> Iterator[None]:
    """Holds a layer, or all with None, against calls that would change it or see it change."""
    require_open(sequences)
    mine = (layer, changes)
    held = []
    try:
        with _lock:
            for sequence in sequences:
                for other_layer, other_changes in sequence._claims:
                    if (changes or other_changes) and (
                        layer is None or other_layer in (None, layer)
                    ):
                        raise SequenceBusy(f"sequence {sequence.id!r} is in another call")
                sequence._claims.append(mine)
                held.append(sequence)
        yield
    finally:
        with _lock:
            for sequence in held:
                sequence._claims.remove(mine)
