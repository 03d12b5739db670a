"""Lets a call skip the checks that an earlier one passed, which take most of its host time."""

import os
from collections.abc import Hashable, Iterable
from typing import TypeVar

from torch import Tensor

_Found = TypeVar("_Found")
_MAX_KEPT = 4096


def look_at(key: list[Hashable], tensors: Iterable[Tensor | None]) -> tuple[Hashable, list[int]]:
    """Adds the tensors' *forms* to a key, and gives their addresses, with 0 for None.

    A form is all that a check may look at. If a value is no tensor, the key is None.
    """
    addresses = []
    try:
        for tensor in tensors:
            if tensor is None:
                key.append(None)
                addresses.append(0)
            else:
                address = tensor.data_ptr()
                key += tensor.shape, tensor.stride(), tensor.dtype, tensor.device, address & 15
                addresses.append(address)
    except AttributeError:
        return None, []
    return tuple(key), addresses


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
