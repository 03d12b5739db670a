"""Dense MLA decoding. Prefill is vLLM's own, and on a GPU so is the cache's writer."""

from typing import Any, ClassVar

from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonImpl,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport

from .. import Plan, attend, plan, write_rows
from .common import Limits, Options, Query, first_part, scales_of


class DenseBackend(Limits, MLACommonBackend):
    @staticmethod
    def get_name() -> str:
        return "MLA_KERNELS"

    @staticmethod
    def get_impl_cls() -> type["DenseImpl"]:
        return DenseImpl

    @staticmethod
    def get_builder_cls() -> type["DenseBuilder"]:
        return DenseBuilder


class DenseBuilder(MLACommonMetadataBuilder):
    _cudagraph_support: ClassVar = AttentionCGSupport.UNIFORM_BATCH
    query_len_support: ClassVar = QueryLenSupport.UNIFORM


class DenseImpl(Options, MLACommonImpl):
    supports_dcp = True

    def forward_mqa(
        self, q: Query, kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, Tensor]:
        cache = kv_c_and_k_pe_cache
        step = self._plan(first_part(q), cache, attn_metadata)
        return attend(q, cache, step, self.scale, cache_scales=scales_of(cache, layer))

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if not kv_cache.is_cpu or kv_cache.numel() == 0:
            super().do_kv_cache_update(kv_c_normed, k_pe, kv_cache, slot_mapping, *args, **kwargs)
            return
        count = slot_mapping.numel()  # The rows may be padded beyond it.
        write_rows(kv_cache, slot_mapping.flatten(), (kv_c_normed[:count], k_pe[:count, 0]))

    def _plan(self, query: Tensor, cache: Tensor, metadata: Any) -> Plan:
        """The first layer to see a step's metadata plans, and the later ones share its plan.

        That layer plans whenever it runs, because vLLM may use one metadata object again: with
        other lengths, or to capture a graph, which must then hold the planning too.
        """
        tokens, heads, _ = query.shape
        decode = metadata.decode
        plans: dict[object, tuple[object, Plan | None]] = vars(decode).setdefault(
            "mla_kernels_plans", {}
        )
        key = tokens, heads, cache.dtype, cache.shape, cache.stride()
        planner, step = plans.get(key, (self, None))
        if step is None or planner is self:
            step = plan(
                cache,
                decode.block_table,
                decode.seq_lens,
                heads=heads,
                query_tokens=tokens // metadata.num_decodes,
                batch_invariant=envs.VLLM_BATCH_INVARIANT,
            )
            plans[key] = self, step
        return step
