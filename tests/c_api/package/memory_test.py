"""Tensors that overlap, move or have no memory, and plans that reach other threads or processes."""

import math
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import mla_kernels
import pytest
import torch
from mla_kernels.flash_mla import flash_mla_with_kvcache, get_mla_metadata
from paged import DEVICE, SCALE, block_table, check, ints, normal, rows_seen
from torch.testing._internal.two_tensor import TwoTensor

LENGTHS = [70, 0, 200, 1]


def new_step():
    step = SimpleNamespace(query=normal(4, 3, 576), cache=normal(13, 16, 576))
    step.table, step.lengths = block_table(LENGTHS, 13, 16), ints(LENGTHS)
    step.plan = mla_kernels.plan(step.cache, step.table, step.lengths, heads=3)
    step.seen = rows_seen(step.table, LENGTHS, 16)
    return step


def attend(step, **options):
    return mla_kernels.attend(step.query, step.cache, step.plan, SCALE, **options)


def freed(tensor):
    tensor = tensor.clone()
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize("spoil", [freed, lambda tensor: TwoTensor(tensor, tensor)])
def test_an_optional_tensor_with_no_memory_is_not_taken_for_none(spoil):
    step = new_step()
    query, cache, table, lengths = step.query, step.cache, step.table, step.lengths
    sinks, rotary, rows = normal(3).float(), normal(4, 3, 64), normal(4, 576)
    calls = [
        ("sinks", sinks, lambda t: attend(step, sinks=t)),
        ("query_scales", normal(4, 3).float(), lambda t: attend(step, query_scales=t)),
        ("hidden_rows", lengths.long(), lambda t: attend(step, hidden_rows=t)),
        (
            "query_rotary",
            rotary,
            lambda t: mla_kernels.attend((query[..., :512], t), cache, step.plan, SCALE),
        ),
        (
            "visible_rows",
            lengths,
            lambda t: mla_kernels.plan(cache, table, lengths, heads=3, visible_rows=t),
        ),
        ("lengths", lengths, lambda t: mla_kernels.plan_sparse(cache, table, t, heads=3)),
        (
            "rotary",
            rotary[:, 0],
            lambda t: mla_kernels.write_rows(cache, lengths, (rows[:, :512], t)),
        ),
        ("skipped", ints(0), lambda t: mla_kernels.write_rows(cache, lengths, rows, skipped=t)),
    ]
    for name, tensor, call in calls:
        call(tensor.clone())  # What it passes must not excuse the next call.
        with pytest.raises(ValueError, match=f"{name} has no memory"):
            call(spoil(tensor))


def test_the_drop_in_refuses_sinks_in_a_wrapper():
    step, sinks = new_step(), normal(3).float()
    tensors = step.query[:, None], step.cache[:, :, None], step.table, step.lengths
    flash_mla_with_kvcache(*tensors, 512, *get_mla_metadata(), attn_sink=sinks)
    with pytest.raises(ValueError, match="sinks has no memory"):
        flash_mla_with_kvcache(
            *tensors, 512, *get_mla_metadata(), attn_sink=TwoTensor(sinks, sinks)
        )


def test_an_output_may_overlap_neither_itself_nor_a_query_that_is_still_read():
    step = new_step()
    with pytest.raises(ValueError, match="outputs that do not overlap"):
        attend(step, out=normal(6, 512).as_strided((4, 3, 512), (512, 512, 1)))
    with pytest.raises(ValueError, match="output is over part of the query"):
        attend(step, out=step.query.view(-1)[-12 * 512 :].view(4, 3, 512))
    query = step.query.clone()
    check(attend(step, out=step.query[..., :512]), query, step.cache, step.seen)


def test_a_prior_result_may_lie_anywhere():
    step = new_step()
    out, lse = attend(step, out=normal(4, 3, 512).float())
    expected = attend(step, prior=(out, lse))
    shifted = normal(1 + out.numel()).float()[1:].view_as(out).copy_(out)
    for equal in (shifted, out.mT.contiguous().mT):
        torch.testing.assert_close(attend(step, prior=(equal, lse)), expected, rtol=0, atol=0)


@pytest.mark.parametrize("parts", [False, True])
def test_rows_move_within_their_cache(parts):
    cache = normal(13, 16, 576)
    rows = cache.flatten(0, 1)
    expected = torch.cat([rows[:1], rows[:-1]])
    source = rows[:-1].split([512, 64], dim=1) if parts else rows[:-1]
    mla_kernels.write_rows(cache, torch.arange(1, 208, device=DEVICE), source)
    assert torch.equal(rows, expected)


def test_a_plan_outlives_its_tables_and_follows_a_cache_that_moves():
    step = new_step()
    attend(step)
    step.table.fill_(-1)
    step.lengths.untyped_storage().resize_(0)
    step.cache.set_(normal(13, 16, 576))
    check(attend(step), step.query, step.cache, step.seen)
    step.cache.resize_(12, 16, 576)
    with pytest.raises(ValueError, match="cache has format, pages"):
        attend(step)


def test_threads_share_a_device():
    def run(step):
        return [attend(step) for _ in range(5)]

    steps = [new_step() for _ in range(4)]
    with ThreadPoolExecutor(len(steps)) as pool:
        for step, results in zip(steps, pool.map(run, steps), strict=True):
            for result in results:
                check(result, step.query, step.cache, step.seen)


@pytest.mark.skipif(DEVICE == "cpu", reason="streams need a GPU, and MLA_TEST_BACKEND")
def test_calls_that_wait_on_many_streams_keep_their_own_tensors():
    """The cuda backend reuses a graph for each stream and series of kernels, and keeps only 64."""
    steps, sinks = [new_step() for _ in range(3)], normal(3).float().fill_(-math.inf)
    results = []
    torch.cuda.synchronize()
    for _ in range(32):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(20_000_000)
            for step in steps:
                parts = step.query.split([512, 64], dim=2)
                results.append((step, attend(step)))
                results.append((step, attend(step, sinks=sinks)))
                results.append((step, mla_kernels.attend(parts, step.cache, step.plan, SCALE)))
    torch.cuda.synchronize()
    for step, result in results:
        check(result, step.query, step.cache, step.seen)


@pytest.mark.skipif(DEVICE != "cpu", reason="only there do plans depend on the process")
def test_a_process_with_other_threads_refuses_a_plan_and_makes_its_own():
    program = """if True:
        import os, pickle, sys, mla_kernels, pytest, torch
        step = pickle.load(sys.stdin.buffer)
        def plan():
            return mla_kernels.plan(step.cache, step.table, step.lengths, heads=3)
        def attend(plan):
            return mla_kernels.attend(step.query, step.cache, plan, 0.1)[1]
        torch.set_num_threads(3)
        inherited = plan()
        expected = attend(inherited)
        if os.fork() == 0:
            torch.set_num_threads(1)
            assert torch.allclose(attend(plan()), expected, atol=0.01)
            with pytest.raises(ValueError, match="another number of threads"):
                attend(inherited)
            os._exit(0)
        sys.exit(os.wait()[1] != 0)
    """
    subprocess.run([sys.executable, "-c", program], input=pickle.dumps(new_step()), check=True)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_there_are_no_gradients_in_any_mode(mode):
    step = new_step()
    query = step.query
    for step.query in (query.clone().requires_grad_(), torch.nn.Parameter(query)):
        with mode():
            result = attend(step, sinks=torch.nn.Parameter(normal(3).float().fill_(-math.inf)))
        assert not result[0].requires_grad
        check(result, query, step.cache, step.seen)
