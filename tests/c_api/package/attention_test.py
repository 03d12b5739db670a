"""The package's functions, in eager mode."""

import re
from pathlib import Path

import mla_kernels
import pytest
import torch
from mla_kernels._host_plan import HostPlan
from paged import DEVICE, SCALE, block_table, check, ints, normal, rows_seen

LENGTHS = [70, 0, 200, 1]
FP4 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6]


def stored_values(cache, scales):
    if scales is None:
        return cache
    if cache.dtype == torch.float8_e4m3fn:
        return cache.float() * scales[..., None]
    codes = torch.stack([cache & 15, cache >> 4], dim=-1).flatten(-2).long()
    factors = (scales.float() - 127).exp2().repeat_interleave(32, dim=-1)
    return torch.tensor(FP4, device=DEVICE)[codes] * factors


@pytest.mark.parametrize(
    ("dtype", "width", "scale_shape", "rounding"),
    [
        (torch.bfloat16, 576, None, 0),
        (torch.float8_e4m3fn, 576, (5, 3, 48), 0.03),
        (torch.float8_e4m3fn, 576, (), 0.03),
        (torch.uint8, 288, (5, 3, 48, 18), 0.13),
    ],
)
def test_written_rows_are_attended_with_the_layer_inside_the_page(
    dtype, width, scale_shape, rounding
):
    layers = torch.zeros(5, 3, 48, width, dtype=dtype, device=DEVICE)
    cache, scales = layers[:, 1], None
    if scale_shape == ():
        scales = torch.tensor(0.02, device=DEVICE)
    elif scale_shape:
        kind = torch.uint8 if dtype == torch.uint8 else torch.float32
        scales = torch.zeros(scale_shape, dtype=kind, device=DEVICE)[:, 1]
    rows = normal(241, 576)
    slots = torch.randperm(241, device=DEVICE) - 1
    mla_kernels.write_rows(cache, slots, rows.split([512, 64], dim=1), cache_scales=scales)
    values = stored_values(cache, scales)
    lost = values.flatten(0, 1).float() - rows[slots.argsort()[1:]]
    assert lost.norm() <= rounding * rows.float().norm()
    assert not layers[:, ::2].view(torch.uint8).any()

    table, query = block_table(LENGTHS, 5, 48), normal(8, 5, 576)
    plan = mla_kernels.plan(cache, table, ints(LENGTHS), heads=5, query_tokens=2)
    result = mla_kernels.attend(query, cache, plan, SCALE, cache_scales=scales)
    check(result, query, values, rows_seen(table, LENGTHS, 48, 2))


@pytest.fixture
def cache():
    return normal(13, 16, 576)


@pytest.fixture
def table():
    return block_table(LENGTHS, 13, 16)


@pytest.fixture
def plan(cache, table):
    return mla_kernels.plan(cache, table, ints(LENGTHS), heads=3)


@pytest.mark.parametrize(
    "make",
    [
        lambda: normal(3, 4, 576).transpose(0, 1),
        lambda: normal(4, 3, 577)[..., 1:],
        lambda: normal(4, 3, 576, 2)[..., 0],
        lambda: normal(576).expand(4, 3, 576),
        lambda: normal(4, 3, 576, dtype=torch.float8_e4m3fn),
        lambda: normal(4, 3, 576, dtype=torch.float16),
        lambda: normal(4, 3, 576, dtype=torch.float32),
    ],
)
def test_any_query_whole_or_in_parts(cache, table, plan, make):
    query, seen = make(), rows_seen(table, LENGTHS, 16)
    check(mla_kernels.attend(query, cache, plan, SCALE), query.bfloat16(), cache, seen)
    scales, out = normal(4, 3, dtype=torch.float32), normal(3, 4, 512).float().transpose(0, 1)
    parts = query[..., :512], query[..., 512:]
    _, lse = mla_kernels.attend(parts, cache, plan, SCALE, query_scales=scales, out=out)
    check((out, lse), query.bfloat16() * scales[..., None], cache, seen)


def test_lists_skip_their_gaps_and_a_wrong_row_gives_nan(cache):
    lists, query = ints([[0, -1, 1], [-1, -1, -1], [207, 5, 9], [3, 208, 4]]), normal(4, 2, 576)
    plan = mla_kernels.plan_sparse(cache, lists, ints([3, 3, 2, 3]), heads=2)
    out, lse = mla_kernels.attend(query, cache, plan, SCALE)
    check((out[:3], lse[:3]), query[:3], cache, [[0, 1], [], [207, 5]])
    assert out[3].isnan().all()


def test_a_tree_of_drafts(cache):
    query, hidden = normal(3, 2, 576), ints([0, 0, 0b10]).long()
    plan = mla_kernels.plan(cache, ints([[0]]), ints([5]), heads=2, query_tokens=3)
    result = mla_kernels.attend(query, cache, plan, SCALE, hidden_rows=hidden)
    check(result, query, cache, [[0, 1, 2], [0, 1, 2, 3], [0, 1, 2, 4]])


@pytest.mark.parametrize("columns", [13, 0])
def test_an_empty_batch(cache, table, columns):
    plan = mla_kernels.plan(cache, table[:0, :columns], ints([]), heads=3)
    out, lse = mla_kernels.attend(normal(0, 3, 576), cache, plan, SCALE)
    assert (out.shape, lse.shape) == ((0, 3, 512), (0, 3))


def test_tables_and_lists_with_no_columns(cache):
    none, query = ints([[], []]), normal(2, 3, 576)
    plan = mla_kernels.plan_sparse(cache, none, heads=3)
    check(mla_kernels.attend(query, cache, plan, SCALE), query, cache, [[], []])
    plan = mla_kernels.plan(cache, none, ints([0, 1]), heads=3)
    out, lse = mla_kernels.attend(query, cache, plan, SCALE)
    check((out[:1], lse[:1]), query[:1], cache, [[]])
    assert out[1].isnan().all()
    index = normal(2, 1, 4, 128), normal(2, 1, 4).float(), normal(1, 16, 132).byte()
    slots, _ = mla_kernels.choose_rows(*index, none, ints([0, 1]), top_k=1)
    assert slots.flatten().tolist() == [-1, -2]


def test_the_benchmarks_plan(cache):
    table, query = block_table([20, 48], 13, 16), normal(4, 3, 576)
    plan = HostPlan(cache, table, [20, 48], 3, 2, "default")
    result = plan.attend(query, cache, None, SCALE, normal(4, 3, 512))
    check(result, query, cache, rows_seen(table, [20, 48], 16, 2))


def test_a_slot_outside_the_cache_is_reported_and_not_written(cache):
    before, skipped = cache.clone(), ints(0)
    mla_kernels.write_rows(cache, ints([208]), normal(1, 576), skipped=skipped)
    assert skipped == 1
    assert torch.equal(cache, before)
    if DEVICE == "cpu":
        with pytest.raises(ValueError, match="slots has -2, expected -1 to 207"):
            mla_kernels.write_rows(cache, ints([-2]), normal(1, 576))


def test_the_example_in_the_docs():
    page = (Path(__file__).parents[3] / "docs/library.md").read_text()
    names = {}
    first, *others = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    exec(first, names)
    values = names["cache"].float() * names["scales"][..., None]
    seen = [list(range(128)), list(range(128, 200))]
    check((names["out"], names["lse"]), names["query"], values, seen)
    exec("".join(others), names)
    assert names["slots"][1, 0, :73].tolist() == [*seen[1], -1]


def test_errors_name_the_argument(cache, table, plan):
    def refused(error, message, function, arguments, **changes):
        with pytest.raises(error, match=message):
            function(**arguments | changes)

    call = mla_kernels.plan, dict(cache=cache, block_table=table, lengths=ints(LENGTHS), heads=3)
    refused(TypeError, "block_table is torch.int64", *call, block_table=table.long())
    refused(ValueError, "block_table is on meta", *call, block_table=table.to("meta"))
    refused(ValueError, r"lengths has shape \(1,\), expected \(4,\)", *call, lengths=ints([1]))
    refused(ValueError, "heads is 129, expected 1 to 128", *call, heads=129)
    refused(TypeError, "heads is 3.0, expected an int", *call, heads=3.0)
    refused(TypeError, "query_tokens is None", *call, query_tokens=None)
    refused(ValueError, "precision is 'fast'", *call, precision="fast")
    refused(TypeError, "cache has rows of 576 x torch.float32", *call, cache=cache.float())
    refused(TypeError, "cache has rows of 584", *call, cache=normal(2, 2, 584, dtype=torch.uint8))
    refused(ValueError, "cache has strides", *call, cache=cache.transpose(0, 1))

    query = normal(4, 3, 576)
    call = mla_kernels.attend, dict(query=query, cache=cache, plan=plan, softmax_scale=SCALE)
    mla_kernels.attend(**call[1])  # What it passes must not excuse the next calls.
    refused(TypeError, "query is torch.float64", *call, query=query.double())
    refused(ValueError, r"query has shape \(4, 2, 576\)", *call, query=query[:, :2])
    refused(ValueError, "query is on meta", *call, query=query.to("meta"))
    refused(ValueError, "cache has format, pages", *call, cache=cache[:12])
    refused(ValueError, "cache_scales must be given", *call, cache_scales=normal(1).float())
    refused(ValueError, "out has strides", *call, out=normal(512).expand(4, 3, 512))
    refused(ValueError, "softmax_scale is 0", *call, softmax_scale=0)
    refused(TypeError, "softmax_scale is None", *call, softmax_scale=None)
    refused(TypeError, "query is of type list", *call, query=[query])
    refused(TypeError, "query is not a pair", *call, query=(query,))
    refused(TypeError, "prior is not a pair", *call, prior=query)
    refused(TypeError, "plan is of type Tensor", *call, plan=cache)
    fp8 = dict(cache=cache.to(torch.float8_e4m3fn), slots=ints([0]), rows=query[0, :1])
    refused(
        TypeError, "cache_scales is of type float", mla_kernels.write_rows, fp8, cache_scales=1.0
    )
    refused(TypeError, "slots is of type list", mla_kernels.write_rows, fp8, slots=[0])
