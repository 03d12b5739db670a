"""Draft trees, and keeping a path of each."""

import mla_client
import numpy as np
import pytest
from mla_client import InvalidRequest
from reference import assert_holds, decode_trees, generator, normal, prefilled, step

TREE = [-1, 0, 0, 2, 1, -1]


def chain(tokens):
    return list(range(-1, tokens - 1))


@pytest.mark.parametrize("fault", [None, "drop", "delay"])
def test_one_call_keeps_every_path_in_every_layer(connect, proxy, fault):
    client = connect(proxy)
    bushy = [generator.integers(-1, token) for token in range(64)]
    deep = [63]
    while bushy[deep[0]] >= 0:
        deep.insert(0, bushy[deep[0]])
    trees = [TREE, bushy, chain(4), chain(70), TREE, TREE]
    paths = [[0, 2, 3], deep, [0, 1], range(70), [], [5]]
    batch, rows = map(list, zip(*(prefilled(client, n) for n in (14, 3, 0, 1, 5, 5)), strict=True))
    new = [decode_trees(client, batch, layer, rows, trees) for layer in range(2)]
    proxy.plan("KeepPaths", fault)
    client.keep(batch, paths)
    assert proxy.calls["KeepPaths"] == (2 if fault else 1) and not proxy.calls["TruncateSequence"]
    proxy.deliver()
    for layer in range(2):
        kept = [np.vstack([a, b[list(c)]]) for a, b, c in zip(rows, new[layer], paths, strict=True)]
        for sequence, longer in zip(batch, step(client, batch, kept, layer), strict=True):
            assert_holds(client, sequence, layer, longer)


@pytest.mark.parametrize(
    ("draft_rows", "kept"), [(0, []), (4, [0, 1, 2, 3]), (8, [0, 1, 2, 3, 4, 5, 7])]
)
def test_a_draft_layer_keeps_as_much_as_it_holds(connect, server, draft_rows, kept):
    client = connect(server)
    sequence, rows = prefilled(client, 5)
    [new] = decode_trees(client, [sequence], 0, [rows], [TREE])
    everything = np.vstack([rows, new])
    sequence.write(1, everything[:draft_rows], position=0)
    client.keep([sequence], [[0, 2, 3]])
    assert_holds(client, sequence, 0, everything[[0, 1, 2, 3, 4, 5, 7, 8]])
    assert_holds(client, sequence, 1, everything[kept])


def test_each_layer_has_its_own_draft(connect, server):
    client = connect(server)
    sequence, rows = prefilled(client, 5)
    [tree] = decode_trees(client, [sequence], 0, [rows], [TREE])
    [guesses] = decode_trees(client, [sequence], 1, [rows], [[-1, 0, 1, 1]])
    with pytest.raises(InvalidRequest, match="another draft in layer 1"):
        client.keep([sequence], [[0, 2]])
    client.keep([sequence], [[0, 2]], layers=[0])
    with pytest.raises(InvalidRequest, match="ends with a draft tree in layer 1"):
        step(client, [sequence], [rows], layer=1)
    client.keep([sequence], [[0, 1, 3]], layers=[1])
    assert_holds(client, sequence, 0, np.vstack([rows, tree[[0, 2]]]))
    assert_holds(client, sequence, 1, np.vstack([rows, guesses[[0, 1, 3]]]))


def test_a_failed_keep_leaves_no_token_of_the_draft(connect, proxy):
    client = connect(proxy, retry_seconds=0)
    sequence, rows = prefilled(client, 5)
    decode_trees(client, [sequence], 0, [rows], [TREE])
    proxy.plan("KeepPaths", "delay")
    with pytest.raises(mla_client.Unavailable):
        client.keep([sequence], [[0, 2]])
    [rows] = step(client, [sequence], [rows])
    assert proxy.deliver() == ["ABORTED"]
    assert_holds(client, sequence, 0, rows)


def test_mistakes_with_a_tree_are_refused(connect, server):
    client = connect(server)
    sequence, rows = prefilled(client, 5)
    with pytest.raises(InvalidRequest, match="65 tokens, expected at most 64"):
        decode_trees(client, [sequence], 0, [rows], [[-1] * 65])
    [new] = decode_trees(client, [sequence], 0, [rows], [TREE])
    fork = sequence.fork()
    fork.truncate(8)  # That leaves a branch.
    for each in (sequence, fork):
        with pytest.raises(InvalidRequest, match="ends with a draft tree"):
            step(client, [each], [rows])
        with pytest.raises(InvalidRequest, match="ends with a draft tree"):
            each.write(0, rows)
    for path in ([0, 1, 2], [2], [0, 6], [-1]):
        with pytest.raises(InvalidRequest, match="expected a path from a root"):
            client.keep([sequence], [path])
    client.keep([sequence, fork], [[0, 1, 4], [0, 2]])
    with pytest.raises(InvalidRequest, match="does not end with a draft"):
        client.keep([sequence], [[0]])
    step(client, [sequence, fork], [np.vstack([rows, new[it]]) for it in ([0, 1, 4], [0, 2])])


@pytest.mark.parametrize(("spread", "refusal"), [(1, "has no draft trees"), (2, "it is spread")])
def test_chains_work_where_trees_do_not(connect, three, proxy, spread, refusal):
    proxy.as_released = spread == 1
    client = connect(*[proxy, three[1]][:spread])
    sequence, rows = prefilled(client, 5, spread=spread, stripe_rows=2)
    with pytest.raises(InvalidRequest, match=refusal):
        decode_trees(client, [sequence], 0, [rows], [TREE])
    [new] = decode_trees(client, [sequence], 0, [rows], [chain(12)])
    client.keep([sequence], [[0, 1, 2]])
    assert_holds(client, sequence, 0, np.vstack([rows, new[:3]]))
    assert_holds(client, sequence, 1, rows)


def test_a_write_may_not_follow_a_part_of_a_tree_that_has_a_branch(connect, server):
    client = connect(server)
    sequence, rows = prefilled(client, 2)
    [tree] = decode_trees(client, [sequence], 0, [rows], [[-1, 0, 0, 1]])
    new = normal(1)
    with pytest.raises(mla_client.InvalidRequest, match="ends with a draft tree"):
        sequence.write(0, new, position=5)
    sequence.write(0, new, position=4)
    assert_holds(client, sequence, 0, np.vstack([rows, tree[:2], new]))
