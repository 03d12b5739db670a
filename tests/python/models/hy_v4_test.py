"""transformers' Hy4, whose heads have sinks, with its attention in the service."""

import contextlib

import mla_client
import pytest
import torch
from transformers import HYV4Config, HYV4ForCausalLM
from transformers.models.hy_v4 import modeling_hy_v4 as modeling

TOKENS, TOP_K = 48, 12
BOUND = 0.012  # That of client/examples/serve_chats.py, for a bf16 cache.


@pytest.fixture(scope="module")
def model():
    """It has the real attention sizes, but few layers and a short list."""
    config = HYV4Config(
        vocab_size=256,
        hidden_size=128,
        intermediate_size=128,
        num_hidden_layers=2,
        mlp_layer_types=["dense"] * 2,
        indexer_types=["full", "shared"],  # So that rounding cannot change a list.
        index_topk=TOP_K,
        q_lora_rank=64,
        initializer_range=0.05,
        pad_token_id=None,
        bos_token_id=None,
        eos_token_id=None,
        attn_implementation="eager",
    )
    torch.manual_seed(0)
    model = HYV4ForCausalLM(config).eval().requires_grad_(False)
    for layer in model.model.layers:
        layer.self_attn.sinks.normal_(mean=2)
    return model


def logits_error(model, server, monkeypatch, *, with_sinks):
    """The worst token's. The model's own indexer chooses the rows."""
    tokens = torch.randint(256, (1, TOKENS))
    expected = model(tokens, use_cache=False).logits[0]
    latents = []

    def attend(module, query, key, value, mask, *, scaling, indices, s_aux, **unused):
        plain = module.qk_nope_head_dim
        weight = module.kv_b_proj.weight.view(module.num_heads, -1, module.kv_lora_rank)
        absorbed = torch.einsum("bhtk,hkl->bhtl", query[..., :plain], weight[:, :plain])
        output, _ = client.decode(
            [sequence],
            module.layer_idx,
            torch.cat([absorbed, query[..., plain:]], dim=-1).transpose(1, 2),
            torch.cat([latents.pop(), key[:, 0, :, plain:]], dim=-1),
            softmax_scale=scaling,
            listed_rows=indices.masked_fill(indices > torch.arange(TOKENS)[:, None], -1),
            sinks=s_aux if with_sinks else None,
        )
        return torch.einsum("bthl,hvl->bthv", output, weight[:, plain:]), None

    monkeypatch.setattr(modeling, "eager_attention_forward", attend)
    with contextlib.ExitStack() as stack:
        for layer in model.model.layers:
            norm = layer.self_attn.kv_a_layernorm
            stack.enter_context(norm.register_forward_hook(lambda *it: latents.append(it[2])))
        client = stack.enter_context(mla_client.Client(server.address))
        sequence = client.sequence()
        actual = model(tokens, use_cache=False).logits[0]
        assert sequence.lengths == (TOKENS, TOKENS)
    error = ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max()
    print(f"The worst token's relative L2 error is {error:.2g}")
    return error


def test_its_logits_match_the_unmodified_model_s(model, server, monkeypatch):
    assert logits_error(model, server, monkeypatch, with_sinks=True) <= BOUND


def test_they_do_not_without_the_sinks(model, server, monkeypatch):
    assert logits_error(model, server, monkeypatch, with_sinks=False) > 10 * BOUND
