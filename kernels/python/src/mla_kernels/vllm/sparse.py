"""Sparse MLA. The indexer, and the conversion of its positions to rows, are vLLM's own."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.attention.sparse_mla_attention import (
    SparseMLACommonImpl,
    SparseMLACommonMetadata,
    SparseMLACommonMetadataBuilder,
)
from vllm.v1.attention.backend import AttentionBackend, AttentionCGSupport
from vllm.v1.attention.backends.mla.sparse_utils import align_blocks_to_rows, flat_kv_row_view

from .. import attend, plan_sparse
from .common import Limits, Options, Query, first_part, scales_of

if not hasattr(SparseMLACommonImpl, "_forward_mqa_kernel"):
    raise ImportError("MLA_KERNELS_SPARSE needs a newer vLLM, such as 0.35")

# Of one call. Prompts come this way too, and staging a query takes memory.
_MAX_QUERIES = 1 << 16


class SparseBackend(Limits, AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "MLA_KERNELS_SPARSE"

    @staticmethod
    def get_impl_cls() -> type["SparseImpl"]:
        return SparseImpl

    @staticmethod
    def get_builder_cls() -> type["SparseBuilder"]:
        return SparseBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [64]  # The indexer's cache shares the block table.

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        return align_blocks_to_rows(spec)

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def is_sparse(cls) -> bool:
        return True


class SparseBuilder(SparseMLACommonMetadataBuilder):
    metadata_cls = SparseMLACommonMetadata
    _cudagraph_support: ClassVar = AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._init_reorder_batch_threshold(1, supports_spec_as_decode=True)


class SparseImpl(Options, SparseMLACommonImpl):
    def _forward_mqa_kernel(
        self,
        q: Query,
        kv_cache: Tensor,
        topk_indices: Tensor,
        valid_counts: Tensor,
        *,
        layer: Any,
        block_size: int,
        is_decode: bool,
    ) -> tuple[Tensor, Tensor]:
        # The indices count the rows between blocks too, so each row is a page.
        cache = flat_kv_row_view(kv_cache, block_size)[0].unsqueeze(1)
        tokens, heads, _ = first_part(q).shape
        out = first_part(q).new_empty(tokens, heads, self.kv_lora_rank)
        sums = []
        for first in range(0, tokens, _MAX_QUERIES // heads):
            own = slice(first, first + _MAX_QUERIES // heads)
            step = plan_sparse(
                cache,
                topk_indices[own],
                valid_counts[own],
                heads=heads,
                batch_invariant=envs.VLLM_BATCH_INVARIANT,
            )
            query = (q[0][own], q[1][own]) if isinstance(q, tuple) else q[own]
            scales = scales_of(cache, layer)
            sums.append(
                attend(query, cache, step, self.scale, cache_scales=scales, out=out[own])[1]
            )
        return out, sums[0] if len(sums) == 1 else torch.cat(sums)
