"""torch tensors on a GPU go to and from shared memory by one pinned copy each way."""

import dataclasses
import sys
from typing import Any

from .shared import Pool
from .tensors import Array, Encoded, is_torch


def staged(pool: Pool, value: Any) -> Any:
    """A GPU's tensor as one in the pool, once the current stream has made it. Others stay."""
    if isinstance(value, Encoded):
        return dataclasses.replace(value, data=staged(pool, value.data))
    if not (is_torch(value) and value.is_cuda and value.numel()):
        return value
    memory, array = pool.lend(value.numel() * value.element_size())
    memory.pin()
    host = sys.modules["torch"].from_numpy(array).view(value.dtype).view(value.shape)
    return host.copy_(value.detach())


def pin_for(example: Any, pool: Pool, result: Array) -> None:
    """Pins a result that lives in the pool, if it is bound for the GPU of `example`."""
    if is_torch(example) and example.is_cuda and (place := pool.locate(result)):
        place.memory.pin()
