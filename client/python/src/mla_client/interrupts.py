"""Keeps the blocking client's work out of the reach of signal handlers.

Python runs those on the main thread, where KeyboardInterrupt can therefore be raised between almost
any two operations. Neither gRPC's locking nor our bookkeeping survives that, so the main thread
runs a call only with the handlers put off, and only until it would have to wait long. It hands the
rest to a worker and waits, and an interrupt cancels the call's task. A decode on a direct stream
usually needs no worker, whose waking and cold caches would cost as much as all the rest.

What runs within the handlers' reach is `run_call`. It reaches other threads only through queues and
locks that are written in C, whose operations an interrupt cannot cut in two.
"""

import os
import sys
import threading
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from queue import SimpleQueue
from typing import Any, Generic

from .held_signals import HeldSignals
from .runtime import T
from .tasks import Task, blocking, drive
from .workers import workers


class HandedCall(Generic[T]):
    """A call of the main thread's, which a worker may have to finish."""

    def __init__(self, start: Callable[[], Awaitable[T]]) -> None:
        self.task = Task(lambda: self._call(start))
        self.errands: SimpleQueue[Callable[[], None] | None] = SimpleQueue()  # None at the end.
        self.signals = HeldSignals()
        self.undos: list[Callable[[], None]] = []
        self.not_withdrawn = threading.Lock()
        self.not_withdrawn.acquire()

    def begin(self) -> None:
        self.task.run(stop_soon=lambda: bool(self.signals.arrived))
        if self.task.has_ended:
            self.errands.put(None)
        else:
            workers.jobs.put(self.run)

    def run(self) -> None:
        self.task.run()
        self.errands.put(None)

    def withdraw(self) -> None:
        """Cancels the call, or undoes it if it has ended: its caller will not see the result."""
        try:
            self.task.cancel()
            for undo in self.undos:
                undo()
        finally:
            self.not_withdrawn.release()

    async def on_main_thread(self, function: Callable[[], Any]) -> Any:
        """If the function raises, `run_call` withdraws the call and passes the error on."""
        if _is_main_thread():
            return function()
        results = SimpleQueue[Any]()
        self.errands.put(lambda: results.put(function()))
        try:
            return await blocking(results.get)
        finally:
            results.put(None)  # Frees the worker that a cancellation has left waiting.

    async def _call(self, start: Callable[[], Awaitable[T]]) -> T:
        handed_call.set(self)
        return await start()


handed_call = ContextVar[HandedCall[Any] | None]("mla_client.handed_call", default=None)
# Of the last call that was interrupted. A second interrupt may have cut short the wait for it.
_not_withdrawn = threading.Lock()


def run_call(start: Callable[[], Awaitable[T]]) -> T:
    """Runs one of the client's coroutines for any thread."""
    global _not_withdrawn
    if not _is_main_thread() or sys.is_finalizing() or not workers.start():
        return drive(start())
    with _not_withdrawn:
        pass
    call = HandedCall(start)
    try:
        call.signals.run(call.begin)
        while (errand := call.errands.get()) is not None:
            errand()
        return call.task.result()
    except BaseException:
        # Python looks for signals after calls and in loops, so none comes before this `put`.
        # The call's own errors come here too. Withdrawing it then does nothing.
        _not_withdrawn = call.not_withdrawn
        workers.jobs.put(call.withdraw)
        with call.not_withdrawn:
            raise


def _is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def _forget_the_parent_s_call() -> None:
    global _not_withdrawn
    _not_withdrawn = threading.Lock()


os.register_at_fork(after_in_child=_forget_the_parent_s_call)
