"""Refuses at once the calls that a server could not answer by their deadline.

A server cannot see how long a call has waited in the socket, and a call that expires costs it more
than one that it answers. So the excess is held back here. The C++ client shares the rule, and
client/lib/call_limit.h explains it.
"""

import math
import threading
from typing import NamedTuple

LONGEST_TIMEOUT_SECONDS = 10  # Calls that can wait longer are never refused.
LEAST_ROOM = 4
FORGET_SECONDS = 10  # A limit that has not been needed for this long is lifted.


class Ticket(NamedTuple):
    admitted_at: float
    answers_before: int


class CallLimit:
    """For the calls to one server, which all have the same timeout."""

    def __init__(self, timeout_seconds: float) -> None:
        self.room = math.inf  # There is no limit until a call misses its deadline.
        self._timeout_seconds = timeout_seconds
        self._lock = threading.RLock()
        self._in_flight = 0
        self._answers = 0
        self._needed_at = -math.inf

    def is_full(self, now: float) -> bool:
        """If it is, the call is to be refused."""
        with self._lock:
            if now - self._needed_at > FORGET_SECONDS:
                self.room = math.inf
            if full := self._in_flight >= self.room:
                self._needed_at = now
            return full

    def admit(self, now: float) -> Ticket | None:
        """Returns None to refuse the call. Otherwise `finish` must follow."""
        with self._lock:
            if self.is_full(now):
                return None
            self._in_flight += 1
            return Ticket(now, self._answers)

    def finish(self, ticket: Ticket, now: float, *, answered: bool, timed_out: bool) -> None:
        """A call that was cancelled, or whose connection broke, is neither of the two."""
        seconds = now - ticket.admitted_at
        with self._lock:
            self._in_flight -= 1
            if self._timeout_seconds > LONGEST_TIMEOUT_SECONDS:
                return
            if timed_out or (answered and seconds > self._timeout_seconds):
                self._needed_at = now
                answered_meanwhile = self._answers - ticket.answers_before
                self.room = min(self.room, max(LEAST_ROOM, answered_meanwhile / 2))
            elif answered:
                self._answers += 1
                self.room += 1 / 4 if seconds <= self._timeout_seconds / 2 else 1 / self.room
