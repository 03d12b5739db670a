"""Puts off the program's signal handlers while the main thread runs the client's code.

Blocking the signals would not do: another thread would take them, and Python would still run their
handlers on this one. So the handlers are exchanged for one that only takes note.
"""

import _signal  # type: ignore[import-not-found]  # `signal` spends 50 microseconds on enums.
import ctypes
from collections.abc import Callable
from itertools import compress
from types import FrameType

Handler = Callable[[int, FrameType | None], object]

_NUMBERS = sorted(_signal.valid_signals())
_sigaction = ctypes.PyDLL(None).sigaction
_Action = ctypes.c_char * 256  # Larger than any struct sigaction.


class HeldSignals:
    """For one use, on the main thread."""

    def __init__(self) -> None:
        self.arrived: dict[int, FrameType | None] = {}
        self._handlers: dict[int, Handler] = {}
        self._is_holding = True

    def run(self, function: Callable[[], None]) -> None:
        """A handler can raise before `function` starts or after it ends, but not within it."""
        try:
            for number in compress(_NUMBERS, map(callable, map(_signal.getsignal, _NUMBERS))):
                self._handlers[number] = _signal.getsignal(number)
                _set_handler(number, self._note)
            function()
            self._give_back()
        except BaseException:  # Perhaps from one that had been given back before the others.
            self._give_back()
            raise
        finally:
            self._is_holding = False
            self._deliver()

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self._is_holding:
            self.arrived[number] = frame
        else:  # Two interrupts in a row have left this in the handler's place.
            self._handlers[number](number, frame)

    def _give_back(self) -> None:
        for number, handler in self._handlers.items():
            _set_handler(number, handler)

    def _deliver(self) -> None:
        if self.arrived:
            number, frame = self.arrived.popitem()
            try:
                self._handlers[number](number, frame)
            finally:
                self._deliver()


def _set_handler(number: int, handler: Handler) -> None:
    """Only Python's own. A library may have given the system another, or other flags."""
    action = _Action()
    _sigaction(number, None, action)
    try:
        _signal.signal(number, handler)
    except ValueError:
        pass  # No handler runs on this thread, whatever `threading` says.
    finally:
        _sigaction(number, action, None)
