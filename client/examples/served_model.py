"""The decode loop around a transformers model whose KV cache lives in mla-serve.

The model passes the keyword `mla` down to its attention layers, which deepseek.py and
pretrained.py teach what to do with it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mla_client
import torch
from mla_commands import private_server


@dataclass
class Step:
    """With `prefill`, a layer attends by itself and only writes its rows."""

    client: mla_client.Client
    sequences: list[mla_client.Sequence]
    prefill: bool


@dataclass
class ServedModel:
    model: Any
    client: mla_client.Client

    def prefill(self, sequence: mla_client.Sequence, tokens: list[int]) -> torch.Tensor:
        """Fills an empty sequence. Returns the last token's logits."""
        return self._run(Step(self.client, [sequence], True), [tokens], logits_to_keep=1)[0, 0]

    def decode(self, sequences: list[mla_client.Sequence], tokens: list[list[int]]) -> torch.Tensor:
        """Appends up to 8 tokens, as many to each. Returns logits (sequences, tokens, words)."""
        return self._run(Step(self.client, sequences, False), tokens)

    def generate(
        self, sequences: list[mla_client.Sequence], last_tokens: list[int], count: int
    ) -> list[list[int]]:
        """Feeds each sequence its last token, and returns the `count` likeliest that follow."""
        steps = [last_tokens]
        for _ in range(count):
            logits = self.decode(sequences, [[token] for token in steps[-1]])
            steps.append(logits[:, 0].argmax(-1).tolist())
        return [list(tokens) for tokens in zip(*steps[1:], strict=True)]

    def _run(self, step: Step, tokens: list[list[int]], **options: Any) -> torch.Tensor:
        starts = torch.tensor([[sequence.length] for sequence in step.sequences])
        positions = starts + torch.arange(len(tokens[0]))
        with torch.no_grad():
            return self.model(
                torch.tensor(tokens), position_ids=positions, use_cache=False, mla=step, **options
            ).logits


@contextmanager
def serve(model: Any, bin_folder: Path, backend: str, kv_format: str) -> Iterator[ServedModel]:
    """Starts a server with the model's number of layers."""
    config = model.config
    flags = [f"--backend={backend}", f"--kv-format={kv_format}", "--cache-bytes=512MiB"]
    with (
        private_server(bin_folder, *flags, f"--layers={config.num_hidden_layers}") as server,
        mla_client.Client(server.target) as client,
    ):
        yield ServedModel(model, client)


def own_logits(model: Any, tokens: list[int]) -> torch.Tensor:
    """(tokens, words), by the model's own attention."""
    with torch.no_grad():
        return model(torch.tensor([tokens]), use_cache=False).logits[0]
