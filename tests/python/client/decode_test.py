"""Answers from one healthy server."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import mla_client
import numpy as np
import pytest
from mla_client import Encoded, contract, plan
from reference import (
    BF16,
    SCALE,
    assert_attends,
    assert_holds,
    generator,
    normal,
    pages_used,
    prefilled,
    step,
)


def test_info_needs_no_proxy_and_sequences_are_released(connect, server, monkeypatch):
    for name in ("http_proxy", "https_proxy", "grpc_proxy"):
        monkeypatch.setenv(name, "http://127.0.0.1:1")
    monkeypatch.setenv("no_proxy", "")
    client = connect(server)
    info = client.info()
    assert (info.address, info.backend, info.kv_format) == (server.address, "cpu", "bf16")
    assert (info.layers, info.limits.max_heads) == (2, 128)

    with pytest.raises(KeyError), client.sequence() as sequence:
        sequence.write(0, normal(17))
        assert (sequence.lengths, sequence.length, pages_used(client)) == ((17, 0), 0, [2])
        raise KeyError
    assert pages_used(client) == [0]
    with pytest.raises(mla_client.InvalidRequest, match="has been released"):
        sequence.write(0, normal(1))

    with connect(server) as other:
        prefilled(other, 5)
    assert pages_used(client) == [0]
    with pytest.raises(mla_client.InvalidRequest, match="closed"):
        other.info()


def test_ragged_causal_batch_with_rollback(connect, server, transport):
    client = connect(server, transport=transport)
    sequences, rows = zip(*(prefilled(client, length) for length in (0, 15, 200)), strict=True)
    counts = [3, 1, 8]
    query, new = normal(12, 4) / 4, normal(12)
    output, lse = client.decode(
        list(sequences), 1, query, new, softmax_scale=SCALE, query_tokens=counts
    )
    token = 0
    for sequence, old, count in zip(sequences, rows, counts, strict=True):
        for own in range(count):
            seen = np.vstack([old, new[token : token + own + 1]])
            assert_attends(output[token + own], lse[token + own], query[token + own], seen)
        assert sequence.lengths == (len(old), len(old) + count)
        token += count

    sequences[2].truncate(202)
    [longer] = step(client, [sequences[2]], [np.vstack([rows[2], new[4:6]])], layer=1)
    assert_holds(client, sequences[2], 1, longer)
    sequences[2].write(1, new, position=7)
    assert_holds(client, sequences[2], 1, np.vstack([rows[2][:7], new]))


def test_a_write_of_no_rows_cuts_the_layer_on_the_server_too(connect, server, transport):
    client = connect(server, transport=transport)
    sequence, rows = prefilled(client, 9)
    sequence.write(0, rows[:0], position=3)
    sequence.detach()
    assert client.attach(sequence.id).lengths == (3, 9)


@pytest.mark.parametrize("spread", [1, 3])
def test_tokens_see_just_the_rows_asked_for(connect, three, transport, spread):
    client = connect(*three, transport=transport)
    sequence, rows = prefilled(client, 100, spread=spread, stripe_rows=8)
    query = normal(1, 3, 2) / 4
    visible = np.array([[0, 100, 9]])
    output, lse = client.decode([sequence], 0, query, softmax_scale=SCALE, visible_rows=visible)
    for token, count in enumerate(visible[0]):
        assert_attends(output[0, token], lse[0, token], query[0, token], rows[:count])

    new = normal(1, 3)
    listed = np.array([[[100, -1, 5, 5, 64], [-1] * 5, [102, 0, 17, -1, 31]]])
    output, lse = client.decode([sequence], 0, query, new, softmax_scale=SCALE, listed_rows=listed)
    rows = np.vstack([rows, new[0]])
    for token, own in enumerate(listed[0]):
        assert_attends(output[0, token], lse[0, token], query[0, token], rows[own[own >= 0]])


@pytest.mark.parametrize("dtype", [BF16, np.float16, np.float32, np.float64, ">f4"])
def test_any_float_array_in_any_memory_order(server, transport, dtype):
    rows = np.asfortranarray((np.round(normal(40) * 16) / 16).astype(dtype))[::-2]
    query = (np.round(normal(3, 1) * 16) / 64).astype(dtype).swapaxes(0, 1)
    with mla_client.Client(server.address, transport=transport) as client:
        sequence = client.sequence()
        sequence.write(0, rows)
        output, lse = client.decode([sequence], 0, query, softmax_scale=SCALE)
        client.decode([sequence], 0, normal(1, 3), softmax_scale=SCALE)  # Must not alter them.
    assert (output.dtype, lse.dtype) == (dtype, np.float32) and output.flags.writeable
    assert_attends(output[0], lse[0], query[0], rows)


def encoded_rows(count):
    """The same values in every format, each made without the package's help."""
    codes = generator.integers(0, 16, (count, 576), np.uint8)
    values = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)[codes & 7] * np.where(
        codes & 8, -1, 1
    )
    scales = 2.0 ** -generator.integers(1, 4, count).astype(np.float32)
    rows = (values * scales[:, None]).astype(np.float32)
    e4m3 = values.astype(ml_dtypes.float8_e4m3fn)
    flashmla = [e4m3[:, :512], scales[:, None].repeat(4, 1), rows[:, 512:].astype(BF16)]
    exponents = (127 + np.log2(scales)).astype(np.uint8)[:, None].repeat(18, 1)
    return rows, [
        Encoded("bf16", rows.astype(BF16)),
        Encoded("fp8", e4m3, scales),
        Encoded("fp8", (rows * 8).astype(ml_dtypes.float8_e4m3fn).view(np.uint8), 0.125),
        Encoded("mxfp4", codes[:, ::2] | codes[:, 1::2] << 4, exponents),
        Encoded("fp8_fnuz", values.astype(ml_dtypes.float8_e4m3fnuz), scales[:, None]),
        Encoded("flashmla", np.hstack([part.copy().view(np.uint8) for part in flashmla])),
    ]


def test_rows_and_queries_that_are_already_encoded(server, transport):
    rows, formats = encoded_rows(20)
    with mla_client.Client(server.address, transport=transport, chunk_bytes=4096) as client:
        sequences = [client.sequence() for _ in rows]
        for encoded in formats:
            np.testing.assert_array_equal(encoded.to_float32(), rows)
            with client.sequence() as sequence:
                sequence.write(0, encoded)
                assert_holds(client, sequence, 0, rows)
            client.decode(sequences, 1, normal(20, 1), encoded, softmax_scale=SCALE)
            np.testing.assert_array_equal(sequences[7].read(1).to_float32()[-1], rows[7])

        fp8 = formats[1]
        query = Encoded("fp8", fp8.data[None], fp8.scales[None])
        output, lse = client.decode(sequences[7:8], 1, query, softmax_scale=SCALE)
        assert output.dtype == BF16
        assert_attends(output[0], lse[0], rows, rows[[7] * len(formats)])


def test_calls_past_the_limits_of_one_message(connect, server, transport):
    client = connect(server, transport=transport)
    sequence, rows = prefilled(client, 3)
    # More items than a call takes, and more bytes each way than gRPC takes by default.
    query = normal(1, 5).astype(BF16).repeat(1030, axis=0)
    query[-1] = -query[-1]
    output, lse = client.decode([sequence] * 1030, 0, query, softmax_scale=SCALE)
    for index in (0, 1023, 1029):
        assert_attends(output[index], lse[index], query[index], rows)


@pytest.mark.parametrize(("spread", "as_released"), [(1, False), (1, True), (2, False)])
def test_long_items_are_cut(connect, three, make_proxy, monkeypatch, spread, as_released):
    monkeypatch.setattr(plan, "CALL_BYTES", 400_000)
    proxies = [make_proxy(server) for server in three[:spread]]
    proxies[0].as_released = as_released
    client = connect(*proxies)
    filled = [prefilled(client, length, spread=spread, stripe_rows=7) for length in (30, 5, 0)]
    counts = [100, 1, 70]
    query, new = normal(171, 2) / 4, normal(171)
    proxies[0].plan("Decode", "delay", None, "drop")
    output, lse = client.decode(
        [it for it, _ in filled], 0, query, new, softmax_scale=SCALE, query_tokens=counts
    )
    assert proxies[0].calls["Decode"] >= 2 + (2 if as_released else 4)
    proxies[0].deliver()
    starts = np.cumsum([0, *counts])
    for (sequence, old), first, end in zip(filled, starts, starts[1:], strict=False):
        for token in range(first, end):
            seen = np.vstack([old, new[first : token + 1]])
            assert_attends(output[token], lse[token], query[token], seen)
        assert_holds(client, sequence, 0, seen)


def test_the_longest_item_is_one_call(proxy):
    with mla_client.Client(proxy.address) as client:
        sequence, query = client.sequence(), normal(1, 1, 1).astype(BF16).repeat(8192, axis=1)
        rows = normal(1, 64).astype(BF16).repeat(128, axis=1)
        visible = np.minimum(np.arange(1, 8193), 100)[None]  # Spares a CPU most of the work.
        visible[0, -1] = 8192
        output, lse = client.decode(
            [sequence], 0, query, rows, softmax_scale=SCALE, visible_rows=visible
        )
    assert proxy.calls["Decode"] == 1 and sequence.lengths == (8192, 0)
    for token in (0, 5000, 8191):
        seen = rows[0, : visible[0, token]]
        assert_attends(output[0, token], lse[0, token], query[0, token], seen)


def test_no_tokens_give_an_empty_result(connect, proxy):
    client = connect(proxy)
    (idle, rows), (busy, other) = prefilled(client, 3), prefilled(client, 4)
    for sequences, tokens, counts in (([], (0,), None), ([], (0,), []), ([idle], (1, 0), None)):
        query, new = normal(*tokens, 4).astype(BF16), normal(*tokens)
        output, lse = client.decode(
            sequences, 0, query, new, softmax_scale=SCALE, query_tokens=counts
        )
        assert (output.shape, output.dtype, lse.shape) == ((*tokens, 4, 512), BF16, (*tokens, 4))
    assert proxy.calls["Decode"] == 0
    query, new = normal(1, 2), normal(1)
    output, lse = client.decode(
        [idle, busy], 0, query, new, softmax_scale=SCALE, query_tokens=[0, 1]
    )
    assert_attends(output[0], lse[0], query[0], np.vstack([other, new]))
    assert_holds(client, idle, 0, rows)


def test_a_token_is_planned_once_but_never_after_a_change(three, make_proxy, monkeypatch):
    def counted(self, *arguments):
        made.append(self)
        make(self, *arguments)

    made, make = [], plan.Plan.__init__
    monkeypatch.setattr(plan.Plan, "__init__", counted)
    proxy = make_proxy(three[0])
    with mla_client.Client([proxy.address, three[1].address], retry_seconds=0) as client:
        batch, rows = client.create(2, on=proxy.address), [normal(0)] * 2
        layers = [step(client, batch, rows, layer) for layer in range(2)]
        assert len(made) == 1

        # A repeat needs a new revision, or the first attempt's late rows would replace its own.
        layers[0] = step(client, batch, layers[0], 0)
        proxy.plan("Decode", "delay")
        with pytest.raises(mla_client.Unavailable):
            step(client, batch, layers[1], 1)
        layers[1] = step(client, batch, layers[1], 1)
        assert proxy.deliver() == ["ABORTED"]

        for change in (batch[1].move, batch.reverse):
            layers[0] = step(client, batch, layers[0], 0)
            change()
            layers = [it[::-1] for it in layers] if change == batch.reverse else layers
            layers[1] = step(client, batch, layers[1], 1)
        assert_holds(client, batch[0], 1, layers[1][0])


def test_forks_share_pages_and_then_differ(connect, server):
    client = connect(server)
    parent, rows = prefilled(client, 40)
    with parent.fork() as whole, parent.fork("prefix", length=20) as prefix:
        assert (pages_used(client), prefix.id) == ([3], "prefix")
        after = step(client, [parent, whole, prefix], [rows, rows, rows[:20]])
        parent.release()
        assert_holds(client, whole, 0, after[1])
        assert_holds(client, prefix, 1, rows[:20])
    assert pages_used(client) == [0]


def test_a_full_cache_refuses_and_a_reservation_holds(connect, start_server):
    client = connect(start_server(f"--cache-bytes={4 * 16 * 2 * 1152}"), chunk_bytes=8192)
    reserved, other = client.sequence(), client.sequence()
    reserved.reserve(32)
    rows = normal(40)
    with pytest.raises(mla_client.CacheFull):
        other.write(0, rows)
    with pytest.raises(mla_client.CacheFull):
        reserved.reserve(33)
    assert_holds(client, other, 0, rows[:0])
    reserved.write(0, rows[:32])
    reserved.release()
    other.write(0, rows)
    assert_holds(client, other, 0, rows)


def test_an_answer_that_cannot_be_returned_appends_nothing(server):
    with mla_client.Client(server.address) as client, client.sequence() as sequence:
        query, too_large = np.zeros((1, 1, 576), np.float16), np.full((1, 576), 1e6)
        with np.errstate(over="raise"), pytest.raises(FloatingPointError):
            client.decode([sequence], 0, query, too_large, softmax_scale=SCALE)
        assert sequence.lengths == (0, 0)


def outlier_case():
    """One column is 100 times the others, and the servers' parts of it largely cancel."""
    rows, query = normal(1024), normal(1, 128)
    rows[:, 3] = (rows[:, 3] * 100).astype(BF16)
    query[..., 3] = 0
    return rows, query.astype(BF16)


def test_a_spread_sequence_is_as_accurate_as_a_whole_one(connect, three, transport):
    client = connect(*three, transport=transport)
    sequence = client.sequence(spread=3, stripe_rows=16)
    for _ in range(8):
        rows, query = outlier_case()
        sequence.write(0, rows, position=0)
        output, lse = client.decode([sequence], 0, query, softmax_scale=SCALE)
        assert output.dtype == BF16
        assert_attends(output[0], lse[0], query[0], rows)


@pytest.mark.parametrize("output_dtype", ["float32", np.float32, np.dtype("f4")])
def test_float32_outputs_are_not_rounded(connect, three, transport, output_dtype):
    client = connect(*three[:2], transport=transport)
    sequences = [client.sequence(on=server.address) for server in three[:2]]
    for sequence in sequences:
        sequence.write(0, np.repeat([[1.0], [2**-10]], 576, axis=1))
    query = np.zeros((2, 1, 576), BF16)
    output, _ = client.decode(sequences, 0, query, softmax_scale=1, output_dtype=output_dtype)
    assert output.dtype == np.float32
    np.testing.assert_allclose(output, (1 + 2**-10) / 2, rtol=1e-5)  # bf16 would give a half.


def test_precision_bf16_reaches_the_server(connect, proxy, monkeypatch):
    def note_precision(method, request):
        if method == "Decode":
            sent.append(contract.MESSAGES["DecodeRequest"].FromString(request).precision)
        return forward(method, request)

    sent, forward = [], proxy._forward
    monkeypatch.setattr(proxy, "_forward", note_precision)
    client = connect(proxy)
    (sequence, rows), query = prefilled(client, 100), normal(1, 4)
    output, lse = client.decode([sequence], 0, query, softmax_scale=SCALE, precision="bf16")
    assert_attends(output[0], lse[0], query[0], rows, bound=0.02)
    assert sent == [contract.ENUMS["PRECISION_BF16"]]


def test_a_released_server_is_not_asked_for_what_it_lacks(connect, three, make_proxy, caplog):
    proxies = [make_proxy(server) for server in three[:2]]
    proxies[0].as_released = True
    client = connect(*proxies)
    sequence, _ = prefilled(client, 5, on=proxies[0].address)
    for newer in ({"precision": "bf16"}, {"output_dtype": "float32"}):
        with pytest.raises(mla_client.InvalidRequest, match="too old"):
            client.decode([sequence], 0, normal(1, 1), softmax_scale=SCALE, **newer)
    assert proxies[0].calls["Decode"] == 0
    spread, rows = prefilled(client, 9, spread=2, stripe_rows=2)
    for _ in range(2):
        [rows] = step(client, [spread], [rows])
    assert caplog.text.count("spread sequences may pass the accuracy bound") == 1


def test_threads_share_a_client(server, transport):
    def generate(_):
        sequence, rows = prefilled(client, 4)
        for _ in range(5):
            [rows] = step(client, [sequence], [rows])
        return sequence.lengths

    with (
        mla_client.Client(server.address, transport=transport) as client,
        ThreadPoolExecutor(20) as threads,
    ):
        assert set(threads.map(generate, range(20))) == {(9, 4)}


def test_tasks_share_a_client_and_a_sequence_s_layers(server, transport):
    async def generate(client):
        rows, query = normal(9), normal(1, 2)
        async with client.sequence() as sequence:
            await asyncio.gather(*(sequence.write(layer, rows[:8]) for layer in range(2)))
            async with sequence.fork() as fork:
                output, lse = await client.decode([fork], 1, query, rows[8:], softmax_scale=SCALE)
        assert_attends(output[0], lse[0], query[0], rows)

    async def main():
        async with mla_client.AsyncClient(server.address, transport=transport) as client:
            await asyncio.gather(*(generate(client) for _ in range(40)))
            return (await client.info()).sequences

    assert asyncio.run(main()) == 0


def test_shared_memory_over_a_unix_socket_or_not_at_all(connect, start_server, folder):
    client = connect(start_server(f"--listen=unix:{folder}/s"), transport="shm")
    sequence, rows = prefilled(client, 1000)  # Outgrows the first region.
    assert_holds(client, sequence, 0, rows)
    client = connect(start_server("--allow-shared-memory=false"), transport="shm")
    with pytest.raises(mla_client.InvalidRequest, match="--allow-shared-memory"):
        prefilled(client, 1)
