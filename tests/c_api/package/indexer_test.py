"""The indexer, against float64 scores of the stored keys."""

import mla_kernels
import pytest
import torch
from operators_test import COMPILER
from paged import SCALE, block_table, check, ints, normal, rows_seen

PAGES, PAGE_TOKENS, TOP_K = 6, 64, 40
FP8 = torch.float8_e4m3fn


def problem(lengths, tokens=2, heads=64, dtype=FP8):
    """The arguments of `choose_rows` with DeepGEMM's cache, and that cache's codes and scales."""
    codes = normal(PAGES, PAGE_TOKENS, 128, dtype=FP8)
    scales = normal(PAGES, PAGE_TOKENS, dtype=torch.float32).abs()
    keys = torch.cat([part.flatten(1).view(torch.uint8) for part in (codes, scales)], dim=1)
    arguments = dict(
        query=normal(len(lengths), tokens, heads, 128, dtype=dtype),
        weights=normal(len(lengths), tokens, heads, dtype=torch.float32),
        keys=keys.view(PAGES, PAGE_TOKENS, 1, 132),
        block_table=block_table(lengths, PAGES, PAGE_TOKENS),
        lengths=ints(lengths),
        top_k=TOP_K,
    )
    return arguments, codes, scales


def check_choice(choice, arguments, codes, scales, seen):
    keys = (codes.double() * scales[..., None]).flatten(0, 1)
    tensors = *choice, arguments["query"].double(), arguments["weights"].double()
    tokens = (tensor.flatten(0, 1) for tensor in tensors)
    for slots, positions, query, weights, rows in zip(*tokens, seen, strict=True):
        scores = weights @ (query @ keys[rows].T).relu()
        best = scores.topk(min(TOP_K, len(rows))).indices.sort().values
        padding = [-1] * (TOP_K - len(best))
        assert positions.tolist() == best.tolist() + padding
        assert slots.tolist() == rows[best].tolist() + padding


@pytest.mark.parametrize(("dtype", "causal"), [(FP8, True), (torch.bfloat16, False)])
def test_both_layouts_give_the_best_rows(dtype, causal):
    lengths = [384, 0, 41, 130]
    arguments, codes, scales = problem(lengths, dtype=dtype)
    seen = rows_seen(arguments["block_table"], lengths, PAGE_TOKENS, 2, causal)
    one_of_two_layers = torch.stack([codes.view(torch.uint8)] * 2, dim=1)[:, 1]
    for layout in ({}, dict(keys=one_of_two_layers, key_scales=scales)):
        choice = mla_kernels.choose_rows(**arguments | layout, causal=causal)
        check_choice(choice, arguments, codes, scales, seen)


def test_masks():
    arguments, *_ = problem([70])
    masks = dict(visible_rows=ints([3, 6]), hidden_rows=ints([0, 0b1010]).long())
    positions = mla_kernels.choose_rows(**arguments, **masks).positions
    assert positions[0, :, :5].tolist() == [[0, 1, 2, -1, -1], [0, 1, 3, 5, -1]]


def sparse_layer(query, cache, **arguments):
    slots = mla_kernels.choose_rows(query[1], **arguments).slots
    plan = mla_kernels.plan_sparse(cache, slots, heads=2)
    return slots, mla_kernels.attend(query[0], cache, plan, SCALE)


def test_a_compiled_layer_attends_over_the_choice_and_a_wrong_page_gives_nan():
    compiled = torch.compile(sparse_layer, backend=COMPILER, fullgraph=True)
    for lengths in ([300, 200], [384, 9, 70]):
        arguments, *_ = problem(lengths, tokens=1, heads=16)
        arguments["block_table"][-1, 1] = 2**31 - 1
        expected = mla_kernels.choose_rows(**arguments).slots
        query, cache = normal(len(lengths), 2, 576), normal(PAGES, PAGE_TOKENS, 576)
        slots, (out, lse) = compiled((query, arguments.pop("query")), cache, **arguments)
        assert torch.equal(slots, expected)
        assert (slots[-1] == -2).all()
        assert out[-1].isnan().all()
        check((out[:-1], lse[:-1]), query[:-1], cache, [row[row >= 0] for row in slots[:-1, 0]])


def test_opcheck():
    arguments, *_ = problem([100, 3], dtype=torch.bfloat16)
    query, weights, keys, *tables, top_k = arguments.values()
    tensors = query, weights, keys.squeeze(2), None, *tables, None, None
    torch.library.opcheck(torch.ops.mla_kernels.choose_rows, (*tensors, top_k, True))


def test_an_empty_batch():
    arguments, *_ = problem([1])
    for name in ("query", "weights", "block_table", "lengths"):
        arguments[name] = arguments[name][:0]
    assert mla_kernels.choose_rows(**arguments).slots.shape == (0, 2, TOP_K)


@pytest.mark.parametrize(
    ("message", "changes"),
    [
        ("query has shape", dict(query=normal(2, 64, 128))),
        ("query has shape", dict(query=normal(1, 2, 64, 64))),
        ("heads is 65", dict(query=normal(1, 2, 65, 128), weights=normal(1, 2, 65).float())),
        ("weights is torch.bfloat16", dict(weights=normal(1, 2, 64))),
        ("keys is torch.bfloat16", dict(keys=normal(6, 64, 132))),
        ("keys has shape", dict(keys=normal(6, 64, 128, dtype=FP8))),
        ("keys has shape", dict(key_scales=normal(6, 64).float())),
        ("keys has strides", dict(keys=normal(6, 64, 144, dtype=FP8)[..., :132])),
        ("keys has strides", dict(keys=normal(1, 64, 132, dtype=FP8).expand(6, -1, -1))),
        ("page_tokens is 48", dict(keys=normal(6, 48, 132, dtype=FP8))),
        ("block_table is torch.int64", dict(block_table=ints([[0]]).long())),
        ("lengths has shape", dict(lengths=ints([1, 1]))),
        ("top_k is 4097", dict(top_k=4097)),
        ("top_k is 2.0", dict(top_k=2.0)),
    ],
)
def test_the_rest_is_refused_by_name(message, changes):
    with pytest.raises((ValueError, TypeError), match=message):
        mla_kernels.choose_rows(**problem([1])[0] | changes)


def test_keys_are_written_in_both_layouts():
    rows = normal(2 * PAGE_TOKENS + 1, 128) * normal(2 * PAGE_TOKENS + 1, 1)
    slots = torch.randperm(len(rows), device=rows.device) - 1
    layers = normal(2, 2, PAGE_TOKENS, 1, 132, dtype=torch.uint8)
    before, together = layers.clone(), layers[:, 1]
    mla_kernels.write_rows(together, slots, rows)
    assert torch.equal(layers[:, 0], before[:, 0])
    codes, scales = normal(2, PAGE_TOKENS, 128, dtype=FP8), normal(2, PAGE_TOKENS).float()
    mla_kernels.write_rows(codes, slots, rows, cache_scales=scales)
    pages = torch.cat([part.flatten(1).view(torch.uint8) for part in (codes, scales)], dim=1)
    assert torch.equal(together.flatten(1), pages)
    written = rows[slots.argsort()[1:]].float()
    lost = (codes.float() * scales[..., None]).flatten(0, 1) - written
    assert (lost.norm(dim=1) <= 0.04 * written.norm(dim=1)).all()
    with pytest.raises(ValueError, match=r"cache has shape .*, expected \(2, 64, 132\)"):
        mla_kernels.write_rows(codes, slots, rows)
