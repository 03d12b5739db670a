"""FlashInfer's MLA decode as a contender. It compiles its kernels on first use."""

import flashinfer
import torch
from problem import LATENT, PAGE_TOKENS, ROW, Kernel, Problem

WORKSPACE_BYTES = 128 << 20  # As FlashInfer recommends.


def kernels(problem: Problem) -> list[Kernel]:
    """Dense bf16 alone: with an fp8 cache it takes three times as long as FlashMLA."""
    shape = problem.shape
    if shape.sparse:
        return []
    caches = problem.rotation(problem.rows)
    query = problem.query.flatten(0, 1)
    output = torch.empty_like(query[..., :LATENT]).contiguous()
    workspace = torch.empty(WORKSPACE_BYTES, dtype=torch.uint8, device="cuda")
    wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(workspace, backend="fa3")
    items = torch.arange(shape.batch + 1, dtype=torch.int32, device="cuda")
    wrapper.plan(
        qo_indptr=items * shape.q_len,
        kv_indptr=items * problem.page_table.shape[1],
        kv_indices=problem.page_table.flatten(),
        kv_len_arr=problem.lengths,
        num_heads=shape.heads,
        head_dim_ckv=LATENT,
        head_dim_kpe=ROW - LATENT,
        page_size=PAGE_TOKENS,
        causal=shape.q_len > 1,
        sm_scale=problem.scale,
        q_data_type=torch.bfloat16,
        kv_data_type=torch.bfloat16,
    )

    def attend(copy: int) -> torch.Tensor:
        pages = caches[copy].view(-1, PAGE_TOKENS, ROW)
        wrapper.run(*query.split(LATENT, dim=-1), *pages.split(LATENT, dim=-1), out=output)
        return output

    stored = problem.rows.__getitem__
    return [Kernel("flashinfer-fa3", flashinfer.__version__, "bf16", len(caches), attend, stored)]
