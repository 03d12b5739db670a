#!/usr/bin/env python3
"""Serves the decode attention of transformers' DeepSeek-V3, and compares the logits.

The model has the real attention sizes and YaRN, but few layers and random weights.
Needs mla_client, torch and transformers.
"""

import functools
import sys
from typing import Any

import torch
from mla_commands import KV_FORMATS, example_parser
from served_model import Step, own_logits, serve
from transformers import DeepseekV3Config, DeepseekV3ForCausalLM
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as modeling

PROMPT_TOKENS, STEPS = 100, 64
# About twice what one attention may lose in each format: see docs/accuracy.md.
ERROR_BOUNDS = {"bf16": 0.012, "fp8": 0.06, "mxfp4": 0.24}


def served_forward(
    self: Any,
    own_forward: Any,
    softmax_scale: float,
    hidden_states: torch.Tensor,
    position_embeddings: tuple[torch.Tensor, torch.Tensor],
    mla: Step,
    **rest: Any,
) -> Any:
    """Stands in for DeepseekV3Attention.forward, whose hook sees only expanded keys and values."""
    batch, tokens, _ = hidden_states.shape
    if self.q_lora_rank is None:
        query = self.q_proj(hidden_states)
    else:
        query = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(hidden_states)))
    query = query.view(batch, tokens, self.num_heads, -1)
    plain, rotary = query.split([self.qk_nope_head_dim, self.qk_rope_head_dim], dim=-1)
    latent, key_rotary = self.kv_a_proj_with_mqa(hidden_states).split(self.kv_lora_rank, dim=-1)
    rotate = modeling.apply_rotary_pos_emb
    if self.config.rope_interleave:
        rotate = modeling.apply_rotary_pos_emb_interleave
    rotary, key_rotary = rotate(
        rotary, key_rotary[:, :, None], *position_embeddings, unsqueeze_dim=2
    )
    rows = torch.cat([self.kv_a_layernorm(latent), key_rotary[:, :, 0]], dim=-1)

    if mla.prefill:
        mla.sequences[0].write(self.layer_idx, rows[0])
        return own_forward(hidden_states, position_embeddings, **rest)

    # kv_b_proj would expand every row. Its halves go into the query and the output instead.
    weight = self.kv_b_proj.weight.view(self.num_heads, -1, self.kv_lora_rank)
    to_key, to_value = weight.split([self.qk_nope_head_dim, self.v_head_dim], dim=1)
    query = torch.cat([torch.einsum("bthk,hkl->bthl", plain, to_key), rotary], dim=-1)
    output, _ = mla.client.decode(
        mla.sequences, self.layer_idx, query, rows, softmax_scale=softmax_scale
    )
    values = torch.einsum("bthl,hvl->bthv", output, to_value)
    return self.o_proj(values.flatten(2)), None


def use_service(model: Any, softmax_scale: float | None = None) -> None:
    for layer in model.model.layers:
        attention = layer.self_attn
        # `scaling` is 192^-0.5 times YaRN's factor: neither 576^-0.5 nor 192^-0.5 is right.
        scale = attention.scaling if softmax_scale is None else softmax_scale
        attention.forward = functools.partial(served_forward, attention, attention.forward, scale)


def random_model() -> Any:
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
    return DeepseekV3ForCausalLM(config).eval()


def main(arguments: list[str] | None = None) -> None:
    parser = example_parser(__doc__)
    parser.add_argument("--kv-format", choices=KV_FORMATS, default="bf16")
    parser.add_argument(
        "--softmax-scale", type=float, help="in place of the model's, to see it fail"
    )
    flags = parser.parse_args(arguments)

    model = random_model()
    tokens = torch.randint(model.config.vocab_size, (PROMPT_TOKENS + STEPS,)).tolist()
    expected = own_logits(model, tokens)[PROMPT_TOKENS:]
    print(f"The model's softmax scale is {model.model.layers[0].self_attn.scaling:.6f}")

    use_service(model, flags.softmax_scale)
    with (
        serve(model, flags.bin, flags.backend, flags.kv_format) as served,
        served.client.sequence() as sequence,
    ):
        served.prefill(sequence, tokens[:PROMPT_TOKENS])
        logits = torch.cat([served.decode([sequence], [[t]])[0] for t in tokens[PROMPT_TOKENS:]])

    error = float(((logits - expected).norm(dim=-1) / expected.norm(dim=-1)).max())
    bound = ERROR_BOUNDS[flags.kv_format]
    verdict = (
        f"the logits' worst relative error in {STEPS} steps is {error:.4f}; the bound is {bound}"
    )
    if not error <= bound:
        sys.exit(f"FAILED: {verdict}")
    print(f"OK: {verdict}")


if __name__ == "__main__":
    main()
