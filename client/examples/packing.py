"""Fits ordinary attention into mla-serve's row, exactly.

The keys and values of a group of KV heads lie side by side in the 512 latent columns, each query
is zero outside its own key's columns, and each head's output is read from its value's columns.
"""

import numpy as np
from mla_commands import LATENT_VALUES, ROW_VALUES, Array


class Packing:
    """Its methods take (..., heads, width) and return a tensor with a first axis of groups."""

    def __init__(self, heads: int, kv_heads: int, width: int) -> None:
        if 2 * width > LATENT_VALUES:
            raise SystemExit(f"a head is {width} wide, expected at most {LATENT_VALUES // 2}")
        fit = LATENT_VALUES // (2 * width)
        self.groups = kv_heads // max(n for n in range(1, fit + 1) if kv_heads % n == 0)
        self.width = width
        self.key_columns = [h * kv_heads // heads * 2 * width for h in range(heads // self.groups)]
        self.value_columns = [column + width for column in self.key_columns]

    def by_group(self, tensor: Array) -> Array:
        return np.moveaxis(tensor.reshape(*tensor.shape[:-2], self.groups, -1, self.width), -3, 0)

    def rows(self, key: Array, value: Array) -> Array:
        pairs = np.concatenate([self.by_group(key), self.by_group(value)], axis=-1)
        pairs = pairs.reshape(*pairs.shape[:-2], -1)
        rows = np.zeros((*pairs.shape[:-1], ROW_VALUES), np.float32)
        rows[..., : pairs.shape[-1]] = pairs
        return rows

    def query(self, query: Array) -> Array:
        narrow = self.by_group(query)
        wide = np.zeros((*narrow.shape[:-1], ROW_VALUES), np.float32)
        for head, column in enumerate(self.key_columns):
            wide[..., head, column : column + self.width] = narrow[..., head, :]
        return wide


def read_values(output: Array, value_columns: list[int], width: int) -> Array:
    """From the server's (..., heads, 512) to the model's (..., heads, width)."""
    heads = [output[..., head, at : at + width] for head, at in enumerate(value_columns)]
    return np.stack(heads, axis=-2)
