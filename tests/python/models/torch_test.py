"""torch tensors in, torch tensors out."""

import mla_client
import pytest
import torch
from mla_client import Encoded
from reference import SCALE, assert_attends, assert_holds, normal, prefilled


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_strided_tensors_that_require_gradients(connect, server, transport, dtype):
    client = connect(server, transport=transport)
    rows = (torch.from_numpy(normal(20)) * 16).round().div(16).to(dtype).T.contiguous().T
    query = rows[:6:2, None].div(4).transpose(0, 1).requires_grad_()
    assert not rows.is_contiguous() and not query.is_contiguous()
    halves = [client.sequence(), client.sequence()]
    halves[0].write(0, rows[:10])
    halves[1].write(0, rows[10:19])
    shards = [
        client.decode(
            halves[:1], 0, query, softmax_scale=torch.tensor(SCALE), visible_rows=torch.tensor([10])
        ),
        client.decode(halves[1:], 0, query, rows[19:], softmax_scale=SCALE),
    ]
    merged = mla_client.merge(shards)
    for output, lse in (*shards, merged):
        assert (output.dtype, lse.dtype) == (dtype, torch.float32)
    assert_attends(merged.output[0].float(), merged.lse[0], query[0].detach().float(), rows.float())


@pytest.mark.parametrize(
    ("name", "dtype"), [("fp8", torch.float8_e4m3fn), ("fp8_fnuz", torch.float8_e4m3fnuz)]
)
def test_float8_rows(connect, server, name, dtype):
    client = connect(server)
    codes = torch.from_numpy(normal(10)).to(dtype)[::2]
    sequence = client.sequence()
    sequence.write(0, Encoded(name, codes, torch.tensor(0.5)))
    assert_holds(client, sequence, 0, codes.float().numpy() / 2)


def test_token_ids(connect, start_server):
    client, ids = connect(start_server("--prefix-cache")), torch.arange(40)
    assert prefilled(client, 40)[0].publish(ids) == 32
    found = client.create(tokens=[ids.int(), ids[:20].tolist(), list(ids)])
    assert [sequence.length for sequence in found] == [32, 16, 32]


def test_a_tensor_over_shared_memory_is_used_in_place(server):
    with mla_client.Client(server.address, transport="shm") as client:
        sequence, rows = prefilled(client, 5)
        query = torch.from_numpy(client.empty((1, 4, 576), "int16")).view(torch.bfloat16)
        query[:] = torch.from_numpy(normal(1, 4))
        first = client.decode([sequence], 0, query, softmax_scale=SCALE)
        client.decode([sequence], 0, query.neg_(), softmax_scale=SCALE)  # Must not alter the first.
        assert client._inner._ledger.pool.locate(first.output.view(torch.int16).numpy())
    assert_attends(first.output[0].float(), first.lse[0], -query[0].float(), rows)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch has no GPU here")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_gpu_s_tensors_make_one_pinned_copy_each_way(connect, server, dtype):
    client = connect(server, transport="shm")
    sequence, rows = prefilled(client, 5)
    query, new = (torch.from_numpy(it).to("cuda", dtype) for it in (normal(1, 4), normal(1)))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        output, lse = client.decode([sequence], 0, query, new, softmax_scale=SCALE)
    copies = [event.name for event in profile.events() if event.name.startswith("Memcpy")]
    assert len(copies) == 4 and all("Pinned" in name for name in copies)  # One for each tensor.
    assert (output.device, output.dtype, lse.device) == (query.device, dtype, query.device)
    seen = torch.cat([torch.from_numpy(rows), new.float().cpu()])
    assert_attends(output[0].float().cpu(), lse[0].cpu(), query[0].float().cpu(), seen)
