#!/usr/bin/env python3
"""Runs a pretrained language model on a page of text and saves one layer's attention.

Ordinary attention fits mla-serve's row exactly. The keys and values of a group of KV heads lie
side by side in the 512 latent columns, each query is zero outside its own key's columns, and each
head's output is read from its value's columns. Each group is one sequence of the batch.

Needs torch and transformers. compare_attention.py decodes the files that this writes.
"""

import argparse
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mla_commands import LATENT_VALUES, ROW_VALUES, Array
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


def pack(layer: Attention, query_tokens: int) -> tuple[Array, Array, Array, list[int]]:
    """Returns the query, the rows, the model's output, and each head's first value column."""
    length, kv_heads, width = layer.key.shape
    if 2 * width > LATENT_VALUES:
        raise SystemExit(f"a head is {width} wide, expected at most {LATENT_VALUES // 2}")
    fit = LATENT_VALUES // (2 * width)
    kv_heads_per_row = max(count for count in range(1, fit + 1) if kv_heads % count == 0)
    groups = kv_heads // kv_heads_per_row

    def by_group(tensor: Array) -> Array:
        return tensor.reshape(len(tensor), groups, -1, width).swapaxes(0, 1)

    pairs = np.concatenate([by_group(layer.key), by_group(layer.value)], axis=-1)
    rows = np.zeros((groups, length, ROW_VALUES), np.float32)
    rows[..., : kv_heads_per_row * 2 * width] = pairs.reshape(groups, length, -1)

    narrow = by_group(layer.query[-query_tokens:])
    heads = narrow.shape[2]
    key_columns = [head * kv_heads_per_row // heads * 2 * width for head in range(heads)]
    query = np.zeros((*narrow.shape[:3], ROW_VALUES), np.float32)
    for head, column in enumerate(key_columns):
        query[:, :, head, column : column + width] = narrow[:, :, head]
    output = by_group(layer.output[-query_tokens:])
    return query, rows, output, [column + width for column in key_columns]


def save(folder: Path, layer: Attention, query_tokens: int, origin: dict[str, object]) -> None:
    query, rows, output, value_columns = pack(layer, query_tokens)
    folder.mkdir(parents=True, exist_ok=True)
    np.save(folder / "query.npy", query)
    np.save(folder / "rows.npy", rows)
    np.save(folder / "model_output.npy", output)
    facts = origin | {"softmax_scale": layer.softmax_scale, "value_columns": value_columns}
    (folder / "attention.json").write_text(json.dumps(facts) + "\n")
    print(f"Saved a query {query.shape} and rows {rows.shape} in {folder}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="where to write the files")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name or a folder")
    parser.add_argument("--text", type=Path, default=Path(__file__).with_name("page.txt"))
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
