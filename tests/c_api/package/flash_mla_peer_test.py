"""The drop-in and the real FlashMLA get the same seeded random calls, on an NVIDIA GPU.

MLA_VLLM_WHEEL names vLLM's wheel, which holds FlashMLA.
"""

import os
import random
from pathlib import Path

import pytest
import torch
from flashmla import FlashMla
from foreign_test import halves, quantised
from mla_kernels import flash_mla
from paged import DEVICE, block_table, ints, normal

WHEEL = os.environ.get("MLA_VLLM_WHEEL")
pytestmark = pytest.mark.skipif(DEVICE == "cpu" or not WHEEL, reason="needs MLA_VLLM_WHEEL on cuda")

SEEDS, PAGES = 100, 80


@pytest.fixture(scope="module")
def peer():
    return FlashMla(Path(WHEEL)).interface


def dense_calls(draw, dtype):
    """The keyword arguments of two layers."""
    kv_heads, tokens = draw.choice([1, 1, 2, 4]), draw.choice([1, 1, 2, 3, 4])
    heads = kv_heads * draw.choice([1, 3, 16, 20, 64, 128, 130])
    lengths = [int((PAGES * 64) ** draw.random()) - 1 for _ in range(draw.choice([1, 5, 70, 150]))]
    shared = dict(cache_seqlens=ints(lengths), causal=draw.random() < 0.5)
    for _ in range(2):
        yield shared | dict(
            q=normal(len(lengths), tokens, heads, 576, dtype=dtype),
            k_cache=halves(PAGES, kv_heads)[0].to(dtype),
            block_table=block_table(lengths, PAGES, 64).clamp(min=0),
        )


def sparse_calls(draw, dtype):
    batch, tokens = draw.choice([1, 5, 70]), draw.choice([1, 2, 3])
    heads, k = draw.choice([64, 128]), draw.choice([64, 128, 576, 2048])
    for _ in range(2):
        indices = torch.randint(PAGES * 64, (batch, tokens, k), device=DEVICE).int()
        gaps = torch.rand(batch, tokens, 1, device=DEVICE) * 1.5 - 0.4  # Some lists are all gaps.
        yield dict(
            q=normal(batch, tokens, heads, 576, dtype=dtype),
            # FlashMLA rounds the scales to bf16.
            k_cache=quantised(PAGES, powers_of_two=True)[0],
            block_table=None,
            cache_seqlens=None,
            is_fp8_kvcache=True,
            indices=indices.masked_fill(torch.rand_like(indices.float()) < gaps, -1),
            attn_sink=normal(heads).float() * 4 if draw.random() < 0.5 else None,
        )


# Each side rounds its weights and its output to the type, which gives 0.003 of the norm in bf16.
@pytest.mark.parametrize(
    ("calls", "dtype", "bound"),
    [
        (dense_calls, torch.bfloat16, 0.006),
        (dense_calls, torch.float16, 0.001),
        (sparse_calls, torch.bfloat16, 0.006),
    ],
)
def test_random_calls_agree(peer, calls, dtype, bound):
    worst = 0
    for seed in range(SEEDS):
        draw = random.Random(seed)
        scale = draw.choice([None, 0.135234])
        metadata = {side: side.get_mla_metadata()[0] for side in (flash_mla, peer)}
        for call in calls(draw, dtype):
            (out, lse), (their_out, their_lse) = (
                side.flash_mla_with_kvcache(
                    **call, head_dim_v=512, tile_scheduler_metadata=own, softmax_scale=scale
                )
                for side, own in metadata.items()
            )
            assert (out.shape, out.dtype) == (their_out.shape, their_out.dtype)
            assert lse.is_contiguous() or not their_lse.is_contiguous()
            lost, whole = (out.float() - their_out).norm(dim=3), their_out.float().norm(dim=3)
            assert lost.norm() <= bound * whole.norm(), f"seed {seed}"
            assert (lost <= 4 * bound * whole).all(), f"seed {seed}"
            torch.testing.assert_close(lse, their_lse, atol=0.01, rtol=0.001)
            worst = max(worst, float(lost.norm() / whole.norm()))
    print(f"{2 * SEEDS} calls differ by at most {worst:.5f}")
