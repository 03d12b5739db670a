"""What every indexer of a comparison is given, and the choice that it is held to."""

import math

import torch
from problem import CHECKED_ITEMS, PAGE_TOKENS, ROTATION_BYTES
from table import Shape

WIDTH, TOP_K = 128, 2048
FP8 = torch.float8_e4m3fn


class IndexProblem:
    """N(0,1) queries in fp8, N(0,1) weights, and N(0,1) keys on shuffled pages of DeepGEMM's."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        pages = shape.batch * -(-shape.kv_len // PAGE_TOKENS)
        self.page_table = torch.randperm(pages, device="cuda").int().view(shape.batch, -1)
        self.lengths = torch.full((shape.batch,), shape.kv_len, dtype=torch.int32, device="cuda")
        self.weights = torch.randn(shape.batch, shape.q_len, shape.heads, device="cuda")
        self.query = torch.randn(*self.weights.shape, WIDTH, device="cuda").to(FP8)
        keys = torch.randn(pages * PAGE_TOKENS, WIDTH, device="cuda")
        self.scales = keys.abs().amax(-1, keepdim=True) / torch.finfo(FP8).max
        self.codes = keys.div_(self.scales).to(FP8).view(torch.uint8)
        parts = [part.view(torch.uint8).view(pages, -1) for part in (self.codes, self.scales)]
        cache = torch.cat(parts, dim=1).view(pages, PAGE_TOKENS, 1, -1)
        # Enough copies that L2 is always cold.
        self.caches = [cache, *(cache.clone() for _ in range((ROTATION_BYTES - 1) // cache.nbytes))]

    def stored(self, slots: torch.Tensor) -> torch.Tensor:
        return self.codes[slots].view(FP8).double() * self.scales[slots]

    def error(self, positions: torch.Tensor) -> float:
        """By how much a row that was left out beats a chosen one, for a few items.

        That is in standard deviations of the float64 scores, and infinite for a malformed list.
        """
        shape = self.shape
        lists = positions.view(shape.batch, shape.q_len, TOP_K).long()
        rows = torch.arange(shape.kv_len, device=lists.device)
        worst = 0.0
        for item in torch.linspace(0, shape.batch - 1, CHECKED_ITEMS).long().unique().tolist():
            pages = self.page_table[item, rows // PAGE_TOKENS]
            keys = self.stored(pages * PAGE_TOKENS + rows % PAGE_TOKENS)
            for token in range(shape.q_len):
                seen = shape.kv_len - (shape.q_len - 1 - token)
                dots = self.query[item, token].double() @ keys[:seen].T
                scores = self.weights[item, token].double() @ dots.relu()
                chosen = torch.isin(rows[:seen], lists[item, token])
                if chosen.sum() != TOP_K:
                    return math.inf
                gap = scores[~chosen].max() - scores[chosen].min()
                worst = max(worst, float(gap / scores.std()))
        return worst
