"""Keeps a forked child away from its parent's connections, shared memory and sequences."""

import ctypes
import os
import weakref
from typing import Protocol

from .errors import InvalidRequest


class OwningProcess:
    """The first process that used something, which from then on is the only one that may."""

    def __init__(self, what: str, advice: str) -> None:
        self._what = what
        self._advice = advice
        self._pid: int | None = None

    @property
    def is_another(self) -> bool:
        return self._pid not in (None, os.getpid())

    def claim(self) -> None:
        if self.is_another:
            raise InvalidRequest(
                f"this process was forked from process {self._pid}, which had already made "
                f"{self._what}: {self._advice}"
            )
        self._pid = os.getpid()


class Inheritable(Protocol):
    def disown(self) -> None:
        """Runs in a child just after the fork. It may take no lock, and must leave gRPC alone."""


_inheritable = weakref.WeakSet[Inheritable]()


def disown_in_children(resource: Inheritable) -> None:
    _inheritable.add(resource)


def _disown_all() -> None:
    for resource in list(_inheritable):
        # gRPC's destructors would end the parent's calls, or wait for threads that the child does
        # not have. A reference that is never dropped keeps them from running, even at exit.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(resource))
        resource.disown()
    _inheritable.clear()


os.register_at_fork(after_in_child=_disown_all)
