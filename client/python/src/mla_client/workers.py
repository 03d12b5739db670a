"""The threads that run the blocking client's tasks. All clients of a process share them."""

import _thread
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue

MAX_IDLE = 16


class Workers:
    """Each job starts at once, because the last idle worker starts another before it takes one."""

    _started: bool

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def start(self) -> bool:
        """Returns False if there is no worker, as Python 3.12 may refuse one to an exit handler."""
        if not self._started:
            # Unlike Thread.start, this is one operation, which an interrupt cannot cut in two.
            with suppress(RuntimeError):
                _thread.start_new_thread(self._add, ())
                self._started = True
        return self._started

    def _reset(self) -> None:
        self.jobs = SimpleQueue[Callable[[], None]]()  # They raise nothing.
        self._started = False
        self._lock = threading.Lock()
        self._idle = 0

    def _add(self) -> None:
        with suppress(RuntimeError):  # The workers that exist then take the jobs in turn.
            threading.Thread(target=self._work, name="mla-client", daemon=True).start()

    def _work(self) -> None:
        while True:
            with self._lock:
                if self._idle >= MAX_IDLE:
                    return
                self._idle += 1
            job = self.jobs.get()
            with self._lock:
                self._idle -= 1
                was_last = self._idle == 0
            if was_last:
                self._add()
            job()
            del job  # Or an idle worker would keep its tensors alive.


workers = Workers()
