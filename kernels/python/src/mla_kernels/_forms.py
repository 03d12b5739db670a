"""Lets a call skip the checks that an earlier one passed, which take most of its host time."""

import os
from collections.abc import Hashable, Iterable
from typing import TypeVar

from torch import Tensor

_Found = TypeVar("_Found")
_MAX_KEPT = 4096


def key_of(options: Hashable, tensors: Iterable[Tensor | None]) -> Hashable:
    """A tensor's *form* is all that a check may look at. If one is no tensor, the key is None."""
    try:
        return options, *[
            t if t is None else (t.shape, t.stride(), t.dtype, t.device, t.data_ptr() % 16)
            for t in tensors
        ]
    except AttributeError:
        return None


class Checked(dict[Hashable, _Found]):
    """What the checks found, by `key_of`."""

    def __init__(self) -> None:
        os.register_at_fork(after_in_child=self.clear)  # A child opens its devices again.

    def keep(self, key: Hashable, found: _Found) -> _Found:
        if len(self) >= _MAX_KEPT:
            self.clear()
        if key is not None:
            self[key] = found
        return found
