"""What every kernel of a comparison is given, and the answer that it is held to."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from table import SPARSE_CONTEXT, Shape

ROW, LATENT, PAGE_TOKENS = 576, 512, 64
ROTATION_BYTES = 512 << 20
CHECKED_ITEMS = 4


@dataclass
class Kernel:
    """One contender, ready to run on one problem."""

    peer: str
    version: str
    kv_format: str
    copies: int  # Of the cache.
    attend: Callable[[int], torch.Tensor]  # Queues a step on one copy, and returns its output.
    stored: Callable[[torch.Tensor], torch.Tensor]  # The values of the rows in these slots.


class Problem:
    """N(0,1) queries, and N(0,1) rows on shuffled pages."""

    def __init__(self, shape: Shape, scale: float) -> None:
        self.shape = shape
        self.scale = scale
        length = SPARSE_CONTEXT if shape.sparse else shape.kv_len
        pages = shape.batch * -(-length // PAGE_TOKENS)
        self.page_table = torch.randperm(pages, device="cuda").int().view(shape.batch, -1)
        self.lengths = torch.full((shape.batch,), length, dtype=torch.int32, device="cuda")
        self.rows = torch.randn(pages * PAGE_TOKENS, ROW, dtype=torch.bfloat16, device="cuda")
        self.query = self.rows.new_empty(shape.batch, shape.q_len, shape.heads, ROW).normal_()
        positions = torch.arange(length, device="cuda").expand(shape.batch, shape.q_len, length)
        if shape.sparse:
            positions = torch.rand(positions.shape, device="cuda").topk(shape.kv_len).indices
        table = self.page_table[:, None].expand(-1, shape.q_len, -1)
        pages_of = table.gather(2, positions // PAGE_TOKENS)
        # [batch, q_len, kv_len]: where each token's rows lie, before the causal mask.
        self.slots = (pages_of * PAGE_TOKENS + positions % PAGE_TOKENS).int()

    def rotation(self, cache: torch.Tensor) -> list[torch.Tensor]:
        """Enough copies of a cache, whose first dimension is its slots, that L2 is always cold."""
        step_bytes = self.shape.batch * self.shape.kv_len * cache[0].nbytes
        return [cache, *(cache.clone() for _ in range((ROTATION_BYTES - 1) // step_bytes))]

    def error(self, kernel: Kernel, output: torch.Tensor) -> float:
        """Against float64 attention over the rows as stored, for a few items."""
        shape = self.shape
        items = torch.linspace(0, shape.batch - 1, CHECKED_ITEMS).long().unique().tolist()
        expected = []
        for item in items:
            for token in range(shape.q_len):
                hidden = 0 if shape.sparse else shape.q_len - 1 - token
                rows = kernel.stored(self.slots[item, token, : shape.kv_len - hidden]).double()
                scores = self.scale * self.query[item, token].double() @ rows.T
                expected.append(scores.softmax(-1) @ rows[:, :LATENT])
        reference = torch.cat(expected)
        actual = output.view(shape.batch, -1, LATENT)[items].flatten(0, 1)
        return float((actual - reference).norm() / reference.norm())
