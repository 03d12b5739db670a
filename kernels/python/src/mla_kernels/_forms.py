"""Lets a call skip the checks that an earlier one passed, which take most of its host time.

A tensor's *form* is all that those checks may look at: its shape, strides, dtype and device, the
alignment of its address, and whether it has one.
"""

import os
from collections.abc import Hashable, Sequence
from typing import TypeVar

from torch import Tensor

_Found = TypeVar("_Found")
_MAX_KEPT = 4096


def look_at(
    key: tuple[Hashable, ...], tensors: Sequence[Tensor | None]
) -> tuple[Hashable, list[int]]:
    """Adds the tensors' forms to a key, and gives their addresses, with 0 for None.

    If a value is no tensor, the key is None.
    """
    addresses: list[int] = []
    try:
        for tensor in tensors:
            if tensor is None:
                addresses.append(0)
            else:
                address, place = tensor.data_ptr(), len(addresses)
                alignment = address % 16 if address else None
                key += place, tensor.shape, tensor.stride(), tensor.dtype, tensor.device, alignment
                addresses.append(address)
    except AttributeError:
        return None, []
    return key, addresses


class Checked(dict[Hashable, _Found]):
    """What the checks found, by the key of `look_at`."""

    def __init__(self) -> None:
        os.register_at_fork(after_in_child=self.clear)  # A child opens its devices again.

    def keep(self, key: Hashable, found: _Found) -> _Found:
        if len(self) >= _MAX_KEPT:
            self.clear()
        if key is not None:
            self[key] = found
        return found
