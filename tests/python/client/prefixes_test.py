"""Published pages, and the new sequences that start with them."""

import uuid

import mla_client
import numpy as np
import pytest
from harness import shared_servers
from mla_client import InvalidRequest
from mla_client.prefixes import page_keys
from reference import BF16, assert_holds, decode_trees, normal, pages_used, prefilled, step

TEXT = list(range(1000, 1100))
PAGES = 64


@pytest.fixture(scope="module")
def caching(tmp_path_factory):
    flags = ("--prefix-cache", f"--cache-bytes={PAGES * 16 * 2 * 1152}")
    yield from shared_servers(tmp_path_factory, 2, *flags)


@pytest.fixture
def connect(connect):
    """Each test has a namespace of its own, and so finds only what it has published."""
    namespace = uuid.uuid4().hex
    return lambda *servers, **options: connect(*servers, **{"namespace": namespace} | options)


def published(client, length, **placement):
    """Returns the rows of a sequence that has been published and released."""
    sequence, rows = prefilled(client, length, **placement)
    with sequence:
        assert sequence.publish(TEXT[:length]) == length // 16 * 16
    return rows


def test_the_keys_are_those_that_every_client_derives():
    keys = page_keys("modèle", 2, np.array([1, 2, 70_000, 4_294_967_295, 5]))
    assert [keys[:32].hex(), keys[32:].hex()] == [
        "e0dff8a5e21dafeb4f34463bd8e1393b911e2a1e0d392d87752fd68c406c962b",
        "67da32177ffc0a0e9aab1ed6427af7b59f5ab54dde703d900f3538aba9b1ae78",
    ]


def test_a_new_sequence_starts_with_the_longest_published_prefix(connect, caching):
    client = connect(caching[0])
    assert client.sequence(tokens=TEXT).length == 0
    rows = published(client, 53)
    assert pages_used(client) == [0] and client.info().cached_pages >= 3

    parting = [*TEXT[:40], 7, *TEXT[41:]]
    prompts = [np.array(TEXT, np.uint32), parting, TEXT[:15], [], TEXT[16:]]
    found = client.create(tokens=prompts)
    assert [sequence.lengths for sequence in found] == [(n, n) for n in (48, 32, 0, 0, 0)]
    assert pages_used(client) == [3]
    assert_holds(client, found[0], 1, rows[:48])
    step(client, found[:3], [rows[:48], rows[:32], rows[:0]])
    assert client.publish(found[:3], [TEXT[:49], parting[:20], []]) == [48, 16, 0]
    assert connect(caching[0], namespace="another").sequence(tokens=TEXT).length == 0


def test_a_prompt_that_is_found_whole_can_feed_its_last_token_again(connect, caching):
    client = connect(caching[0])
    rows = published(client, 32)
    whole, short = client.create(["whole", "short"], tokens=[TEXT[:32], TEXT[:31]])
    assert (whole.length, short.length) == (32, 16)
    whole.truncate(31)
    step(client, [whole], [rows[:31]])
    assert_holds(client, client.sequence(tokens=TEXT), 0, rows)


def test_only_pages_that_every_layer_is_known_to_fill_are_published(connect, caching, make_proxy):
    proxy = make_proxy(caching[0])
    client = connect(proxy, retry_seconds=0)
    sequence, rows = client.sequence(), normal(40)
    sequence.write(0, rows)
    assert sequence.publish(TEXT[:40]) == 0
    sequence.write(1, rows[:20])
    proxy.plan("WriteKv", "drop")
    with pytest.raises(mla_client.Unavailable):
        sequence.write(1, rows[20:])
    assert sequence.publish(TEXT[:40]) == client.sequence(tokens=TEXT).length == 16


@pytest.mark.parametrize("fault", ["drop", "delay"])
def test_retried_calls_find_the_same(connect, caching, make_proxy, fault):
    proxy = make_proxy(caching[0])
    client = connect(proxy)
    for method in ("PublishPages", "CreateSequences"):
        proxy.plan(method, fault)
    rows = published(client, 32)
    proxy.plan("CreateSequence", fault)
    found = [client.sequence(tokens=TEXT), *client.create(tokens=[[1], TEXT[:20]])]
    step(client, found, [rows, rows[:0], rows[:16]])
    assert proxy.calls["CreateSequences"] == 2


def test_a_late_call_does_not_publish_newer_rows(connect, caching, make_proxy):
    proxy = make_proxy(caching[0])
    client = connect(proxy, retry_seconds=0)
    sequence, _ = prefilled(client, 16)
    proxy.plan("PublishPages", "delay")
    with pytest.raises(mla_client.Unavailable):
        sequence.publish(TEXT[:16])
    client.write([sequence], [normal(2, 16)], positions=0)
    assert proxy.deliver() == ["ABORTED"]
    assert client.sequence(tokens=TEXT).length == 0


def test_it_goes_to_its_prefix_unless_that_server_is_short_of_room(connect, caching):
    client = connect(*caching)
    first, second = (server.address for server in caching)
    published(client, 16, on=first)
    rows = published(client, 48, on=second)
    ballast = client.sequence(on=second)
    ballast.reserve(16 * PAGES // 2)
    with client.sequence(tokens=TEXT) as sequence:
        assert sequence.addresses == (second,)
        assert_holds(client, sequence, 0, rows)
    with client.sequence(tokens=[*TEXT, *range(16 * PAGES // 2)]) as too_long:
        assert (too_long.addresses, too_long.length) == ((first,), 16)

    # Each will take 4 more pages, of the 29 that the prefix leaves. 8 must stay free.
    burst = client.create(tokens=[TEXT] * 8)
    assert [sequence.length for sequence in burst] == [48] * 5 + [16] * 3
    client.release(burst)
    ballast.reserve(16 * (PAGES - 10))
    assert client.sequence(tokens=TEXT).addresses == (first,)


def test_a_server_that_cannot_look_still_takes_sequences(connect, caching, make_proxy):
    proxies = [make_proxy(server) for server in caching]
    client = connect(*proxies)
    published(client, 16, on=proxies[1].address)
    proxies[0].plan("FindPages", "delay")
    assert client.sequence(tokens=TEXT).length == 16


def test_without_a_prefix_cache_nothing_is_found_and_nothing_fails(connect, three, proxy):
    proxy.as_released = True
    for server in (three[1], proxy):
        client = connect(server)
        assert prefilled(client, 40)[0].publish(TEXT[:40]) == 0
        assert [sequence.length for sequence in client.create(tokens=[TEXT] * 2)] == [0, 0]


def test_a_move_takes_published_pages_along(connect, caching):
    client = connect(*caching)
    sequence, rows = prefilled(client, 40, on=caching[0].address)
    sequence.publish(TEXT[:40])
    sequence.move()
    sequence.release()
    assert_holds(client, client.sequence(tokens=TEXT, on=caching[1].address), 1, rows[:32])


def test_more_pages_than_a_request_has_keys_for(start_server):
    flags = ("--prefix-cache", "--layers=1", "--page-tokens=1", "--kv-format=mxfp4")
    first, second = (start_server(*flags).address for _ in range(2))
    with mla_client.Client([first, second]) as client:
        most = client.info().limits.max_page_keys
        text, sequence = np.arange(most + 5), client.sequence(on=first)
        sequence.write(0, np.resize(normal(7).astype(BF16), (len(text), 576)))
        assert sequence.publish(text) == most
        found = client.create(tokens=[text[:9], text, text, text[: most - 9], text[:9]], on=first)
        assert [it.length for it in found] == [9, most, most, most - 9, 9]
        before, fork = sequence.read(0), sequence.fork()
        for each in (sequence, fork):
            each.move()
        assert pages_used(client) == [most, most + 10]
        np.testing.assert_array_equal(fork.read(0).data, before.data)


def test_bad_tokens_are_refused_by_name(connect, caching):
    client = connect(*caching)
    (sequence, rows), spread = prefilled(client, 14), client.sequence(spread=2)
    most = client.info().limits.max_sequence_tokens
    for layer in range(2):
        decode_trees(client, [sequence], layer, [rows], [[-1, 0, 0]])
    for call, message in [
        (lambda: client.sequence(tokens=[1, -1]), "tokens has -1, expected ids from 0 to"),
        (lambda: client.create(tokens=[[1], [1 << 32]]), r"tokens\[1\] has 4294967296"),
        (lambda: client.sequence(tokens=[1 << 70]), "tokens has dtype object"),
        (lambda: client.sequence(tokens=[1.0]), "tokens has dtype float64"),
        (lambda: client.sequence(tokens="text"), "tokens has dtype"),
        (lambda: client.sequence(tokens=[TEXT]), r"tokens has shape \(1, 100\)"),
        (lambda: client.create(tokens=TEXT), r"tokens\[0\] has shape \(\)"),
        (lambda: client.create(2, tokens=[TEXT]), "tokens has 1 entries, expected 2"),
        (lambda: client.create(), "ids is None"),
        (lambda: client.sequence(tokens=np.zeros(most + 1, int)), "max_sequence_tokens"),
        (lambda: client.sequence(tokens=TEXT, spread=2), "expected 1 with tokens"),
        (lambda: sequence.publish(TEXT[:18]), "tokens has 18 ids, expected at most 17"),
        (lambda: sequence.publish(TEXT[:16]), "ends with a draft tree"),
        (lambda: spread.publish([]), "is spread"),
        (lambda: connect(*caching, namespace=b"model"), "namespace is of type bytes"),
    ]:
        with pytest.raises(InvalidRequest, match=message):
            call()
    assert sum(info.sequences for info in client.servers()) == 3
