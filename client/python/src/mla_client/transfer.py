"""A call that carries tensors, in its messages or in shared memory."""

from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from .contract import Message
from .shared import Pool
from .tensors import Array, Packed

SPAN_ALIGNMENT = 64
# Where a reply holds the result that a request's span would have taken.
INLINE_RESULTS = {
    "output_to": attrgetter("output.data"),
    "lse_to": attrgetter("lse.data"),
    "index.rows_to": attrgetter("chosen_rows.data"),
    "data_to": attrgetter("rows.data"),
    "scales_to": attrgetter("rows.scales"),
}


class Spans:
    """Hands out the bytes of a region, from its start on."""

    def __init__(self, region_id: int, memory: Array) -> None:
        self._region_id = region_id
        self._memory = memory
        self._end = 0

    def allot(self, span: Message, size: int) -> Array:
        start = self._end
        if size:
            span.region_id, span.offset, span.bytes = self._region_id, start, size
            self._end += size + -size % SPAN_ALIGNMENT
        return self._memory[start : start + size]


class SharedQuery(NamedTuple):
    region_id: int
    offset: int


@dataclass
class Transfer:
    method: str
    request: Message
    inputs: dict[str, Packed] = field(default_factory=dict)  # By the request's Tensor fields.
    results: dict[str, int] = field(default_factory=dict)  # Bytes, by its RegionSpan fields.
    pool: Pool | None = None  # Where the query may live. If it does, so may the results.
    fixed: bytes = b""  # More of the request, which was serialised once for many calls.
    reply: Message = None  # Set once it has been answered.

    def serialised(self) -> bytes:
        """Messages that follow one another are parsed as one, with the fields of both."""
        return self.fixed + bytes(self.request.SerializeToString())

    def input_bytes(self) -> int:
        """In a region, as is `result_bytes`."""
        return sum(len(it) * it.line_bytes + 2 * SPAN_ALIGNMENT for it in self.inputs.values())

    def result_bytes(self) -> int:
        return sum(self.results.values()) + len(self.results) * SPAN_ALIGNMENT

    def fill_inline(self) -> None:
        for name in self.results:
            self._cleared(name)
        for name, packed in self.inputs.items():
            tensor = self._cleared(name)
            tensor.dtype = packed.dtype
            tensor.data, tensor.scales = packed.data.tobytes(), packed.scales.tobytes()

    def inline_results(self) -> list[Array]:
        reply = self.reply
        return [np.frombuffer(INLINE_RESULTS[it](reply), np.uint8).copy() for it in self.results]

    def fill_shared(self, inputs: Spans, results: Spans, query: SharedQuery | None) -> list[Array]:
        """Returns the results' places.

        Only a query stays where the caller has put it. Rows are always copied, because an attempt
        that was given up may still store them after the caller has changed them.
        """
        for name, packed in self.inputs.items():
            tensor = self._cleared(name)
            tensor.dtype = packed.dtype
            span = tensor.shared_data
            if name == "query" and query is not None:
                span.region_id, span.offset, span.bytes = *query, packed.data.size
            else:
                inputs.allot(span, packed.data.size)[:] = packed.data.reshape(-1)
            if size := packed.scales.size:
                inputs.allot(tensor.shared_scales, size)[:] = packed.scales.reshape(-1)
        return [results.allot(self._cleared(it), n) for it, n in self.results.items()]

    def _cleared(self, name: str) -> Message:
        """A field of the request, without what an earlier attempt has put in it."""
        holder = self.request
        if "." in name:
            outer, name = name.split(".")
            holder = getattr(holder, outer)
        holder.ClearField(name)
        return getattr(holder, name)
