"""On batch-invariant servers, nothing that the client does makes bits depend on batch mates."""

import numpy as np
import pytest
from mla_client import plan
from reference import SCALE, normal, prefilled


@pytest.mark.parametrize("options", [{}, {"output_dtype": np.float32}, {"sinks": [0, 1, 4, 9]}])
def test_whole_and_spread_sequences_in_one_cut_extend(connect, start_server, monkeypatch, options):
    monkeypatch.setattr(plan, "CALL_BYTES", 100_000)
    client = connect(start_server("--batch-invariant"), start_server("--batch-invariant"))
    sequences = [prefilled(client, 40, spread=spread, stripe_rows=4)[0] for spread in (1, 2, 1)]
    query, new = normal(3, 20, 4) / 4, normal(3, 20)
    options = {"softmax_scale": SCALE, **options}
    together = client.decode(sequences, 0, query, new, **options)
    for n, sequence in enumerate(sequences):
        alone = client.decode([sequence], 1, query[n : n + 1], new[n : n + 1], **options)
        assert alone.output.tobytes() == together.output[n].tobytes()
        assert alone.lse.tobytes() == together.lse[n].tobytes()
