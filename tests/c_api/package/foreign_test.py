"""Float16 caches and FlashMLA's 656-byte rows, against float64 over the values that they hold."""

import mla_kernels
import pytest
import torch
from flash_mla_test import check_flash
from mla_kernels.flash_mla import flash_mla_with_kvcache, get_mla_metadata
from operators_test import COMPILER
from paged import DEVICE, SCALE, block_table, check, ints, normal, rows_seen

# A query that is rounded to bf16 misses this, and so does a row. Float16 rounds an output by 2^-11.
TIGHT = 0.001


def quantised(pages, kv_heads=1, powers_of_two=False):
    """A cache with a spare row of NaN after each page, as FlashMLA's tests make, and its values."""
    shape = pages, 64, kv_heads
    codes = (normal(*shape, 4, 128) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)
    scales, rotary = torch.rand(*shape, 4, 1, device=DEVICE) / 50, normal(*shape, 64) * 3
    scales = scales.log2().ceil().exp2() if powers_of_two else scales
    cache = torch.full((pages, 65, kv_heads, 656), 255, dtype=torch.uint8, device=DEVICE)[:, :64]
    parts = codes.flatten(3), scales.flatten(3), rotary
    cache.copy_(torch.cat([part.view(torch.uint8) for part in parts], dim=3))
    values = torch.cat([(codes.double() * scales).flatten(3), rotary.double()], dim=3)
    return cache.view(torch.float8_e4m3fn), values


def halves(pages, kv_heads=1, width=576):
    cache = normal(pages, 64, kv_heads, width, dtype=torch.float16)
    return cache, cache


KINDS = pytest.mark.parametrize(
    ("make", "dtype", "bound"), [(quantised, torch.bfloat16, 0.006), (halves, torch.float16, TIGHT)]
)


def call(q, k_cache, *tables, **options):
    fp8, tables = k_cache.itemsize == 1, tables or (None, None)
    options.update(softmax_scale=SCALE, is_fp8_kvcache=fp8)
    return flash_mla_with_kvcache(q, k_cache, *tables, 512, *get_mla_metadata(), **options)


@KINDS
@pytest.mark.parametrize(("tokens", "heads", "kv_heads"), [(1, 128, 1), (2, 6, 2)])
def test_dense(make, dtype, bound, tokens, heads, kv_heads):
    lengths, (k_cache, values) = [300, 0, 2], make(5, kv_heads)
    q, table = normal(3, tokens, heads, 576, dtype=dtype), block_table(lengths, 5, 64)
    result = call(q, k_cache, table, ints(lengths), causal=True)
    check_flash(result, q, values, rows_seen(table, lengths, 64, tokens), SCALE, bound)


@KINDS
def test_sparse_over_two_caches_compiles(make, dtype, bound):
    (k_cache, values), (extra, extra_values) = make(2), make(1)
    q, out = normal(2, 1, 4, 576, dtype=dtype), normal(2, 1, 4, 512, dtype=dtype)
    result = torch.compile(call, backend=COMPILER, fullgraph=True)(
        q,
        k_cache,
        indices=ints([[[5, -1, 127]], [[64, 63, -1]]]),
        extra_k_cache=extra,
        extra_indices_in_kvcache=ints([[[-1, 9]], [[-1, -1]]]),
        out=out,
    )
    assert torch.equal(result[0], out)
    both = torch.cat([values, extra_values])
    check_flash(result, q, both, [[5, 127, 128 + 9], [64, 63]], SCALE, bound)


@pytest.mark.parametrize(
    ("make", "width"), [(quantised, 576), (halves, 576), (halves, 512), (halves, 320)]
)
def test_neither_rows_nor_a_query_in_two_parts_are_rounded(make, width):
    cache, values = (part.squeeze(2) for part in (make(3) if width == 576 else make(3, 1, width)))
    query = normal(1, 8, width, dtype=torch.float16 if make is halves else torch.bfloat16)
    latent, table = 256 if width == 320 else 512, block_table([170], 3, 64)
    parts = query if width == latent else (query[..., :latent], query[..., latent:])
    plan = mla_kernels.plan(cache, table, ints([170]), heads=8)
    result = mla_kernels.attend(parts, cache, plan, SCALE, out=normal(1, 8, latent).float())
    check(
        result, query, values, rows_seen(table, [170], 64), bound=1e-4 if DEVICE == "cpu" else TIGHT
    )


def test_written_rows_have_flash_mla_s_layout():
    (cache, _), rows = quantised(2), normal(129, 576)
    rows[:, :128] *= 1000
    slots = torch.randperm(129, device=DEVICE) - 1
    mla_kernels.write_rows(cache, slots, rows.split([512, 64], dim=1))
    codes, scales, rotary = cache.reshape(128, 656).split([512, 16, 128], dim=1)
    rows = rows[slots.argsort()[1:]]
    assert torch.equal(rotary.view(torch.bfloat16), rows[:, 512:])
    groups = rows[:, :512].float().view(128, 4, 128)
    lost = codes.float().view(128, 4, 128) * scales.view(torch.float32)[..., None] - groups
    assert (lost.norm(dim=2) <= 0.04 * groups.norm(dim=2)).all()
    assert (scales.view(torch.float32).frexp().mantissa == 0.5).all()


def test_what_they_lack_is_refused_by_name():
    for cache, _ in (quantised(1), halves(1)):
        cache = cache.squeeze(2)
        plan = mla_kernels.plan_sparse(cache, ints([[0]]), heads=1)
        query = normal(1, 1, 576).half()
        with pytest.raises(ValueError, match="cache_scales must be given for an fp8"):
            mla_kernels.attend(query, cache, plan, SCALE, cache_scales=torch.ones(()))
    with pytest.raises(TypeError, match="write_rows cannot"):
        mla_kernels.write_rows(cache, ints([0]), query[0])
    with pytest.raises(TypeError, match=r"query is torch\.bfloat16, expected torch\.float16"):
        mla_kernels.attend(query.bfloat16(), cache, plan, SCALE)
