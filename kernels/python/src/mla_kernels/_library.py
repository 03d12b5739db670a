"""The binding of libmla_kernels, whose header documents every call and field."""

import ctypes
import functools
import os
import struct
from collections.abc import Callable
from ctypes import byref, c_char_p, c_size_t, c_void_p
from pathlib import Path
from typing import NamedTuple

import torch

KV_BF16, KV_F16, KV_FP8, KV_MXFP4, KV_FLASHMLA = 1, 2, 4, 5, 7
PRECISIONS = {"default": 0, "fp8": 1, "mxfp4": 2, "bf16": 3}
DTYPES = {torch.bfloat16: 0, torch.float32: 1, torch.float16: 2, torch.float8_e4m3fn: 3}
STEP_SPARSE, STEP_NOT_CAUSAL, STEP_BATCH_INVARIANT = 1, 2, 4
PLAN_EXACT_LAUNCH, PLAN_TRUSTED_PAGES = 1, 2
RUN_LSE_OMITS_SINKS = 1
STAGING_BYTES = 3216

_ERRORS = {3: ValueError, 8: MemoryError}
# One letter for each parameter: a pointer or a size.
_SIGNATURES = {
    "mla_device_open": "pp",
    "mla_plan_create": "ppp",
    "mla_plan_destroy": "p",
    "mla_plan_update": "ppp",
    "mla_plan_run": "ppp",
    "mla_step_measure": "pppp",
    "mla_step_plan": "ppppsp",
    "mla_step_run": "pppspp",
    "mla_write_rows": "ppp",
    "mla_choose_measure": "ppp",
    "mla_choose_rows": "pppp",
}


def _packer(fields: str) -> Callable[..., bytes]:
    """Packs a struct's size and then its fields, several times as fast as ctypes.Structure."""
    layout = struct.Struct("=q" + fields)
    return functools.partial(layout.pack, layout.size)


device_options = _packer("3q")
plan_options = _packer("6i3q")
batch = _packer("5q")
run_args = _packer("11qd17q")
step = _packer("11q")
step_tables = _packer("4q")
write_args = _packer("18q")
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
        getattr(library, name).argtypes = [c_void_p if p == "p" else c_size_t for p in parameters]
    library.mla_last_error.restype = library.mla_version.restype = c_char_p
    return library


def check(status: int) -> None:
    if status != 0:
        raise _ERRORS.get(status, RuntimeError)(load().mla_last_error().decode())


def call(function: Callable[..., int], device: torch.device, *arguments: object) -> None:
    """Calls a function whose last parameter is a stream, with the device's current one."""
    index = device.index
    if device.type == "cpu":
        check(function(*arguments, None))
    elif index == torch.cuda.current_device():
        # The public torch.cuda.current_stream takes microseconds to build its Stream.
        check(function(*arguments, torch._C._cuda_getCurrentRawStream(index)))
    else:
        with torch.cuda.device(index):
            call(function, device, *arguments)


def _current(device: torch.device) -> torch.cuda.device:
    return torch.cuda.device(device.index if device.type == "cuda" else -1)


@functools.cache
def handle(device: torch.device) -> int | None:
    """The mla_device for tensors on `device`. It stays open."""
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"the tensors are on {device}, expected cpu or cuda")
    backend = "hip" if device.type == "cuda" and torch.version.hip else device.type
    name = ctypes.create_string_buffer(backend.encode())
    opened = c_void_p()
    with _current(device):
        options = device_options(ctypes.addressof(name), 0, torch.get_num_threads())
        check(load().mla_device_open(options, byref(opened)))
    return opened.value


# A child has none of the cpu backend's threads.
os.register_at_fork(after_in_child=handle.cache_clear)


@functools.lru_cache(maxsize=4096)
def measure(device: torch.device, shape: Step) -> tuple[bytes, int, int]:
    """The packed step, the bytes of its plan, and those of a run's workspace."""
    packed, plan_bytes, workspace_bytes = step(*shape), c_size_t(), c_size_t()
    opened = handle(device)
    with _current(device):
        check(load().mla_step_measure(opened, packed, byref(plan_bytes), byref(workspace_bytes)))
    return packed, plan_bytes.value, workspace_bytes.value


@functools.lru_cache(maxsize=4096)
def measure_choice(device: torch.device, sizes: tuple[int, ...]) -> int:
    """The bytes of the workspace, from the first six fields of an mla_choose_args."""
    packed, workspace_bytes = choose_args(*sizes, *[0] * 16), c_size_t()
    opened = handle(device)
    with _current(device):
        check(load().mla_choose_measure(opened, packed, byref(workspace_bytes)))
    return workspace_bytes.value
