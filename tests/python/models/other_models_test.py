"""transformers' Hy4 and Mistral Small 4, with their attention in the service.

Each has its real attention sizes, but few layers and random weights.
"""

import contextlib
import sys

import mla_client
import pytest
import torch
import transformers

TOKENS, TOP_K = 48, 12
BOUND = 0.012  # That of client/examples/serve_chats.py, for a bf16 cache.
SMALL = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "q_lora_rank": 64,
    "initializer_range": 0.05,  # Large enough that the softmax is far from flat.
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
    "attn_implementation": "eager",
}


def random_model(kind, **sizes):
    torch.manual_seed(0)
    return kind(kind.config_class(**SMALL, **sizes)).eval().requires_grad_(False)


@pytest.fixture(scope="module")
def hy_v4():
    layers = {
        "mlp_layer_types": ["dense"] * 2,
        "indexer_types": ["full", "shared"],  # So that rounding cannot change a list.
    }
    model = random_model(transformers.HYV4ForCausalLM, index_topk=TOP_K, **layers)
    for layer in model.model.layers:
        layer.self_attn.sinks.normal_(mean=2)
    return model


@pytest.fixture(scope="module")
def mistral4():
    return random_model(transformers.Mistral4ForCausalLM, first_k_dense_replace=2)


def logits_error(model, server, monkeypatch, **replaced):
    """The worst token's. Any lists are the model's own. `replaced` overrides decode's options."""
    tokens = torch.randint(256, (1, TOKENS))
    expected = model(tokens, use_cache=False).logits[0]
    latents = []

    def attend(module, query, key, value, mask, *, scaling, indices=None, s_aux=None, **unused):
        plain = module.qk_nope_head_dim
        weight = module.kv_b_proj.weight.view(module.num_heads, -1, module.kv_lora_rank)
        absorbed = torch.einsum("bhtk,hkl->bhtl", query[..., :plain], weight[:, :plain])
        if indices is not None:
            indices = indices.masked_fill(indices > torch.arange(TOKENS)[:, None], -1)
        output, _ = client.decode(
            [sequence],
            module.layer_idx,
            torch.cat([absorbed, query[..., plain:]], dim=-1).transpose(1, 2),
            torch.cat([latents.pop(), key[:, 0, :, plain:]], dim=-1),
            **{"softmax_scale": scaling, "listed_rows": indices, "sinks": s_aux} | replaced,
        )
        return torch.einsum("bthl,hvl->bthv", output, weight[:, plain:]), None

    monkeypatch.setattr(sys.modules[type(model).__module__], "eager_attention_forward", attend)
    with contextlib.ExitStack() as stack:
        for layer in model.model.layers:
            norm = layer.self_attn.kv_a_layernorm
            stack.enter_context(norm.register_forward_hook(lambda *it: latents.append(it[2])))
        client = stack.enter_context(mla_client.Client(server.address))
        sequence = client.sequence()
        actual = model(tokens, use_cache=False).logits[0]
        assert sequence.lengths == (TOKENS, TOKENS)
    error = ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max()
    print(f"{model.config.model_type} {replaced}: the worst token's error is {error:.2g}")
    return error


def test_hy_v4_matches_the_unmodified_model(hy_v4, server, monkeypatch):
    assert logits_error(hy_v4, server, monkeypatch) <= BOUND


def test_hy_v4_does_not_without_its_sinks(hy_v4, server, monkeypatch):
    assert logits_error(hy_v4, server, monkeypatch, sinks=None) > 10 * BOUND


def test_mistral4_matches_the_unmodified_model(mistral4, start_server, monkeypatch):
    assert logits_error(mistral4, start_server("--row-width=320"), monkeypatch) <= BOUND


def test_mistral4_does_not_with_the_scale_of_its_width(mistral4, start_server, monkeypatch):
    server = start_server("--row-width=320")
    assert logits_error(mistral4, server, monkeypatch, softmax_scale=320**-0.5) > 10 * BOUND


def test_mistral4_is_refused_without_its_width(mistral4, server, monkeypatch):
    with pytest.raises(mla_client.InvalidRequest, match="expected a last axis of 576"):
        logits_error(mistral4, server, monkeypatch)
