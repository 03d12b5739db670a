#!/usr/bin/env python3
"""Runs a pretrained language model on a page of text and saves one layer's attention.

packing.py says how it is laid out. Each group of KV heads is one sequence of the batch.

Needs torch and transformers. compare_attention.py decodes the files that this writes.
"""

import argparse
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mla_commands import DEFAULT_MODEL, DEFAULT_TEXT, Array
from packing import Packing
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer


@dataclass
class Attention:
    """What one layer's attention took and gave, with positions already applied."""

    query: Array  # (tokens, heads, width)
    key: Array  # (tokens, KV heads, width)
    value: Array  # (tokens, KV heads, width)
    output: Array  # (tokens, heads, width)
    softmax_scale: float


def run_model(name: str, text: str) -> list[Attention]:
    """Runs the model in float32, watching its own attention function in every layer."""
    layers = []
    attend = AttentionInterface()["sdpa"]

    def watch(module: Any, query: Any, key: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        output, weights = attend(module, query, key, value, *args, **kwargs)
        q, k, v = (tensor[0].transpose(0, 1).numpy() for tensor in (query, key, value))
        scale = kwargs.get("scaling") or q.shape[-1] ** -0.5
        layers.append(Attention(q, k, v, output[0].numpy(), scale))
        return output, weights

    AttentionInterface.register("sdpa", watch)
    model = AutoModelForCausalLM.from_pretrained(name, attn_implementation="sdpa").float()
    tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    if tokens.shape[1] == 0:
        raise SystemExit("the text is empty")
    with torch.no_grad():
        model(tokens[:, : model.config.max_position_embeddings])
    return layers


def save(folder: Path, layer: Attention, query_tokens: int, origin: dict[str, object]) -> None:
    packing = Packing(layer.query.shape[1], *layer.key.shape[1:])
    query = packing.query(layer.query[-query_tokens:])
    rows = packing.rows(layer.key, layer.value)
    output = packing.by_group(layer.output[-query_tokens:])
    folder.mkdir(parents=True, exist_ok=True)
    np.save(folder / "query.npy", query)
    np.save(folder / "rows.npy", rows)
    np.save(folder / "model_output.npy", output)
    facts = origin | {"softmax_scale": layer.softmax_scale, "value_columns": packing.value_columns}
    (folder / "attention.json").write_text(json.dumps(facts) + "\n")
    print(f"Saved a query {query.shape} and rows {rows.shape} in {folder}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="where to write the files")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a name or a folder")
    parser.add_argument("--text", type=Path, default=DEFAULT_TEXT)
    parser.add_argument("--layer", type=int, help="default: the middle one")
    parser.add_argument(
        "--query-tokens", type=int, default=256, help="how many of the last to keep"
    )
    flags = parser.parse_args()
    if flags.query_tokens < 1:
        parser.error(f"--query-tokens is {flags.query_tokens}, expected at least 1")

    layers = run_model(flags.model, flags.text.read_text(encoding="utf-8"))
    index = len(layers) // 2 if flags.layer is None else flags.layer
    if not 0 <= index < len(layers):
        parser.error(f"--layer is {index}, expected 0 to {len(layers) - 1}")
    save(flags.folder, layers[index], flags.query_tokens, {"model": flags.model, "layer": index})


if __name__ == "__main__":
    main()
