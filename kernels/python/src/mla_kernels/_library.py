"""The binding of libmla_kernels, whose header documents every call and field."""

import ctypes
import functools
import os
import struct
from collections.abc import Callable
from ctypes import c_char_p, c_size_t, c_void_p
from pathlib import Path
from typing import NamedTuple

import torch

KV_BF16, KV_F16, KV_FP8, KV_MXFP4, KV_FLASHMLA = 1, 2, 4, 5, 7
PRECISIONS = {"default": 0, "fp8": 1, "mxfp4": 2, "bf16": 3}
DTYPES = {torch.bfloat16: 0, torch.float32: 1, torch.float16: 2, torch.float8_e4m3fn: 3}
STEP_SPARSE, STEP_NOT_CAUSAL, STEP_BATCH_INVARIANT = 1, 2, 4
PLAN_EXACT_LAUNCH, PLAN_TRUSTED_PAGES = 1, 2
RUN_LSE_OMITS_SINKS, RUN_EMPTY_LSE_IS_POSITIVE = 1, 2
STAGING_BYTES = 3216

_ERRORS = {3: ValueError, 8: MemoryError}
# One letter for each parameter: a pointer, a packed struct or a size.
_PARAMETERS = {"p": c_void_p, "b": c_char_p, "s": c_size_t}
_SIGNATURES = {
    "mla_device_open": "bp",
    "mla_plan_create": "pbp",
    "mla_plan_destroy": "p",
    "mla_plan_update": "pbp",
    "mla_plan_run": "pbp",
    "mla_step_measure": "pbpp",
    "mla_step_plan": "pbbpsp",
    "mla_step_run": "pbpsbp",
    "mla_step_plan_and_run": "pbbpsbp",
    "mla_write_rows": "pbp",
    "mla_choose_measure": "pbp",
    "mla_choose_rows": "pbbp",
}


def _packer(fields: str) -> Callable[..., bytes]:
    """Packs a struct's size and then its fields, several times as fast as ctypes.Structure."""
    layout = struct.Struct("=q" + fields)
    return functools.partial(layout.pack, layout.size)


device_options = _packer("3q")
plan_options = _packer("6i3q")
batch = _packer("5q")
strides = struct.Struct("=2q").pack
run_args = _packer("11qd4q16sq16s16s6q")
step = _packer("11q")
step_tables = _packer("4q")
write_args = _packer("20q")
choose_args = _packer("22q")


class Step(NamedTuple):
    """An mla_step."""

    items: int
    query_tokens: int
    heads: int
    columns: int
    kv_format: int
    kv_pages: int
    page_tokens: int
    kv_page_stride: int
    precision: int
    flags: int
    row_width: int


@functools.cache
def load() -> ctypes.CDLL:
    path = os.environ.get("MLA_KERNELS_LIBRARY") or Path(__file__).with_name("libmla_kernels.so")
    library = ctypes.CDLL(str(path))
    for name, parameters in _SIGNATURES.items():
        getattr(library, name).argtypes = [_PARAMETERS[letter] for letter in parameters]
    library.mla_last_error.restype = library.mla_version.restype = c_char_p
    return library


def check(status: int) -> None:
    if status != 0:
        raise _ERRORS.get(status, RuntimeError)(load().mla_last_error().decode())
