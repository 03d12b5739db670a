"""An open device of the library, with PyTorch's streams and memory.

PyTorch's public functions for those take microseconds, so this uses the ones that its compiler's
generated code calls.
"""

import ctypes
import functools
import os
from collections.abc import Callable
from ctypes import byref, c_size_t, c_void_p
from typing import NamedTuple

import torch
from torch._C._dynamo import guards

from . import _library
from ._library import Step, check, load

_MAX_MEASURED = 4096


class Measured(NamedTuple):
    step: bytes  # An mla_step.
    plan_bytes: int
    workspace_bytes: int  # Of a run that stages nothing.


class Device:
    """It stays open. `opened` gives the one for a torch.device."""

    def __init__(self, device: torch.device) -> None:
        if device.type not in ("cpu", "cuda"):
            raise ValueError(f"the tensors are on {device}, expected cpu or cuda")
        self._index = device.index if device.type == "cuda" else -1
        # From a shape, strides and a dtype. The device must be current.
        self.empty: Callable[..., torch.Tensor] = getattr(guards, f"_empty_strided_{device.type}")
        backend = "hip" if device.type == "cuda" and torch.version.hip else device.type
        name = ctypes.create_string_buffer(backend.encode())
        options = _library.device_options(ctypes.addressof(name), 0, torch.get_num_threads())
        handle = c_void_p()
        with self.current():
            check(load().mla_device_open(options, byref(handle)))
        self.handle = handle.value
        self.plan_step = functools.partial(load().mla_step_plan, self.handle)
        self.run_step = functools.partial(load().mla_step_run, self.handle)
        self.plan_and_run = functools.partial(load().mla_step_plan_and_run, self.handle)
        self.measure = functools.lru_cache(_MAX_MEASURED)(self._measure)
        self.measure_choice = functools.lru_cache(_MAX_MEASURED)(self._measure_choice)

    def current(self) -> torch.cuda.device:
        return torch.cuda.device(self._index)

    def stream(self) -> int | None:
        """The current one, or None if another GPU is current."""
        index = self._index
        if index < 0:
            return 0
        if index != torch._C._cuda_getDevice():
            return None
        stream: int = torch._C._cuda_getCurrentRawStream(index)
        return stream

    def call(self, function: Callable[..., int], *arguments: object) -> None:
        """Calls a function of the library whose last parameter is a stream."""
        if (stream := self.stream()) is None:
            with self.current():
                return self.call(function, *arguments)
        return check(function(*arguments, stream))

    def _measure(self, step: Step) -> Measured:
        described, sizes = _library.step(*step), (c_size_t(), c_size_t())
        with self.current():
            check(load().mla_step_measure(self.handle, described, *map(byref, sizes)))
        return Measured(described, sizes[0].value, sizes[1].value)

    def _measure_choice(self, sizes: tuple[int, ...]) -> int:
        """The bytes of the workspace, from the first six fields of an mla_choose_args."""
        described, size = _library.choose_args(*sizes, *[0] * 16), c_size_t()
        with self.current():
            check(load().mla_choose_measure(self.handle, described, byref(size)))
        return size.value


opened = functools.cache(Device)
# A child has none of the cpu backend's threads.
os.register_at_fork(after_in_child=opened.cache_clear)
