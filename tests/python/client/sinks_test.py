"""Sinks count once, however a decode is cut, spread or merged."""

import mla_client
import numpy as np
import pytest
from mla_client import plan
from reference import BF16, SCALE, assert_attends, normal, prefilled

SINKS = np.array([-np.inf, 1, 4, 9], np.float32)


def test_each_layer_of_a_cut_extend_has_its_own(connect, server, transport, monkeypatch):
    monkeypatch.setattr(plan, "CALL_BYTES", 100_000)
    client = connect(server, transport=transport)
    sequence, rows = prefilled(client, 5)
    query, new = normal(1, 20, 4) / 4, normal(1, 20)
    for layer, sinks in enumerate([SINKS, SINKS[::-1].astype(BF16)]):
        output, lse = client.decode([sequence], layer, query, new, softmax_scale=SCALE, sinks=sinks)
        for token in range(20):
            seen = np.vstack([rows, new[0, : token + 1]])
            answer = output[0, token], lse[0, token]
            assert_attends(*answer, query[0, token], seen, sinks=sinks.astype(np.float32))


def test_a_spread_sequence_beside_whole_and_empty_ones(connect, three):
    client = connect(*three)
    made = (
        prefilled(client, 30, spread=3, stripe_rows=4),
        prefilled(client, 3),
        prefilled(client, 0),
    )
    sequences, rows = zip(*made, strict=True)
    query = normal(3, 4) / 4
    output, lse = client.decode(list(sequences), 0, query, softmax_scale=SCALE, sinks=SINKS)
    for each in zip(output, lse, query, rows, strict=True):
        assert_attends(*each, sinks=SINKS)


def test_a_merge_is_right_if_exactly_one_shard_has_them(connect, server):
    client = connect(server)
    (first, rows), (second, more), query = prefilled(client, 7), prefilled(client, 9), normal(1, 4)

    def check(*sinks):
        options = {"softmax_scale": SCALE, "output_dtype": "float32"}
        output, lse = mla_client.merge(
            client.decode([sequence], 0, query, sinks=own, **options)
            for sequence, own in zip([first, second], sinks, strict=True)
        )
        assert_attends(output[0], lse[0], query[0], np.vstack([rows, more]), sinks=SINKS)

    check(SINKS, None)
    check(None, SINKS.tolist())
    for wrong in (None, SINKS):
        with pytest.raises(AssertionError):
            check(wrong, wrong)


def test_bad_ones_and_a_released_server_are_refused_by_name(connect, proxy):
    proxy.as_released = True
    client = connect(proxy)
    sequence, _ = prefilled(client, 2)
    for sinks, message in (
        ([0.0], r"sinks has shape \(1,\) and dtype float64, expected 2 numbers"),
        (["a", "b"], "expected 2 numbers"),
        ([0, np.nan], r"sinks\[1\] is nan"),
        ([1e39, 0], r"sinks\[0\] is 1e\+39"),
        ([0, 0], "sinks is given, but .* is too old"),
    ):
        with pytest.raises(mla_client.InvalidRequest, match=message):
            client.decode([sequence], 0, normal(1, 2), normal(1), softmax_scale=1, sinks=sinks)
    assert sequence.lengths == (2, 2)
