"""What the dense and the sparse backend share."""

from typing import Any, ClassVar, TypeAlias

import torch
from torch import Tensor
from vllm.platforms import current_platform
from vllm.v1.attention.backend import MultipleOf

Query: TypeAlias = Tensor | tuple[Tensor, Tensor]


class Limits:
    """Answers vLLM's questions about what a backend can serve."""

    supported_dtypes: ClassVar = [torch.bfloat16]
    supported_kv_cache_dtypes: ClassVar = ["auto", "bfloat16", "fp8", "fp8_e4m3"]

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return [576]

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(16)]

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        return 64  # The GPUs copy a tile of 64 rows faster if it lies on one page.

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return tuple(capability) == ((9, 5) if current_platform.is_rocm() else (9, 0))

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True


class Options:
    """Comes before vLLM's class among the bases of an implementation."""

    can_return_lse_for_decode = True

    def __init__(self, **options: Any) -> None:
        for name in ("alibi_slopes", "sliding_window", "logits_soft_cap"):
            if options[name]:
                raise NotImplementedError(f"mla_kernels does not support {name}")
        super().__init__(**options)
        self.supports_quant_query_input = False  # The kernels take bf16 queries for every cache.


def scales_of(cache: Tensor, layer: Any) -> Tensor | None:
    """vLLM's fp8 cache has one scale for each layer."""
    return None if cache.dtype == torch.bfloat16 else layer._k_scale


def first_part(query: Query) -> Tensor:
    return query[0] if isinstance(query, tuple) else query
