"""torch tensors in, torch tensors out."""

import mla_client
import pytest
import torch
from mla_client import Encoded
from reference import SCALE, assert_attends, assert_holds, normal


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
