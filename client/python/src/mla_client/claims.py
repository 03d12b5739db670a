"""Which layers of which sequences the calls in progress are using."""

from collections.abc import Sequence
from dataclasses import dataclass

from .errors import SequenceBusy
from .tracking import Tracked


@dataclass(eq=False, slots=True)
class Claim:
    sequences: Sequence[Tracked]
    layer: int | None  # None for all.
    changes: bool

    def excludes(self, other: "Claim") -> bool:
        overlaps = self.layer is None or other.layer in (None, self.layer)
        return overlaps and (self.changes or other.changes)


class Claims:
    """One thread at a time. A lone claim is not filed under each sequence until another comes."""

    def __init__(self) -> None:
        self._lone: Claim | None = None
        self._filed: dict[Tracked, list[Claim]] = {}

    def add(self, claim: Claim) -> None:
        if self._lone is not None:
            self._file(self._lone)
            self._lone = None
        if not self._filed:
            self._lone = claim
            return
        for sequence in claim.sequences:
            if any(map(claim.excludes, self._filed.get(sequence, ()))):
                raise SequenceBusy(f"sequence {sequence.id!r} is in another call")
        self._file(claim)

    def remove(self, claim: Claim) -> None:
        if claim is self._lone:
            self._lone = None
            return
        for sequence in claim.sequences:
            self._filed[sequence].remove(claim)
            if not self._filed[sequence]:
                del self._filed[sequence]

    def _file(self, claim: Claim) -> None:
        for sequence in claim.sequences:
            self._filed.setdefault(sequence, []).append(claim)
