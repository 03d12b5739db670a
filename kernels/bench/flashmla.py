"""FlashMLA's dense bf16, dense fp8 and sparse kernels as contenders, from vLLM's wheel.

Only the two libraries that hold them are loaded, so the wheel need not be installed.
"""

import sys
import tempfile
import zipfile
from pathlib import Path
from types import ModuleType
from unittest import mock

import torch
from problem import LATENT, PAGE_TOKENS, ROW, Kernel, Problem

LIBRARIES = ("vllm/_flashmla_C.abi3.so", "vllm/_flashmla_extension_C.abi3.so")
INTERFACE = "vllm/third_party/flashmla/flash_mla_interface.py"
FP8 = torch.float8_e4m3fn
FP8_SCALE = 1 / 64  # Of a whole tensor.
SCALE_GROUP = 128  # Latent values that share a scale in the sparse kernel's rows.


class FlashMla:
    def __init__(self, wheel: Path) -> None:
        self.version = "-".join(wheel.name.split("-")[:2])
        with zipfile.ZipFile(wheel) as archive, tempfile.TemporaryDirectory() as folder:
            for name in LIBRARIES:
                torch.ops.load_library(archive.extract(name, folder))
            source = archive.read(INTERFACE)
        # Its Python functions. They import vLLM only to load those libraries.
        self.interface = ModuleType("flash_mla")
        modules = {name: ModuleType(name) for name in ("vllm", "vllm._flashmla_C")}
        with mock.patch.dict(sys.modules, modules, flash_mla=self.interface):
            exec(source, vars(self.interface))

    def kernels(self, problem: Problem) -> list[Kernel]:
        if not problem.shape.sparse:
            return [self.dense_bf16(problem), self.dense_fp8(problem)]
        if problem.shape.heads not in (64, 128) or problem.shape.kv_len % 128 != 0:
            return []
        return [self.sparse_bf16(problem), self.sparse_fp8(problem)]

    def dense_bf16(self, problem: Problem) -> Kernel:
        caches = problem.rotation(problem.rows)
        schedule = [None, None]  # The first call makes it.

        def attend(copy: int) -> torch.Tensor:
            output: torch.Tensor
            output, _, *schedule[:] = torch.ops._flashmla_C.dense_decode_fwd(
                problem.query,
                caches[copy].view(-1, PAGE_TOKENS, 1, ROW),
                LATENT,
                problem.lengths,
                problem.page_table,
                problem.scale,
                problem.shape.q_len > 1,
                *schedule,
                None,
            )
            return output

        stored = problem.rows.__getitem__
        return Kernel("flashmla", self.version, "bf16", len(caches), attend, stored)

    def dense_fp8(self, problem: Problem) -> Kernel:
        """The query's rounding to fp8 is left out of the time."""
        shape = problem.shape
        operators = torch.ops._flashmla_extension_C
        caches = problem.rotation((problem.rows / FP8_SCALE).to(FP8).view(torch.uint8))
        query = (problem.query / FP8_SCALE).to(FP8)
        scale = torch.tensor([FP8_SCALE], device="cuda")
        schedule = operators.get_mla_decoding_metadata_dense_fp8(
            problem.lengths, shape.q_len * shape.heads, 1
        )

        def attend(copy: int) -> torch.Tensor:
            output: torch.Tensor
            output, _ = operators.fwd_kvcache_mla_fp8(
                query,
                caches[copy].view(FP8).view(-1, PAGE_TOKENS, 1, ROW),
                LATENT,
                problem.lengths,
                problem.page_table,
                problem.scale,
                shape.q_len > 1,
                *schedule,
                scale,
                scale,
            )
            return output

        def stored(slots: torch.Tensor) -> torch.Tensor:
            return caches[0][slots].view(FP8).float() * FP8_SCALE

        return Kernel("flashmla", self.version, "fp8_e4m3", len(caches), attend, stored)

    def sparse_bf16(self, problem: Problem) -> Kernel:
        """Its prefill kernel, which is what vLLM decodes a bf16 cache with."""
        caches = problem.rotation(problem.rows)

        def attend(copy: int) -> torch.Tensor:
            output: torch.Tensor
            output, *_ = torch.ops._flashmla_C.sparse_prefill_fwd(
                problem.query.flatten(0, 1),
                caches[copy][:, None],
                problem.slots.flatten(0, 1)[:, None],
                problem.scale,
                LATENT,
                None,
                None,
                None,
            )
            return output

        stored = problem.rows.__getitem__
        return Kernel("flashmla", self.version, "bf16", len(caches), attend, stored)

    def sparse_fp8(self, problem: Problem) -> Kernel:
        latent = problem.rows[:, :LATENT].unflatten(-1, (-1, SCALE_GROUP))
        rotary = problem.rows[:, LATENT:]
        # Powers of two, since the kernel rounds each scale to bf16.
        scales = (latent.abs().amax(-1, keepdim=True).float() / 448).log2().ceil().exp2()
        codes = (latent / scales.bfloat16()).to(FP8).view(torch.uint8)
        parts = [part.flatten(1).view(torch.uint8) for part in (codes, scales, rotary)]
        caches = problem.rotation(torch.cat(parts, dim=1))
        schedule = [None, None]

        def attend(copy: int) -> torch.Tensor:
            output: torch.Tensor
            output, _, *schedule[:] = torch.ops._flashmla_C.sparse_decode_fwd(
                problem.query,
                caches[copy].unflatten(0, (-1, PAGE_TOKENS, 1)),
                problem.slots,
                None,
                None,
                *schedule,
                None,
                None,
                None,
                LATENT,
                problem.scale,
                None,
                False,
            )
            return output

        def stored(slots: torch.Tensor) -> torch.Tensor:
            values = codes[slots].view(FP8).float() * scales[slots]
            return torch.cat([values.flatten(1), rotary[slots]], dim=1)

        return Kernel("flashmla", self.version, "fp8_656", len(caches), attend, stored)
