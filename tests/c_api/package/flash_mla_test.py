"""FlashMLA's interface, against float64 with its conventions."""

import math

import pytest
import torch
from mla_kernels.flash_mla import flash_mla_with_kvcache, get_mla_metadata
from paged import block_table, check, ints, normal, rows_seen

BF16_BOUND = 0.02


def check_flash(result, q, k_cache, seen, scale, bound=BF16_BOUND):
    out, lse = result
    batch, tokens, heads, _ = q.shape
    assert (out.dtype, lse.shape) == (q.dtype, (batch, heads, tokens))
    assert not (lse == -math.inf).any()
    lse = lse.masked_fill(lse == math.inf, -math.inf).transpose(1, 2)
    groups = (tensor.flatten(0, 1).chunk(k_cache.shape[2], dim=1) for tensor in (out, lse, q))
    for cache, *own, query in zip(k_cache.unbind(2), *groups, strict=True):
        check(own, query, cache, seen, scale, bound)


@pytest.mark.parametrize(
    ("tokens", "heads", "kv_heads", "causal"),
    [(1, 16, 1, False), (3, 5, 1, True), (2, 6, 2, False), (2, 130, 1, True)],
)
def test_dense_layers_share_their_metadata_but_not_their_pages(tokens, heads, kv_heads, causal):
    lengths = [150, 0, 2]
    metadata = get_mla_metadata(ints(lengths), tokens * heads // kv_heads, kv_heads)
    for _ in range(2):
        q, k_cache = normal(3, tokens, heads, 576), normal(3, 64, kv_heads, 576)
        table = block_table(lengths, 3, 64)
        result = flash_mla_with_kvcache(
            q, k_cache, table, ints(lengths), 512, *metadata, causal=causal
        )
        check_flash(result, q, k_cache, rows_seen(table, lengths, 64, tokens, causal), 1 / 24)


def test_sparse_into_a_given_output():
    q, k_cache, out = normal(2, 2, 4, 576), normal(2, 64, 1, 576), normal(2, 2, 4, 512)
    indices = ints([[[5, -1, 127], [-1, -1, -1]], [[64, 3, 9], [-1, 1, 2]]])
    options = dict(softmax_scale=0.1, indices=indices, topk_length=ints([3, 2]), out=out)
    for _ in range(2):  # The second call skips the checks.
        out.fill_(math.nan)
        result = flash_mla_with_kvcache(q, k_cache, None, None, 512, *get_mla_metadata(), **options)
        assert result[0] is out
        check_flash(result, q, k_cache, [[5, 127], [], [64, 3], [1]], 0.1)


def test_lists_with_no_entries():
    q, k_cache, indices = normal(2, 1, 4, 576), normal(2, 64, 1, 576), ints([[[]], [[]]])
    for _ in range(2):
        result = flash_mla_with_kvcache(
            q, k_cache, None, None, 512, *get_mla_metadata(), indices=indices
        )
        check_flash(result, q, k_cache, [[], []], 1 / 24)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["q", "block_table", "cache_seqlens", "attn_sink"])
def test_a_repeated_call_follows_any_strides(name, dtype):
    lengths = [150, 0, 2]
    call = dict(
        q=normal(3, 2, 4, 576, dtype=dtype),
        k_cache=normal(3, 64, 1, 576, dtype=dtype),
        block_table=block_table(lengths, 3, 64),
        cache_seqlens=ints(lengths),
        attn_sink=normal(4).float(),
    )
    fixed = dict(head_dim_v=512, tile_scheduler_metadata=get_mla_metadata()[0])
    expected, tensor = flash_mla_with_kvcache(**call, **fixed), call[name]
    spread = [
        torch.stack([tensor] * 2, axis + 1).select(axis + 1, 1) for axis in range(tensor.dim())
    ]
    shifted = torch.cat([tensor.flatten()[:1], tensor.flatten()])[1:].view_as(tensor)
    for equal in [tensor, shifted, *spread] * 2:
        result = flash_mla_with_kvcache(**call | {name: equal}, **fixed)
        torch.testing.assert_close(result, expected, rtol=0, atol=0)
        assert result[1].stride() == expected[1].stride()


@pytest.mark.parametrize(
    ("message", "changes"),
    [
        ("is_fp8_kvcache", dict(k_cache=normal(1, 64, 1, 584).byte(), is_fp8_kvcache=True)),
        ("rows of 656, expected", dict(k_cache=normal(1, 64, 1, 656).byte())),
        ("torch.float16", dict(k_cache=normal(1, 64, 1, 576).half())),
        ("q is torch.float16", dict(q=normal(1, 1, 4, 576).half())),
        ("attn_sink has shape", dict(attn_sink=normal(3).float())),
        ("a second cache needs", dict(extra_k_cache=normal(1, 64, 1, 576))),
        ("a second cache needs", dict(extra_topk_length=ints([1]))),
        ("num_splits is 0.1", dict(num_splits=0.1)),
        ("topk_length is torch.int64", dict(indices=ints([[[0]]]), topk_length=ints([1]).long())),
        ("head_dim_v is 256", dict(head_dim_v=256)),
        ("q has shape", dict(q=normal(1, 1, 4, 512))),
        ("cache_seqlens is torch.int64", dict(cache_seqlens=ints([1]).long())),
    ],
)
def test_the_rest_is_refused_by_name(message, changes):
    arguments = dict(
        q=normal(1, 1, 4, 576),
        k_cache=normal(1, 64, 1, 576),
        block_table=ints([[0]]),
        cache_seqlens=ints([1]),
        head_dim_v=512,
        tile_scheduler_metadata=get_mla_metadata()[0],
    )
    flash_mla_with_kvcache(**arguments)  # What it passes must not excuse the next call.
    with pytest.raises((NotImplementedError, ValueError, TypeError), match=message):
        flash_mla_with_kvcache(**arguments | changes)
