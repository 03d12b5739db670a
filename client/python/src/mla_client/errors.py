"""One exception for each thing that a caller can do about a failure."""

import operator
from collections.abc import Iterable, Mapping, Set
from typing import Any


class MlaError(Exception):
    """The base of every error that this package raises."""

    # Whether an attempt at the call may have taken effect on the server, or yet may.
    ambiguous = False
    # Whether the server itself sent it, which proves that it is alive.
    answered = False


class InvalidRequest(MlaError, ValueError):
    """The arguments or the configuration are wrong. Fix them."""


class SequenceLost(MlaError):
    """These sequences are gone, or were given up. Open new ones and prefill them again."""

    def __init__(self, message: str, sequence_ids: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.sequence_ids = sequence_ids


class RowsLost(SequenceLost):
    """A server's store has only the first rows of the sequences in `lengths`.

    That gives each one's good rows, by id and layer. Truncate it to those and write the rest again,
    or release it. Until then it counts as lost. Any others in `sequence_ids` are gone.
    """

    def __init__(
        self,
        message: str,
        sequence_ids: tuple[str, ...] = (),
        lengths: dict[str, tuple[int, ...]] | None = None,
    ) -> None:
        super().__init__(message, sequence_ids)
        self.lengths = lengths or {}

    @property
    def length(self) -> int:
        """The rows that are good in every layer of all those sequences."""
        return min(map(min, self.lengths.values()), default=0)


class SequenceExists(MlaError):
    """The id is in use. Choose another, or attach to it."""


class SequenceBusy(MlaError):
    """Another thread or task is in a conflicting call on the sequence. Wait for it."""


class SequenceTakenOver(MlaError):
    """Another client has attached to the sequence. Leave it to that one."""


class RowsNotWritten(MlaError):
    """A reader's rows did not come within its deadline. See to the writer, and repeat the call."""


class RowsReplaced(MlaError):
    """The writer has done more than decode since a reader's share. Open readers from new shares."""


class CacheFull(MlaError):
    """The server has no room. Release, truncate or move sequences, then repeat the call."""


class Draining(MlaError):
    """No server that could take the new sequence accepts any. Repeat the call later."""


class Overloaded(MlaError):
    """The server refused the call for the whole retry window. Send less, and repeat it."""


class TimedOut(MlaError):
    """The server is alive but did not answer in time. Repeat the call."""

    ambiguous = True


class Unavailable(MlaError):
    """No server could be reached, or the connection kept failing. Repeat the call later."""

    ambiguous = True


class Unauthenticated(MlaError):
    """The server wants a bearer token, or another one."""


class NotSaved(MlaError):
    """A server could not store all its sequences. Mend what the message names, and save again."""


class Resumed(Unavailable):
    """A server has taken sequences from its store in the course of a call, which must be redone."""


class Unreachable(Unavailable):
    """A server was silent through the retries and on a new connection, and is given up."""


class Mismatch(InvalidRequest):
    """The server's sequence is not as the client has tracked it."""


class NotFound(Mismatch):
    """The server knows no such sequence or region."""


class NotOwner(Mismatch):
    """The server's sequence of that id has another owner."""


def integer(name: str, value: Any, lowest: int, highest: int) -> int:
    """Returns `value` as an int, if it is one within the bounds."""
    try:
        if lowest <= (number := operator.index(value)) <= highest:
            return number
    except TypeError:
        pass
    raise InvalidRequest(f"{name} is {value!r}, expected an integer from {lowest} to {highest}")


def is_list(value: Any) -> bool:
    """Whether it has entries. A tensor with no axes only claims to be iterable."""
    is_scalar = isinstance(value, str | bytes) or getattr(value, "ndim", 1) == 0
    return isinstance(value, Iterable) and not is_scalar


def lists_numbers(name: str, value: Any) -> bool:
    """Whether it is many numbers, not one. A dict would give its keys, and a set its own order."""
    if isinstance(value, Mapping | Set):
        raise InvalidRequest(f"{name} is a {type(value).__name__}, expected an integer or a list")
    return is_list(value)


def text(name: str, value: object, shortest: int = 1) -> str:
    """Returns `value`, if it can be a sequence's id, the start of one, or a namespace."""
    expected = f"expected {shortest} to 256 bytes of UTF-8"
    if not isinstance(value, str):
        raise InvalidRequest(f"{name} is of type {type(value).__name__}, {expected} in a str")
    try:
        size = len(value.encode())
    except UnicodeEncodeError:
        raise InvalidRequest(f"{name} holds a lone surrogate, {expected}") from None
    if not shortest <= size <= 256:
        raise InvalidRequest(f"{name} has {size} bytes, {expected}")
    return value
