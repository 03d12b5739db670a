"""Index keys, and decodes in which the server chooses the rows. Layers 0 and 2 of 3 have keys."""

import pickle
from dataclasses import dataclass, replace

import ml_dtypes
import mla_client
import numpy as np
import pytest
from harness import shared_servers
from mla_client import Encoded, Index, InvalidRequest, plan
from reference import BF16, SCALE, assert_attends, assert_chooses, normal, pages_used

INDEX_HEADS, TOP_K = 3, 8


@pytest.fixture(scope="module")
def indexing(tmp_path_factory):
    yield from shared_servers(tmp_path_factory, 2, "--layers=3", "--index-keys=0,2")


def keys(*shape):
    """As the server stores them, and so bit for bit."""
    codes = normal(*shape, width=128).astype(ml_dtypes.float8_e4m3fn)
    return Encoded("fp8", codes, 0.5 + abs(normal(*shape, width=1)))


def assert_same(read, written):
    assert read.format == written.format
    np.testing.assert_array_equal(read.to_float32(), written.to_float32())


def prefilled(client, *lengths, **placement):
    sequences = client.create(len(lengths), **placement)
    rows, own_keys = [normal(3, n) for n in lengths], [keys(2, n) for n in lengths]
    client.write(sequences, rows, index_keys=own_keys)
    return sequences


@dataclass
class Tokens:
    """A decode's random inputs."""

    counts: list[int]
    query: np.ndarray
    rows: np.ndarray
    index: Index

    @classmethod
    def random(cls, *counts, top_k=TOP_K):
        n = sum(counts)
        query, weights = normal(n, INDEX_HEADS, width=128), normal(n, width=INDEX_HEADS)
        index = Index(query, weights, top_k, normal(n, width=128), return_rows=True)
        return cls(list(counts), normal(n, 2) / 4, normal(n), index)

    def decode(self, client, sequences, layer=0, **options):
        options |= {"softmax_scale": SCALE, "query_tokens": self.counts}
        options.setdefault("index", None if "listed_rows" in options else self.index)
        return client.decode(sequences, layer, self.query, self.rows, **options)

    def check(self, answer, sequences, layer=0, visible=None, chosen=None):
        """By default the tokens are causal, and chose for themselves."""
        token = 0
        for sequence, count in zip(sequences, self.counts, strict=True):
            stored = sequence.read(layer)
            rows = stored.to_float32()
            for end in range(len(rows) - count + 1, len(rows) + 1):
                own = (answer.chosen_rows if chosen is None else chosen)[token]
                if chosen is None:
                    seen = range(end) if visible is None else visible[token]
                    scoring = self.index.query[token], self.index.weights[token]
                    assert_chooses(own, *scoring, stored.index_keys.to_float32(), seen)
                result = answer.output[token], answer.lse[token]
                assert_attends(*result, self.query[token], rows[own[own >= 0]])
                token += 1


def test_keys_are_stored_beside_their_rows(connect, indexing, transport):
    client = connect(*indexing, transport=transport, chunk_bytes=20_000)
    assert client.info().index_layers == (0, 2)
    whole, spread = client.sequence(), client.sequence(spread=2, stripe_rows=4)
    rows, written = [normal(3, 21), normal(3, 30)], [keys(2, 21), keys(2, 30)]
    client.write([whole, spread], rows, index_keys=written)
    for read, *expected in zip(client.read([whole, spread]), rows, written, strict=True):
        np.testing.assert_array_equal(read.to_float32(), expected[0])
        assert_same(read.index_keys, expected[1])
    [reversed_layers] = client.read([whole], layers=[2, 1, 0], positions=5, counts=3)
    expected = written[0].to_float32()[::-1, 5:8]
    np.testing.assert_array_equal(reversed_layers.index_keys.to_float32(), expected)
    assert whole.read(1).index_keys is None

    floats = normal(4, width=128)
    for sequence in (whole, spread):
        sequence.write(2, normal(4), position=3, index_keys=floats)
        stored = sequence.read(2, 3).index_keys.to_float32()
        assert np.linalg.norm(stored - floats) <= 2**-4 * np.linalg.norm(floats)
        sequence.write(2, normal(0), position=1)
        assert sequence.read(2).index_keys.to_float32().shape == (1, 128)


def test_rows_that_were_read_moved_or_forked_keep_their_keys(connect, indexing, drain):
    client = connect(*indexing, chunk_bytes=8192)
    [sequence] = prefilled(client, 40, on=indexing[0].address)
    [saved] = client.read([sequence])
    restored, by_layer = client.create(2, on=indexing[0].address)
    client.write([restored], [saved])
    for layer in range(3):
        by_layer.write(layer, sequence.read(layer))
    drain(indexing[0])
    copies = [sequence.fork(), sequence, restored, by_layer]
    client.evacuate()
    assert pages_used(client) == [0, 9]
    for read in client.read(copies):
        assert_same(read, saved)
        assert_same(read.index_keys, saved.index_keys)


@pytest.mark.parametrize("call_bytes", [plan.CALL_BYTES, 100_000], ids=["whole", "in pieces"])
def test_a_later_layer_takes_the_list(connect, indexing, transport, call_bytes, monkeypatch):
    monkeypatch.setattr(plan, "CALL_BYTES", call_bytes)
    client = connect(*indexing, transport=transport)
    homes = {30: indexing[0], 0: indexing[1], 5: indexing[0], 9: indexing[0]}
    batch = [prefilled(client, n, on=server.address)[0] for n, server in homes.items()]
    first, second, third = (Tokens.random(1, 20, 0, 3) for _ in range(3))
    answer = first.decode(client, batch)
    first.check(answer, batch)
    chosen = pickle.loads(pickle.dumps(answer)).chosen_rows
    assert (chosen.shape, chosen.dtype) == ((24, TOP_K), np.int32)
    second.check(second.decode(client, batch, 1, listed_rows=chosen), batch, 1, chosen=chosen)
    third.check(third.decode(client, batch, 2), batch, 2)


def test_a_decode_can_write_keys_or_choose_without_the_other(connect, indexing, transport):
    client = connect(indexing[0], transport=transport)
    batch, written = prefilled(client, 20, 3), keys(2, 2)
    query = client.empty((2, 2, 2, 576))
    query[:] = normal(2, 2, 2) / 4
    options = {"softmax_scale": SCALE}
    dense = client.decode(batch, 0, query, normal(2, 2), index_keys=written, **options)
    stored = batch[0].read(0)
    assert_attends(dense.output[0, 1], dense.lse[0, 1], query[0, 1], stored.to_float32())
    np.testing.assert_array_equal(stored.index_keys.to_float32()[20:], written.to_float32()[0])

    index = Index(keys(2, 2, 1), np.ones((2, 2, 1), BF16), TOP_K)
    quiet = client.decode(batch, 0, query, index=index, **options)
    told = client.decode(batch, 0, query, index=replace(index, return_rows=True), **options)
    assert dense.chosen_rows is quiet.chosen_rows is None
    np.testing.assert_array_equal(quiet.output, told.output)
    scoring = index.query.to_float32()[0, 0], index.weights[0, 0].astype(np.float32)
    assert_chooses(told.chosen_rows[0, 0], *scoring, stored.index_keys.to_float32(), range(21))
    assert told.chosen_rows[1, 1].tolist() == [0, 1, 2, 3, 4, -1, -1, -1]
    assert Tokens.random(0, 0).decode(client, batch).chosen_rows.shape == (0, TOP_K)


def test_a_token_chooses_among_the_rows_that_it_sees(connect, indexing):
    client = connect(indexing[0])
    batch, tokens = prefilled(client, 12), Tokens.random(3)
    answer = tokens.decode(client, batch, visible_rows=[0, 10, 15])
    tokens.check(answer, batch, visible=[range(0), range(10), range(15)])
    batch[0].truncate(12)

    tree, tokens = {"parents": [-1, 0, 0, 2]}, Tokens.random(4, top_k=13)
    visible = [[*range(13), *own] for own in ([], [13], [14], [14, 15])]
    answer = tokens.decode(client, batch, **tree)
    tokens.check(answer, batch, visible=visible)
    chosen = answer.chosen_rows
    tokens.check(
        tokens.decode(client, batch, 1, listed_rows=chosen, **tree), batch, 1, None, chosen
    )
    with pytest.raises(InvalidRequest, match="ends with a draft tree in layer 1"):
        tokens.decode(client, batch, 1, index=None)
    before = batch[0].read(0).index_keys.to_float32()
    client.keep(batch, [[0, 2, 3]])
    assert batch[0].lengths == (15, 15, 12)
    np.testing.assert_array_equal(batch[0].read(0).index_keys.to_float32(), before[visible[3]])


def test_a_reader_chooses_the_same(connect, indexing, transport):
    writer, rank = connect(indexing[0]), connect(indexing[0], transport=transport)
    batch, tokens = prefilled(writer, 20), Tokens.random(3)
    batch[0].write(1, normal(1), position=19)
    readers = rank.readers([batch[0].share()])
    look = {"softmax_scale": SCALE, "index": replace(tokens.index, new_keys=None)}
    for client, own in (writer, batch), (rank, readers):
        tokens.check(client.decode(own, 2, tokens.query, query_tokens=[3], **look), batch, 2)
    chosen = tokens.decode(writer, batch).chosen_rows
    answer = tokens.decode(rank, readers, index=look["index"])
    tokens.check(answer, batch)
    np.testing.assert_array_equal(answer.chosen_rows, chosen)


def test_a_retried_decode_stores_its_keys_once(connect, indexing, make_proxy, transport):
    proxy = make_proxy(indexing[0])
    client = connect(proxy, transport=transport)
    batch, tokens = prefilled(client, 20), Tokens.random(2)
    proxy.plan("Decode", "drop")
    tokens.check(tokens.decode(client, batch), batch)
    assert batch[0].lengths == (22, 20, 20)


def test_the_longest_list(indexing):
    with mla_client.Client(indexing[0].address) as client:
        most, sequence = client.info().limits.max_listed_rows, client.sequence()
        assert most == 4096
        sequence.write(0, normal(most + 50), index_keys=keys(most + 50))
        sequence.write(1, normal(most + 50))
        tokens = Tokens.random(1, top_k=most)
        tokens.check(answer := tokens.decode(client, [sequence]), [sequence])
        again = tokens.decode(client, [sequence], 1, listed_rows=answer.chosen_rows)
        tokens.check(again, [sequence], 1, chosen=answer.chosen_rows)


def test_bad_arguments_are_refused_by_name_and_cost_nothing(connect, indexing):
    client = connect(*indexing)
    [sequence], tokens = prefilled(client, 5), Tokens.random(2)
    [saved], one_key = client.read([sequence]), keys(1)

    def decode(layer=0, sequence=sequence, options=None, **changes):
        options = {"index": replace(tokens.index, **changes)} | (options or {})
        return lambda: tokens.decode(client, [sequence], layer, **options)

    def write(layer, own):
        return lambda: sequence.write(layer, normal(1), position=0, index_keys=own)

    for call, message in [
        (write(0, None), r"index_keys is missing, expected a key a row in layers \[0\]"),
        (write(1, one_key), r"has index keys only in layers \[0, 2\]"),
        (write(0, keys(2)), r"index_keys has the leading axes \(2,\)"),
        (write(0, normal(1)), "expected a last axis of 128"),
        (write(0, Encoded("mxfp4", np.zeros((1, 64), np.uint8))), "expected bf16 or fp8"),
        (lambda: client.write([sequence], [normal(3, 1)], positions=0), "index_keys is missing"),
        (
            lambda: client.write([sequence], [normal(3, 1)], positions=0, index_keys=[keys(3, 1)]),
            r"expected \(2, 1\)",
        ),
        (decode(1), "index is given for layers"),
        (decode(new_keys=None), "index.new_keys is missing"),
        (decode(new_keys=one_key), "index.new_keys has the leading axes"),
        (decode(options={"index": None}), "index_keys is missing"),
        (decode(options={"index_keys": keys(2)}), "index.new_keys and index_keys are both given"),
        (decode(options={"listed_rows": [[0], [0]]}), "index and listed_rows are both given"),
        (decode(options={"index": (1, 2, 3)}), "index is of type tuple"),
        (decode(top_k=0), "index.top_k is 0"),
        (decode(top_k=4097), "index.top_k is 4097, expected an integer from 1 to 4096"),
        (decode(query=keys(2)), "index.query has the leading axes"),
        (decode(weights=np.ones((2, 2))), r"index.weights is float64 \(2, 2\)"),
        (decode(query=keys(2, 65), weights=np.ones((2, 65))), "index heads is 65, .* 1 to 64"),
        (decode(sequence=client.sequence(spread=2)), "is spread"),
    ]:
        with pytest.raises(InvalidRequest, match=message):
            call()
    assert_same(client.read([sequence])[0].index_keys, saved.index_keys)


def test_servers_without_the_keys_are_refused(connect, indexing, start_server, make_proxy):
    plain = start_server("--layers=3")
    old = make_proxy(plain)
    old.as_released = True
    client = connect(indexing[0], old)
    [sequence] = prefilled(client, 5, on=indexing[0].address)
    stranger = client.sequence(on=old.address)
    for call, message in [
        (client.sequence, "the servers must agree"),
        (lambda: sequence.move(old.address), r"and index keys in layers \[0, 2\]"),
        (lambda: Tokens.random(1).decode(client, [stranger]), "see --index-keys"),
        (lambda: Tokens.random(1, 1).decode(client, [sequence, stranger]), "has no indexer"),
    ]:
        with pytest.raises(InvalidRequest, match=message):
            call()
    assert sequence.lengths == (5, 5, 5)
