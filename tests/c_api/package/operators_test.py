"""The custom operators, under PyTorch's own checks, its compiler and its graphs."""

import os

import mla_kernels
import pytest
import torch
from flash_mla_test import check_flash
from mla_kernels.flash_mla import flash_mla_with_kvcache, get_mla_metadata
from paged import DEVICE, SCALE, block_table, check, ints, normal, rows_seen
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode

# Inductor compiles C++ for a minute, so scripts/check-wheel asks for it.
COMPILER = os.environ.get("MLA_TEST_COMPILER", "aot_eager")


def test_opcheck():
    operators, cache, lengths = torch.ops.mla_kernels, normal(3, 16, 576), ints([20, 3])
    table = block_table([20, 3], 3, 16)
    plan = mla_kernels.plan(cache, table, lengths, heads=2)
    torch.library.opcheck(operators.plan, (table, lengths, None, plan._step))
    results = normal(2, 2, 512), normal(2, 2).float()
    tensors = normal(2, 2, 512), normal(2, 2, 64), None, cache, None, None, *results
    torch.library.opcheck(operators.attend, (plan._memory, plan._step, *tensors, SCALE))
    codes, scales = normal(3, 16, 576, dtype=torch.uint8), normal(3, 16).float()
    torch.library.opcheck(
        operators.write_rows, (codes, scales, lengths, normal(2, 576), None, ints(0))
    )


def layer(cache, table, lengths, slots, rows, query):
    mla_kernels.write_rows(cache, slots, rows)
    plan = mla_kernels.plan(cache, table, lengths, heads=2)
    return mla_kernels.attend(query * 2, cache, plan, SCALE)


def step_of(lengths, pages=6):
    """The arguments of `layer` after its cache, and a check of its result."""
    table = block_table(lengths, pages, 16)
    seen = rows_seen(table, lengths, 16)
    slots, rows, query = seen[0][-1:], normal(1, 576), normal(len(lengths), 2, 576)

    def verify(result, cache):
        assert torch.equal(cache.flatten(0, 1)[slots], rows)
        check(result, query * 2, cache, seen)

    return (table, ints(lengths), slots, rows, query), verify


def test_a_compiled_layer_serves_any_batch_table_and_cache():
    counter = CompileCounterWithBackend(COMPILER)
    compiled = torch.compile(layer, backend=counter, fullgraph=True)
    for items, pages in ((2, 6), (3, 7), (5, 12), (9, 8)):
        cache = normal(pages, 16, 576)
        arguments, verify = step_of([90 - 7 * item for item in range(items)], pages)
        verify(compiled(cache, *arguments), cache)
    assert counter.frame_count == 2  # For the first sizes, and then for any.


@pytest.mark.parametrize("invariant", [False, True])
@pytest.mark.parametrize(("page_tokens", "tokens", "heads"), [(16, 1, 2), (48, 3, 128)])
def test_the_compiler_knows_the_size_of_a_plan(page_tokens, tokens, heads, invariant):
    def sizes():
        cache = normal(9, page_tokens, 576)
        table, options = cache.new_zeros(5, 37).int(), dict(heads=heads, batch_invariant=invariant)
        plans = (
            mla_kernels.plan(cache, table, table[:, 0], query_tokens=tokens, **options),
            mla_kernels.plan_sparse(cache, table[:, None].expand(5, tokens, 37), **options),
        )
        return [len(plan._memory) for plan in plans]

    with FakeTensorMode():
        expected = sizes()
    assert sizes() == expected


def test_the_flash_mla_call_compiles():
    def call(*tensors):
        return flash_mla_with_kvcache(*tensors, 512, get_mla_metadata()[0], causal=True)

    tensors = (
        normal(2, 2, 4, 576),
        normal(3, 16, 2, 576),
        block_table([40, 0], 3, 16),
        ints([40, 0]),
    )
    compiled = torch.compile(call, backend=COMPILER, fullgraph=True)
    torch.testing.assert_close(compiled(*tensors), call(*tensors), rtol=0, atol=0)


@pytest.mark.skipif(DEVICE == "cpu", reason="graphs need a GPU, and MLA_TEST_BACKEND")
def test_a_graph_follows_new_lengths():
    cache, (captured, _) = normal(6, 16, 576), step_of([5, 5, 5])
    layer(cache, *captured)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = layer(cache, *captured)
    for lengths in ([96, 1, 50], [17, 0, 0]):
        arguments, verify = step_of(lengths)
        for old, new in zip(captured, arguments, strict=True):
            old.copy_(new)
        graph.replay()
        verify(result, cache)


@pytest.mark.skipif(DEVICE == "cpu", reason="graphs need a GPU, and MLA_TEST_BACKEND")
@pytest.mark.parametrize(("tokens", "heads"), [(1, 16), (2, 128)])
def test_a_graph_of_the_drop_in_ignores_the_stale_pages_of_its_padding(tokens, heads):
    """Page 40 is full of NaN, and those after it are outside the cache."""
    q, k_cache = normal(24, tokens, heads, 576), normal(41, 64, 1, 576)
    k_cache[40] = torch.nan
    table, seqlens = block_table([1] * 24, 40, 64), ints([1] * 24)

    def call():
        return flash_mla_with_kvcache(
            q, k_cache, table, seqlens, 512, *get_mla_metadata(), 1 / 24, True
        )

    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    for live in (24, 1, 13, 0, 5):
        lengths = torch.randint(40 * 64 + 1, (live,)).tolist() + [0] * (24 - live)
        pages = block_table(lengths, 40, 64)
        stale = ints([-1, 40, 41, 2**31 - 1])[torch.randint_like(pages, 4)]
        table.copy_(pages.where(pages >= 0, stale))
        seqlens.copy_(ints(lengths))
        graph.replay()
        check_flash(result, q, k_cache, rows_seen(pages, lengths, 64, tokens), 1 / 24)
