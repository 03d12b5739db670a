"""Coroutines that run on threads, and can be cancelled while they block.

A task is cancelled as in asyncio: CancelledError is raised at the `await` where it is waiting.
If its thread stays blocked, the thread that cancels it takes the coroutine over.
"""

import contextvars
import select
import socket
import threading
import types
from asyncio import CancelledError
from collections.abc import Awaitable, Callable, Generator
from typing import Any, Generic, cast

from .runtime import T

# How long a cancelled task is given to come back from its wait before it is taken over.
GRACE_SECONDS = 0.1
# The longest wait of a task that is run only briefly.
BRIEF_SECONDS = 0.01

Wait = Callable[[], Any]


class Receive:
    """The wait for a packet on a socket that does not block. Raises TimeoutError if it is late."""

    def __init__(self, link: socket.socket, most_bytes: int, seconds: float) -> None:
        self._link, self._most_bytes, self._seconds_left = link, most_bytes, seconds
        self._poll = select.poll()
        self._poll.register(link, select.POLLIN)
        self._is_ready = False

    def ends_within(self, seconds: float) -> bool:
        seconds = min(seconds, self._seconds_left)
        self._seconds_left -= seconds
        self._is_ready = bool(self._poll.poll(1000 * seconds))
        return self._is_ready

    def __call__(self) -> bytes:
        while not self._is_ready:
            if self._seconds_left <= 0:
                raise TimeoutError
            self.ends_within(3600)  # poll takes no more than 24 days.
        return self._link.recv(self._most_bytes)


@types.coroutine
def blocking(function: Callable[[], T]) -> Generator[Wait, Any, T]:
    """Awaits a function that blocks. If the task is cancelled, the function is left to run on."""
    return cast(T, (yield function))


def _same(wait: Wait) -> Wait:
    return wait


def _ends_soon(wait: Wait) -> bool:
    return isinstance(wait, Receive) and wait.ends_within(BRIEF_SECONDS)


def _steps_of(start: Callable[[], Awaitable[T]]) -> Generator[Wait, Any, T]:
    return (yield from start().__await__())


class Task(Generic[T]):
    """A coroutine that awaits nothing but `blocking`."""

    def __init__(self, start: Callable[[], Awaitable[T]]) -> None:
        self._context = contextvars.copy_context()
        self._steps = _steps_of(start)
        self._due: Wait | None = None  # At which a brief run has left it.
        self._turn = threading.Lock()  # Held while the coroutine runs, but not while it waits.
        self._thread: int | None = None  # The one that may resume it, once it has started.
        self._must_cancel = False
        self.has_ended = False
        self._unfinished = threading.Lock()
        self._unfinished.acquire()
        self._value: Any = None
        self._error: BaseException | None = None

    def run(self, stop_soon: Callable[[], bool] | None = None) -> None:
        """Runs the task on this thread, unless another has taken it.

        With `stop_soon` the run is brief. It leaves the task to the next run at the first wait
        that is not short, or once `stop_soon` holds.
        """
        with self._turn:
            if self._thread is None:
                self._advance(stop_soon)

    def cancel(self) -> None:
        """Returns once the task has ended, and drops its result."""
        self._must_cancel = True
        self.run()
        if not self.join(GRACE_SECONDS):
            with self._turn:
                if self._must_cancel and not self.has_ended:
                    self._advance()
            self.join()
        # Left in a cycle, gRPC's objects in the traceback could be destroyed on the main thread.
        self._value = self._error = None

    def join(self, seconds: float = -1) -> bool:
        if ended := self._unfinished.acquire(timeout=seconds):
            self._unfinished.release()
        return ended

    def result(self) -> T:
        if self._error is None:
            return cast(T, self._value)
        try:
            raise self._error
        finally:
            self._error = None  # Its traceback holds this task, which would make a cycle.

    def _advance(self, stop_soon: Callable[[], bool] | None = None) -> None:
        """Runs the coroutine until it ends, or until `cancel` takes it. The caller has the turn."""
        self._thread = thread = threading.get_ident()
        resume: Callable[[Any], Wait] = self._steps.send
        value: Any = None
        if self._due is not None:
            resume, value, self._due = _same, self._due, None
        while self._thread == thread:
            if self._must_cancel:
                self._must_cancel = False
                resume, value = self._steps.throw, CancelledError()
            try:
                wait = self._context.run(resume, value)
            except StopIteration as end:
                return self._finish(end.value, None)
            except BaseException as error:
                return self._finish(None, error)
            finally:
                value = None  # An error's traceback holds this frame, which would make a cycle.
            if stop_soon is not None and (stop_soon() or not _ends_soon(wait)):
                self._thread, self._due = None, wait
                return None
            self._turn.release()
            try:
                resume, value = self._steps.send, wait()
            except BaseException as error:
                resume, value = self._steps.throw, error
            self._turn.acquire()
        value = None  # The task has been taken over, so the wait's outcome is dropped.
        return None

    def _finish(self, value: T | None, error: BaseException | None) -> None:
        self._value, self._error = value, error
        self.has_ended = True
        self._context = contextvars.Context()  # The old one may hold this task, in a cycle.
        self._unfinished.release()


def drive(awaitable: Awaitable[T]) -> T:
    """Runs a coroutine to its end on this thread."""
    task = Task(lambda: awaitable)
    task.run()
    return task.result()
