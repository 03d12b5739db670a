"""Keeps a forked child away from its parent's connections, shared memory and sequences."""

import ctypes
import os
import weakref
from typing import Protocol

import grpc

from .errors import InvalidRequest

# gRPC's fork handlers give up if it is busy. A connection that the child then opens can hang it, or
# crash its parent, in grpcio 1.60, 1.76 and 1.80. This version is the oldest known to do neither.
SAFE_GRPCIO = (1, 86)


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
    def disown(self) -> bool:
        """Runs in a child just after the fork, so it may take no lock and must leave gRPC alone.

        Returns whether it was keeping gRPC busy.
        """


_inheritable = weakref.WeakSet[Inheritable]()
_forked_while_busy = False


def require_working_grpc() -> None:
    if _forked_while_busy and tuple(map(int, grpc.__version__.split(".")[:2])) < SAFE_GRPCIO:
        raise InvalidRequest(
            f"this process was forked while gRPC was busy, which grpcio {grpc.__version__} does "
            "not survive: upgrade it, or start processes with the 'spawn' method"
        )


def disown_in_children(resource: Inheritable) -> None:
    _inheritable.add(resource)


def _disown_all() -> None:
    global _forked_while_busy
    for resource in list(_inheritable):
        # gRPC's destructors would end the parent's calls, or wait for threads that the child does
        # not have. A reference that is never dropped keeps them from running, even at exit.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(resource))
        _forked_while_busy |= resource.disown()
    _inheritable.clear()


os.register_at_fork(after_in_child=_disown_all)
