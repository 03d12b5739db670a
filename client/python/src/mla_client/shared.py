"""Memory that servers on this host can map, and arrays that live in it."""

import fcntl
import mmap
import os
import sys
import threading
import weakref
from typing import NamedTuple

import numpy as np

from .tensors import Array

MIN_BYTES = 1 << 20
MAX_IDLE = 8  # Memories that a pool keeps while no array uses them.
# Results that a pool lends at once. A caller that keeps more gets copies, and spares the server's
# regions.
MAX_LENT_RESULTS = 16
CUDA_HOST_REGISTER_PORTABLE = 1


class Memory:
    """A sealed memfd of at least `size` bytes. Its arrays outlive it."""

    def __init__(self, size: int) -> None:
        self.size = Memory.rounded(size)
        self.file = os.memfd_create("mla-region", os.MFD_ALLOW_SEALING | os.MFD_CLOEXEC)
        weakref.finalize(self, os.close, self.file).atexit = False
        os.posix_fallocate(self.file, 0, self.size)
        fcntl.fcntl(self.file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
        self._map = mmap.mmap(self.file, self.size)
        self.address = _address(self.bytes())
        self.is_retired = False  # Set by its pool. Connections then let it go too.
        self._is_pinned = False

    @staticmethod
    def rounded(size: int) -> int:
        return max(MIN_BYTES, 1 << (size - 1).bit_length())

    def bytes(self) -> Array:
        """A new array, which lives as long as any view of it or tensor over it."""
        return np.frombuffer(self._map, np.uint8)

    def pin(self) -> None:
        """Lets torch's GPUs copy to and from it directly."""
        if not self._is_pinned:
            cuda = sys.modules["torch"].cuda
            flags = CUDA_HOST_REGISTER_PORTABLE
            cuda.check_error(cuda.cudart().cudaHostRegister(self.address, self.size, flags))
            self._is_pinned = True
            weakref.finalize(self, _unpin, self.address, os.getpid(), self._map).atexit = False


class Place(NamedTuple):
    memory: Memory
    offset: int


class Loan(NamedTuple):
    array: "weakref.ref[Array]"
    is_result: bool


class Pool:
    """Lends out memories as arrays. One comes back by itself when its last view has gone."""

    def __init__(self) -> None:
        self._loans: dict[Memory, Loan] = {}
        self._lock = threading.Lock()

    def lend(self, size: int, *, is_result: bool = False) -> tuple[Memory, Array]:
        wanted = Memory.rounded(size)
        with self._lock:
            idle = [memory for memory, loan in self._loans.items() if loan.array() is None]
            memory = next((it for it in idle if it.size == wanted), None)
            if memory is None:
                for oldest in idle[:-MAX_IDLE]:
                    self._retire(oldest)
                memory = Memory(size)
            array = memory.bytes()
            self._loans[memory] = Loan(weakref.ref(array), is_result)
        return memory, array[:size]

    def has_room_for_result(self) -> bool:
        with self._lock:
            lent = sum(it.is_result and it.array() is not None for it in self._loans.values())
        return lent < MAX_LENT_RESULTS

    def locate(self, array: Array) -> Place | None:
        """Where a contiguous array starts, if it lives here."""
        if self._loans:
            address = _address(array)
            for memory in list(self._loans):
                if 0 <= (offset := address - memory.address) < memory.size:
                    return Place(memory, offset)
        return None

    def retire(self, memory: Memory) -> None:
        """Never lends it again."""
        with self._lock:
            self._retire(memory)

    def close(self) -> None:
        with self._lock:
            for memory in list(self._loans):
                self._retire(memory)

    def _retire(self, memory: Memory) -> None:
        memory.is_retired = True
        self._loans.pop(memory, None)


def _address(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


def _unpin(address: int, process: int, _kept_mapped: mmap.mmap) -> None:
    if os.getpid() == process:  # A forked child cannot use CUDA.
        sys.modules["torch"].cuda.cudart().cudaHostUnregister(address)
