"""transformers' DeepSeek-V3, with its attention in mla-serve. The model is left unmodified."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import DeepseekV3Config, DeepseekV3ForCausalLM
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as modeling

# Takes a layer, a query (tokens, heads, 576) and rows (tokens, 576). Returns (tokens, heads, 512).
Attend = Callable[[int, torch.Tensor, torch.Tensor], torch.Tensor]


def random_model() -> Any:
    """It has the real attention sizes and YaRN, but few heads and layers."""
    yarn = {"factor": 40.0, "original_max_position_embeddings": 4096, "rope_theta": 10000.0}
    yarn |= {"beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}
    config = DeepseekV3Config(
        vocab_size=1024,
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=3,
        first_k_dense_replace=3,  # No experts, whose routing would turn rounding into jumps.
        num_attention_heads=16,
        num_key_value_heads=16,
        q_lora_rank=128,
        max_position_embeddings=163840,
        rope_parameters={"rope_type": "yarn", **yarn},
        initializer_range=0.05,  # Large enough that the softmax is far from flat.
    )
    torch.manual_seed(0)
    return DeepseekV3ForCausalLM(config).eval().requires_grad_(False)


def softmax_scale(model: Any) -> float:
    """192^-0.5 times YaRN's factor: neither 576^-0.5 nor 192^-0.5 is right."""
    return float(model.model.layers[0].self_attn.scaling)


def forward(model: Any, tokens: list[int], positions: list[int], attend: Attend) -> torch.Tensor:
    """Returns logits (tokens, words). The tokens may belong to any number of sequences."""
    body = model.model
    hidden = body.embed_tokens(torch.tensor([tokens], device=model.device))
    angles = body.rotary_emb(hidden, torch.tensor([positions], device=model.device))
    for layer in body.layers:
        hidden = hidden + _attention(layer.self_attn, layer.input_layernorm(hidden), angles, attend)
        hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
    return model.lm_head(body.norm(hidden))[0]


def _attention(module: Any, hidden: torch.Tensor, angles: Any, attend: Attend) -> torch.Tensor:
    if module.q_lora_rank is None:
        query = module.q_proj(hidden)
    else:
        query = module.q_b_proj(module.q_a_layernorm(module.q_a_proj(hidden)))
    query = query.unflatten(-1, (module.num_heads, -1))
    plain, rotary = query.split([module.qk_nope_head_dim, module.qk_rope_head_dim], dim=-1)
    latent, key_rotary = module.kv_a_proj_with_mqa(hidden).split(module.kv_lora_rank, dim=-1)
    rotate = modeling.apply_rotary_pos_emb
    if module.config.rope_interleave:
        rotate = modeling.apply_rotary_pos_emb_interleave
    rotary, key_rotary = rotate(rotary, key_rotary[:, :, None], *angles, unsqueeze_dim=2)
    rows = torch.cat([module.kv_a_layernorm(latent), key_rotary[:, :, 0]], dim=-1)

    # kv_b_proj would expand every row. Its halves go into the query and the output instead.
    weight = module.kv_b_proj.weight.view(module.num_heads, -1, module.kv_lora_rank)
    to_key, to_value = weight.split([module.qk_nope_head_dim, module.v_head_dim], dim=1)
    query = torch.cat([torch.einsum("bthk,hkl->bthl", plain, to_key), rotary], dim=-1)
    output = attend(module.layer_idx, query[0], rows[0])
    return module.o_proj(torch.einsum("thl,hvl->thv", output, to_value).flatten(1))
