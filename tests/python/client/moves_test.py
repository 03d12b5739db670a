"""Sequences that share pages still share them after a move."""

from concurrent.futures import ThreadPoolExecutor

import mla_client
import numpy as np
import pytest
from reference import SCALE, assert_attends, assert_holds, normal, pages_used, prefilled, step

ROW_BYTES = 1152


def room_for(pages):
    return f"--cache-bytes={pages * 16 * 2 * ROW_BYTES}"


def family(client, on, layers=(0, 1)):
    """Returns the rows of each of 5 sequences, which hold 7 pages. The shortest comes first."""
    rows = normal(70)
    with client.sequence(on=on.address) as prompt:
        for layer in layers:
            prompt.write(layer, rows)
        members = dict.fromkeys(client.fork([prompt] * 5), rows)
    short, _, _, *growing = members
    short.truncate(40)
    members[short] = rows[:40]
    for sequence in growing:
        members[sequence] = np.vstack([rows, normal(5)])
        for layer in layers:
            sequence.write(layer, members[sequence][70:])
    return members


def assert_all_hold(client, members, layers=(0, 1)):
    for sequence, rows in members.items():
        for layer in range(2):
            assert_holds(client, sequence, layer, rows if layer in layers else rows[:0])


@pytest.mark.parametrize("layers", [(0, 1), (0,)], ids=["all layers", "an unused draft layer"])
@pytest.mark.parametrize("flags", [(), ("--prefix-cache",)], ids=["plain", "prefix cache"])
def test_an_evacuation_sends_each_page_once(
    connect, server, start_server, make_proxy, drain, layers, flags
):
    proxy = make_proxy(start_server(room_for(8), *flags))
    client = connect(server, proxy)
    members = family(client, server, layers)
    assert pages_used(client) == [7, 0]
    drain(server)
    assert client.evacuate() == [sequence.id for sequence in members]
    assert pages_used(client) == [0, 7]
    sent = sum(len(request.rows.data) for request in proxy.requests("WriteKv"))
    assert sent == (64 + 6 + 11 + 11) * len(layers) * ROW_BYTES
    assert_all_hold(client, members, layers)
    listed = {it.sequence_id: it.own_pages for it in client.list_sequences()}
    assert [listed[sequence.id] for sequence in members] == [0, 0, 0, 1, 1]
    client.release(list(members))
    assert pages_used(client) == [info.cached_pages for info in client.servers()] == [0, 0]


def test_they_follow_the_first_and_then_grow_apart(connect, three):
    client = connect(*three)
    members = family(client, three[0])
    for sequence in reversed(members):
        sequence.move()
    assert sorted(pages_used(client)) == [0, 0, 7]
    for layer in range(2):
        grown = step(client, list(members), list(members.values()), layer)
    for sequence, rows in zip(members, grown, strict=True):
        assert_holds(client, sequence, 1, rows)


def test_any_order_gives_the_same_rows(connect, three):
    client = connect(*three[:2])
    members = family(client, three[0])
    for sequence in members:  # The first brings only the start of a page that the others fill.
        sequence.move()
        members[sequence] = step(client, [sequence], [members[sequence]])[0][:-1]
        sequence.truncate(len(members[sequence]))
    assert_all_hold(client, members)


def test_moves_at_the_same_time_take_turns(connect, three, proxy):
    client = connect(three[1], proxy)
    prompt, rows = prefilled(client, 64, on=three[1].address)
    forks = client.fork([prompt] * 4)
    proxy.plan("WriteKv", "slow")
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda fork: fork.move(), forks))
    assert (pages_used(client), proxy.calls["WriteKv"]) == ([4, 4], 2)
    assert_all_hold(client, dict.fromkeys(forks, rows))


def test_forks_from_a_draining_server_share_their_copy(connect, three, drain):
    client = connect(*three)
    prompt, rows = prefilled(client, 70, on=three[0].address)
    drain(three[0])
    lengths = [20, None, 70, 64]
    forks = [*client.fork([prompt] * 4, lengths=lengths), prompt.fork()]
    assert sorted(pages_used(client)) == [0, 5, 5]
    assert_all_hold(client, {it: rows[:n] for it, n in zip(forks, [*lengths, 70], strict=True)})


def test_those_that_do_not_fit_go_elsewhere(connect, server, start_server, make_proxy, drain):
    small, smaller = make_proxy(start_server(room_for(6))), start_server(room_for(5))
    client = connect(server, small)
    members = family(client, server)
    drain(server)
    with pytest.raises(mla_client.CacheFull, match="needs 1 more pages, and 0 are free"):
        client.evacuate()
    assert (pages_used(client), small.calls["WriteKv"]) == ([5, 6], 4)
    assert_all_hold(client, members)
    client.close()

    client = connect(server, small, smaller)
    client.drain(server.address, resume=True)
    members = family(client, server)
    drain(server)
    client.evacuate()
    assert pages_used(client) == [0, 6, 5]


def test_a_reservation_moves_too(connect, three, drain):
    client = connect(*three[:2])
    prompt, rows = prefilled(client, 56, on=three[0].address)
    forks = client.fork([prompt] * 2)
    for fork in forks:
        fork.reserve(100)
    [before, _] = pages_used(client)
    drain(three[0])
    client.evacuate()
    assert pages_used(client) == [0, before] and before == 4 + 4 + 4
    assert_all_hold(client, dict.fromkeys([prompt, *forks], rows))


def test_a_page_that_changes_while_it_is_read_is_not_offered(connect, three, make_proxy):
    source, target = make_proxy(three[0]), make_proxy(three[1])
    client = connect(source, target, retry_seconds=0)
    sequence, rows = prefilled(client, 20, on=source.address)
    source.plan("WriteKv", "delay")
    with pytest.raises(mla_client.Unavailable):
        sequence.write(0, normal(3), position=18)
    source.plan("ReadKv", "stall")
    with ThreadPoolExecutor() as threads:
        moving = threads.submit(sequence.move)
        resume = source.wait_for_stall()
        assert source.deliver() == ["OK"]
        resume()
        moving.result()
    assert [len(request.page_keys) for request in target.requests("PublishPages")] == [32]
    assert_holds(client, sequence, 0, rows[:18])


def test_lost_replies_cost_no_sharing(connect, three, make_proxy, drain):
    source, target = make_proxy(three[0]), make_proxy(three[1])
    client = connect(source, target)
    members = family(client, source)
    source.plan("KeyPages", "drop")
    for method in ("CreateSequence", "TruncateSequence", "PublishPages", "FindPages"):
        target.plan(method, "drop", None, "drop")
    drain(three[0])
    client.evacuate()
    assert pages_used(client) == [0, 7]
    assert_all_hold(client, members)


def test_a_reader_follows_a_sequence_whose_rows_were_all_found(connect, three):
    writer, rank = connect(*three[:2]), connect(*three[:2], timeout_seconds=5)
    (prompt, rows), query = prefilled(writer, 20, on=three[0].address), normal(1, 2)
    fork = prompt.fork()
    fork.truncate(18)
    prompt.move()
    fork.move()
    output, lse = rank.decode(rank.readers([fork.share()]), 1, query, softmax_scale=SCALE)
    assert_attends(output[0], lse[0], query[0], rows[:18])


def test_rounded_pages_are_shared_but_never_taken_for_the_originals(connect, three, start_server):
    rounding = start_server("--kv-format=fp8")
    client = connect(*three[:2], rounding)
    prompt, rows = prefilled(client, 32, on=three[0].address)
    forks = client.fork([prompt] * 2)
    for fork in forks:
        fork.move(rounding.address)
    assert pages_used(client) == [2, 0, 2]
    for sequence in (forks[0], prompt):
        sequence.move(three[1].address)
    assert_holds(client, prompt, 0, rows)
    assert_holds(client, forks[0], 0, forks[1].read(0).to_float32().astype("bfloat16"))


@pytest.mark.parametrize("kind", ["other pages", "older source", "older target"])
def test_other_servers_get_whole_copies(connect, three, start_server, make_proxy, drain, kind):
    target = start_server("--page-tokens=32") if kind == "other pages" else three[1]
    source, target = make_proxy(three[0]), make_proxy(target)
    source.as_released, target.as_released = kind == "older source", kind == "older target"
    client = connect(source, target)
    members = family(client, source)
    drain(three[0])
    client.evacuate()
    assert pages_used(client) == [0, 14 if kind == "other pages" else 23]
    assert source.calls["KeyPages"] == 0
    assert_all_hold(client, members)
    assert (client.list_sequences()[0].own_pages is None) == target.as_released
