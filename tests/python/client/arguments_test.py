"""Bad input gets an error that names it, and costs nothing. merge needs no server."""

import pickle

import ml_dtypes
import mla_client
import numpy as np
import pytest
from mla_client import Encoded, InvalidRequest, Tls, merge
from reference import SCALE, assert_holds, normal, prefilled

CODES = np.zeros((1, 576), np.uint8)


@pytest.fixture(scope="module")
def filled(three):
    with mla_client.Client(three[0].address) as client:
        yield client, *prefilled(client, 5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layer": 2}, "layer is 2, expected an integer from 0 to 1"),
        ({"layer": -1}, "layer is -1"),
        ({"layer": 0.5}, "layer is 0.5"),
        ({"sequences": []}, r"expected \(0, heads\)"),
        ({"sequences": ["id"]}, r"sequences\[0\] is 'id'"),
        ({"query": normal(2, 4)}, r"query has the leading axes \(2, 4\), expected \(1, heads\)"),
        ({"query": normal(1, 0)}, "query has the leading axes"),
        ({"query": normal(1, 4)[..., :512]}, "query has shape .* a last axis of 576"),
        ({"query": CODES[None]}, "query has dtype uint8"),
        ({"query": None}, "query has dtype object"),
        ({"query": normal(1, 129)}, "heads is 129"),
        ({"query": np.zeros((1, 8193, 1, 576), np.float16)}, "8193 tokens .* at most 8192"),
        ({"new_rows": normal(2)}, "new_rows has the leading axes"),
        ({"new_rows": CODES.view(ml_dtypes.float8_e4m3fn)}, "Encoded"),
        ({"new_rows": Encoded("fp8", CODES)}, "scales does not suit fp8"),
        ({"new_rows": Encoded("fp8", CODES, np.ones(2))}, "new_rows.scales is"),
        ({"new_rows": Encoded("fp8", CODES.view(ml_dtypes.float8_e4m3fnuz), 1)}, "fnuz, expected"),
        ({"new_rows": Encoded("flashmla", CODES)}, "a last axis of 656"),
        ({"new_rows": Encoded("int8", CODES)}, "format is 'int8'"),
        ({"softmax_scale": 0}, "softmax_scale is 0"),
        ({"softmax_scale": float("nan")}, "softmax_scale is nan"),
        ({"softmax_scale": None}, "softmax_scale is None"),
        ({"precision": "int4"}, "precision is 'int4'"),
        ({"output_dtype": "int8"}, "output_dtype is 'int8'"),
        ({"query_tokens": [-1]}, "query_tokens is"),
        ({"query_tokens": [2]}, r"expected \(2, heads\)"),
        ({"visible_rows": [7]}, r"visible_rows has 7 for sequences\[0\], expected 0 to 6"),
        ({"visible_rows": [1.0]}, "visible_rows has dtype float64"),
        ({"visible_rows": [1], "listed_rows": [[1]]}, "both given"),
        ({"visible_rows": [1], "parents": [-1]}, "visible_rows and parents are both given"),
        ({"parents": [0]}, r"parents has 0 for token 0 of sequences\[0\], expected -1 to -1"),
        ({"parents": [-2]}, "parents has -2"),
        ({"parents": [-1, 0]}, "parents has the leading axes"),
        ({"parents": [-1], "new_rows": None}, "expected new_rows"),
        ({"listed_rows": [[6]]}, "listed_rows has 6 .* expected -1 to 5"),
        ({"listed_rows": [[-2]]}, "listed_rows has -2"),
        ({"listed_rows": [[1 << 32]]}, "listed_rows has 4294967296"),
        ({"listed_rows": [[0] * 4097]}, "max_listed_rows"),
    ],
)
def test_a_bad_decode(filled, change, message):
    client, sequence, rows = filled
    good = {"sequences": [sequence], "layer": 0, "query": normal(1, 4), "new_rows": normal(1)}
    with pytest.raises(InvalidRequest, match=message):
        client.decode(**good | {"softmax_scale": SCALE} | change)
    assert_holds(client, sequence, 0, rows)


def test_other_bad_calls(filled, server):
    client, sequence, rows = filled
    twice = ([sequence] * 2, 0, normal(2, 1), normal(2))
    with mla_client.Client(server.address) as stranger:
        for call, message in [
            (lambda: sequence.write(0, normal(1), position=6), "position is 6, .* 0 to 5"),
            (lambda: sequence.write(0, normal(1, 1), position=0), "rows has the leading axes"),
            (lambda: sequence.read(0, 2, 4), "count is 4, .* 0 to 3"),
            (lambda: sequence.truncate(-1), "length is -1"),
            (lambda: sequence.reserve(1 << 40), "tokens is .* to 1048576"),
            (lambda: sequence.fork(length=6), "length is 6"),
            (lambda: sequence.move("127.0.0.1:1"), "not one of the client's servers"),
            (lambda: client.sequence(""), "sequence_id has 0 bytes"),
            (lambda: client.sequence("é" * 129), "sequence_id has 258 bytes"),
            (lambda: client.sequence("\ud800"), "surrogate"),
            (lambda: client.sequence(7), "sequence_id is of type int"),
            (lambda: client.sequence(spread=0), "spread is 0"),
            (lambda: sequence.truncate([1, 2, 3]), "length has 3 entries, expected 2"),
            (lambda: sequence.truncate({0: 5, 1: 4}), "length is a dict, expected an integer"),
            (lambda: client.truncate([sequence], {0: 5}), "lengths is a dict"),
            (lambda: client.read([sequence], counts={2}), "counts is a set"),
            (lambda: client.create("one id"), "ids is 'one id'"),
            (lambda: client.create([None]), "sequence_id is of type NoneType"),
            (lambda: client.fork([sequence], lengths=[1, 2]), "lengths has 2 entries, expected 1"),
            (lambda: client.write([sequence], [normal(3)], positions=0), r"expected \(2, n\)"),
            (lambda: client.write([sequence] * 2, normal(2, 2, 1)), "appears twice"),
            (lambda: client.read([sequence], layers=[0, 0]), "each once"),
            (lambda: client.read([sequence], layers=0), "layers is 0, expected a list"),
            (lambda: client.truncate([sequence, sequence], 0), "appears twice"),
            (lambda: client.keep([sequence], [[0]]), "does not end with a draft"),
            (lambda: client.keep([sequence], [0]), r"paths\[0\] has shape"),
            (lambda: client.keep([sequence] * 2, {(0,), (0, 1)}), "paths is a set"),
            (lambda: client.create(tokens={(1, 2), (3, 4)}), "tokens is a set"),
            (lambda: client.publish([sequence] * 2, {(1, 2), (3, 4)}), "tokens is a set"),
            (lambda: client.create({"a", "b"}, tokens=[[1], [2]]), "ids is a set"),
            (lambda: client.fork([sequence] * 2, ids={"a", "b"}), "ids is a set"),
            (lambda: client.read([sequence], layers={0, 1}), "layers is a set"),
            (lambda: client.readers([sequence.id]), "share"),
            (lambda: client.empty((2, -1)), "an axis of shape is -1"),
            (lambda: client.decode(sequence, *twice[1:], softmax_scale=1), "a list of them"),
            (lambda: client.decode(*twice, softmax_scale=1), "appears twice"),
            (lambda: stranger.decode(*twice, softmax_scale=1), "expected this client's"),
        ]:
            with pytest.raises(InvalidRequest, match=message):
                call()
        for owner in (client, stranger):
            with pytest.raises(mla_client.SequenceExists):
                owner.sequence(sequence.id)
    assert_holds(client, sequence, 0, rows)


@pytest.mark.parametrize(
    ("addresses", "options", "message"),
    [
        ([], {}, "addresses is empty"),
        ("localhost", {}, "expected HOST:PORT"),
        ("http://localhost:1", {}, "expected HOST:PORT"),
        ("localhost:65536", {}, "expected HOST:PORT"),
        ("localhost:1", {"transport": "udp"}, "transport is 'udp'"),
        ("localhost:1", {"timeout_seconds": 0}, "timeout_seconds is 0"),
        ("localhost:1", {"retry_seconds": float("nan")}, "retry_seconds is nan"),
        ("localhost:1", {"give_up": "no"}, "give_up is 'no'"),
        ("localhost:1", {"chunk_bytes": 1}, "chunk_bytes is 1"),
        ("localhost:1", {"token_file": "/dev/null"}, "printable ASCII"),
        ("localhost:1", {"tls": True}, "expected a Tls"),
        ("localhost:1", {"tls": Tls(ca=__file__)}, "expected PEM certificates"),
        ("localhost:1", {"tls": Tls(cert=__file__)}, "both or neither"),
        ("localhost:1", {"tls": Tls(cert=__file__, key=__file__)}, "its unencrypted key"),
    ],
)
def test_bad_options(addresses, options, message):
    with pytest.raises(InvalidRequest, match=message):
        mla_client.Client(addresses, **options)


def test_a_loss_can_be_sent_to_another_process():
    assert pickle.loads(pickle.dumps(mla_client.SequenceLost("why", ("a",)))).sequence_ids == ("a",)


def shard(value, lse):
    return np.full((3, 512), value, np.float32), np.full(3, lse, np.float32)


@pytest.mark.parametrize("offset", [0, 1000, -1000])
def test_merge_weighs_by_log_sum_exp_and_ignores_empty_shards(offset):
    shards = [shard(np.nan, -np.inf), shard(0, offset + np.log(2)), shard(1, offset + np.log(8))]
    output, lse = merge(shards)
    np.testing.assert_allclose(output, 0.8, rtol=1e-4)
    np.testing.assert_allclose(lse, offset + np.log(10), rtol=1e-6)


def test_merge_at_the_edges():
    output, lse = merge([shard(np.nan, -np.inf), shard(0, -np.inf)])
    assert not output.any() and np.isneginf(lse).all()
    for poisoned in (shard(np.nan, 0), shard(1, np.nan)):
        assert np.isnan(merge([shard(1, 0), poisoned]).output).all()
    with pytest.raises(InvalidRequest, match="shards is empty"):
        merge([])
    with pytest.raises(InvalidRequest, match=r"shards\[1\] has shapes"):
        merge([shard(1, 0), (np.zeros((3, 512)), np.zeros(1))])


def test_a_server_too_old_for_listed_rows_is_not_asked(connect, proxy, monkeypatch):
    forward = proxy._forward

    def as_old_server(method, request):
        *status, reply = forward(method, request)
        if method == "GetInfo":
            info = mla_client.contract.response(method, reply)
            info.limits.ClearField("max_listed_rows")
            reply = info.SerializeToString()
        return *status, reply

    monkeypatch.setattr(proxy, "_forward", as_old_server)
    client = connect(proxy)
    with client.sequence() as sequence, pytest.raises(InvalidRequest, match="no sparse attention"):
        client.decode([sequence], 0, normal(1, 4), listed_rows=[[-1]], softmax_scale=SCALE)
    assert proxy.calls["Decode"] == 0
