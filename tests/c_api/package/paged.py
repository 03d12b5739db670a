"""Random paged problems, and their answers in float64."""

import os

import torch

SCALE = 0.135234
BOUND = 0.006
DEVICE = "cuda" if os.environ.get("MLA_TEST_BACKEND") in ("cuda", "hip") else "cpu"


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device=DEVICE).to(dtype)


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def block_table(lengths, pages, page_tokens):
    """Shuffled pages, and -1 after each item's."""
    table = torch.stack([torch.randperm(pages, device=DEVICE) for _ in lengths]).int()
    starts = torch.arange(pages, device=DEVICE) * page_tokens
    return table.masked_fill(starts >= ints(lengths)[:, None], -1)


def rows_seen(table, lengths, page_tokens, query_tokens=1, causal=True):
    """For each query token, the `page * page_tokens + offset` of its rows."""
    offsets = torch.arange(page_tokens, device=DEVICE)
    return [
        (pages[:, None] * page_tokens + offsets).flatten()[: max(length - later * causal, 0)]
        for pages, length in zip(table, lengths, strict=True)
        for later in reversed(range(query_tokens))
    ]


def check(result, query, values, seen, scale=SCALE, bound=BOUND):
    """`values` are what the cache stands for, [pages, page tokens, 576]."""
    for out, lse, heads, listed in zip(*result, query, seen, strict=True):
        rows = values.flatten(0, 1)[listed].double()
        scores = scale * heads.double() @ rows.T
        expected = scores.softmax(-1) @ rows[:, : 256 if rows.shape[1] == 320 else 512]
        assert ((out - expected).norm(dim=-1) <= bound * expected.norm(dim=-1)).all()
        torch.testing.assert_close(lse.double(), scores.logsumexp(-1), atol=0.01, rtol=0.001)
