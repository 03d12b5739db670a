"""Random data, and float64 attention to hold answers against."""

import ml_dtypes
import numpy as np

SCALE = 0.135234
BF16 = ml_dtypes.bfloat16
BOUND = 0.006  # The service's promise, for every head of every token.

generator = np.random.default_rng(0)


def normal(*shape, width=576):
    """float32 (*shape, width) that bf16 holds exactly."""
    return generator.standard_normal((*shape, width), np.float32).astype(BF16).astype(np.float32)


def assert_attends(output, lse, query, seen, bound=BOUND, sinks=-np.inf):
    """One token's answer, for a query (heads, 576) that sees just the rows `seen`."""
    output, lse, query, seen = (
        np.asarray(x).astype(np.float64) for x in (output, lse, query, seen)
    )
    values = 256 if query.shape[-1] == 320 else 512
    assert output.shape == (len(query), values)
    if len(seen) == 0:
        assert not output.any() and (lse == sinks).all()
        return
    scores = SCALE * query @ seen.T
    expected_lse = np.logaddexp(np.logaddexp.reduce(scores, axis=-1), sinks)
    expected = np.exp(scores - expected_lse[:, None]) @ seen[:, :values]
    errors = np.linalg.norm(output - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    assert errors.max() <= bound
    assert (abs(lse - expected_lse) <= 0.01 + 0.001 * abs(expected_lse)).all()


def assert_chooses(chosen, query, weights, keys, visible):
    """One token's list is the best of the positions `visible`, by float64 scores of the `keys`."""
    chosen, query, weights, keys = (np.asarray(it) for it in (chosen, query, weights, keys))
    count = min(len(chosen), len(visible))
    kept, left = chosen[:count], sorted(set(visible) - set(chosen.tolist()))
    assert (chosen[count:] == -1).all() and (np.diff(kept) > 0).all()
    assert len(left) == len(visible) - count
    query, keys = query.astype(np.float64), keys.astype(np.float64)
    scores = weights @ np.maximum(query @ keys.T, 0)
    # A float32 sum of 128 products, and then of the heads, is off by less than 2^-16 of its terms.
    slack = 2.0**-16 * (abs(weights) @ abs(query) @ abs(keys).T)
    assert (scores + slack)[kept].min(initial=np.inf) >= (scores - slack)[left].max(initial=-np.inf)


def assert_holds(client, sequence, layer, rows):
    """The layer is exactly `rows`, to a read and to a decode."""
    assert sequence.lengths[layer] == len(rows)
    np.testing.assert_array_equal(sequence.read(layer).to_float32(), rows)
    query = normal(1, 2) / 4
    output, lse = client.decode([sequence], layer, query, softmax_scale=SCALE)
    assert_attends(output[0], lse[0], query[0], rows)


def prefilled(client, length, *args, **placement):
    """Returns a sequence that has the same random rows in both layers, and the rows."""
    sequence, rows = client.sequence(*args, **placement), normal(length)
    for layer in range(2):
        sequence.write(layer, rows)
    return sequence, rows


def step(client, sequences, rows, layer=0):
    """Decodes one new token for each, checks the answers, and returns the longer rows."""
    query, new = normal(len(sequences), 2) / 4, normal(len(sequences))
    output, lse = client.decode(sequences, layer, query, new, softmax_scale=SCALE)
    rows = [np.vstack(pair) for pair in zip(rows, new, strict=True)]
    for each in zip(output, lse, query, rows, strict=True):
        assert_attends(*each)
    return rows


def decode_trees(client, sequences, layer, histories, trees):
    """Decodes a list of parents for each, checks every token, and returns each one's new rows."""
    counts = [len(tree) for tree in trees]
    query, new = normal(sum(counts), 2) / 4, normal(sum(counts))
    options = {"query_tokens": counts, "parents": np.concatenate(trees)}
    answer = client.decode(sequences, layer, query, new, softmax_scale=SCALE, **options)
    split = [np.split(it, np.cumsum(counts)[:-1]) for it in (*answer, query, new)]
    for history, tree, output, lse, query, rows in zip(histories, trees, *split, strict=True):
        paths = {-1: []}
        for token, parent in enumerate(tree):
            paths[token] = [*paths[parent], token]
            seen = np.vstack([history, rows[paths[token]]])
            assert_attends(output[token], lse[token], query[token], seen)
    return split[-1]


def pages_used(client):
    return [info.total_pages - info.free_pages for info in client.servers()]
