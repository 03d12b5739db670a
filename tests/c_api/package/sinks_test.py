"""Sinks and a second cache under one softmax, against transformers' DeepSeek-V4 in float64."""

import math
from types import SimpleNamespace

import mla_kernels
import pytest
import torch
from mla_kernels.flash_mla import flash_mla_with_kvcache, get_mla_metadata
from paged import BOUND, DEVICE, SCALE, ints, normal

LISTS = [[[5, -1, 127], [-1, -1, -1]], [[64, 3, 9], [-1, -1, 2]]]
EXTRA_LISTS = [[[0, 7, 3, 3], [-1, 1, 2, 4]], [[-1, -1, 5, 6], [-1, -1, -1, 1]]]
# What the tokens see with lengths of [3, 2] and [4, 2]. The second cache's rows start at 128.
SEEN = [[5, 127, 128, 135, 131, 131], [129, 130, 132], [64, 3], []]


def worst_error(out, query, rows, seen, sinks):
    """Of any head of any token. The rows' first 512 columns are their values."""
    v4 = pytest.importorskip("transformers.models.deepseek_v4.modeling_deepseek_v4")
    module = SimpleNamespace(sinks=sinks.double(), num_key_value_groups=len(sinks), training=False)
    errors = []
    for actual, heads, listed in zip(out, query.double(), seen, strict=True):
        keys = rows[listed].double()[None, None]
        arguments = heads[None, :, None], keys, keys[..., :512], None, SCALE
        expected = v4.eager_attention_forward(module, *arguments)[0][0, 0]
        errors.append((actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-300))
    return torch.stack(errors).max()


def log_sums(query, rows, seen):
    scores = (SCALE * q.double() @ rows[s].double().T for q, s in zip(query, seen, strict=True))
    return torch.stack([it.logsumexp(-1) for it in scores])


def random_sinks(heads):
    return 3 * normal(heads, dtype=torch.float32)


@pytest.mark.parametrize("heads", [3, 130])
def test_flash_mla_s_call_with_two_caches_and_a_sink(heads):
    q, cache, extra = normal(2, 2, heads, 576), normal(2, 64, 1, 576), normal(4, 2, 1, 576)
    sinks, rows = random_sinks(heads), torch.cat([cache.flatten(0, 2), extra.flatten(0, 2)])
    options = dict(
        softmax_scale=SCALE,
        precision="default",
        indices=ints(LISTS),
        topk_length=ints([3, 2]),
        attn_sink=sinks,
    )
    second = dict(
        extra_k_cache=extra,
        extra_indices_in_kvcache=ints(EXTRA_LISTS),
        extra_topk_length=ints([4, 2]),
    )

    def error_and_lse(**given):
        out, lse = flash_mla_with_kvcache(q, cache, None, None, 512, *get_mla_metadata(), **given)
        return worst_error(out.flatten(0, 1), q.flatten(0, 1), rows, SEEN, sinks), lse

    error, lse = error_and_lse(**options, **second)
    assert error <= BOUND
    expected = log_sums(q.flatten(0, 1), rows, SEEN).nan_to_num(neginf=math.inf)
    torch.testing.assert_close(lse.mT.flatten(0, 1).double(), expected, atol=0.01, rtol=0.001)
    assert error_and_lse(**options)[0] > 10 * BOUND
    assert error_and_lse(**options | {"attn_sink": None}, **second)[0] > 10 * BOUND


@pytest.mark.parametrize("sunk", [0, 1])
def test_a_sink_counts_once_in_either_of_two_results(sunk):
    query, cache, sinks = normal(2, 4, 576), normal(1, 16, 576), random_sinks(4)
    result = None
    for index, lists in enumerate([[[0, 1, 2], [-1, -1, -1]], [[9, 4, -1], [-1, -1, -1]]]):
        plan = mla_kernels.plan_sparse(cache, ints(lists), heads=4)
        out = result[0] if result else torch.empty(2, 4, 512, device=DEVICE)
        own = sinks if index == sunk else None
        result = mla_kernels.attend(query, cache, plan, SCALE, sinks=own, prior=result, out=out)
    seen = [[0, 1, 2, 9, 4], []]
    assert worst_error(result[0], query, cache[0], seen, sinks) <= BOUND
    expected = log_sums(query, cache[0], seen).logaddexp(sinks.double())
    torch.testing.assert_close(result[1].double(), expected, atol=0.01, rtol=0.001)


def test_sinks_that_are_not_finite_reach_only_their_heads():
    query, cache = normal(2, 3, 576), normal(1, 16, 576)
    plan = mla_kernels.plan(cache, ints([[0], [0]]), ints([16, 0]), heads=3)
    plain, plain_lse = mla_kernels.attend(query, cache, plan, SCALE)
    sinks = torch.tensor([-math.inf, math.inf, math.nan], device=DEVICE)
    out, lse = mla_kernels.attend(query, cache, plan, SCALE, sinks=sinks)
    assert torch.equal(out[:, 0], plain[:, 0]) and torch.equal(lse[:, 0], plain_lse[:, 0])
    assert not out[:, 1].any() and lse[:, 1].isposinf().all()
    assert out[:, 2].isnan().all() and lse[:, 2].isnan().all()


def test_sinks_and_a_prior_result_compile():
    def call(query, cache, lists, sinks):
        plan = mla_kernels.plan_sparse(cache, lists, heads=4)
        first = mla_kernels.attend(query, cache, plan, SCALE, out=query[..., :512].float())
        return mla_kernels.attend(query, cache, plan, SCALE, sinks=sinks, prior=first)

    tensors = normal(1, 4, 576), normal(1, 16, 576), ints([[3, 1]]), random_sinks(4)
    compiled = torch.compile(call, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(*tensors), call(*tensors), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("message", "given"),
    [
        ("sinks has shape", dict(sinks=normal(3).float())),
        ("sinks is torch.bfloat16", dict(sinks=normal(4))),
        (r"prior\[0\] is torch.bfloat16", dict(prior=(normal(1, 4, 512), normal(1, 4).float()))),
    ],
)
def test_wrong_ones_are_refused_by_name(message, given):
    cache = normal(1, 16, 576)
    plan = mla_kernels.plan_sparse(cache, ints([[0]]), heads=4)
    with pytest.raises((TypeError, ValueError), match=message):
        mla_kernels.attend(normal(1, 4, 576), cache, plan, SCALE, **given)
