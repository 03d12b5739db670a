"""Rows of 512 and 320, and transformers' DeepSeek-V4 over the former."""

import mla_kernels
import pytest
import torch
from mla_kernels.flash_mla import flash_mla_with_kvcache, get_mla_metadata
from paged import DEVICE, SCALE, block_table, check, ints, normal, rows_seen

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
LOGITS_BOUND = 0.012  # That of client/examples/serve_chats.py, for a bf16 cache.


@pytest.mark.parametrize("kv_format", ["bf16", "fp8", "mxfp4"])
@pytest.mark.parametrize("width", [512, 320])
def test_rows_are_written_and_attended(width, kv_format):
    rows, query, scales = normal(4, 24, width), normal(2, 3, width), None
    cache = torch.empty_like(rows)
    if kv_format == "fp8":
        cache, scales = cache.to(torch.float8_e4m3fn), normal(4, 24).float()
    elif kv_format == "mxfp4":
        cache, scales = (rows.new_empty(4, 24, width // n, dtype=torch.uint8) for n in (2, 32))
    mla_kernels.write_rows(cache, ints(range(96)), rows.flatten(0, 1), cache_scales=scales)
    values = cache.float()
    if kv_format == "fp8":
        values *= scales[..., None]
    elif kv_format == "mxfp4":
        values = E2M1.to(DEVICE)[torch.stack([cache & 15, cache >> 4], -1).flatten(2).long()]
        values *= (scales - 127.0).exp2().repeat_interleave(32, -1)
    assert (values - rows).norm() <= {"bf16": 0, "fp8": 0.04, "mxfp4": 0.15}[
        kv_format
    ] * rows.norm()

    table = block_table([90, 7], 4, 24)
    plan = mla_kernels.plan(cache, table, ints([90, 7]), heads=3)
    parts = tuple(query.split(256, -1)) if width == 320 else query
    result = mla_kernels.attend(parts, cache, plan, SCALE, cache_scales=scales)
    check(result, query, values, rows_seen(table, [90, 7], 24))


def test_a_plan_serves_only_its_own_width():
    plan = mla_kernels.plan(normal(1, 8, 576), ints([[0]]), ints([8]), heads=1)
    with pytest.raises(ValueError, match="cache has rows of 512, expected the plan's 576"):
        mla_kernels.attend(normal(1, 1, 512), normal(1, 8, 512), plan, SCALE)


@pytest.fixture(scope="module")
def deepseek_v4():
    """A layer of each kind, with the real rows, but few heads and a short window and list."""
    transformers = pytest.importorskip("transformers")
    kinds = ["compressed_sparse_attention", "heavily_compressed_attention", "sliding_attention"]
    config = transformers.DeepseekV4Config(
        vocab_size=256,
        hidden_size=128,
        moe_intermediate_size=32,
        num_hidden_layers=3,
        layer_types=kinds,  # The indexer comes first, so that rounding cannot change a list.
        mlp_layer_types=["moe"] * 3,
        n_routed_experts=2,
        num_experts_per_tok=2,  # Nor a choice of experts.
        num_attention_heads=8,
        q_lora_rank=64,
        o_groups=2,
        o_lora_rank=64,
        sliding_window=16,
        index_topk=8,
        index_n_heads=4,
        initializer_range=0.05,
        attn_implementation="eager",
    )
    torch.manual_seed(0)
    model = transformers.DeepseekV4ForCausalLM(config).eval().requires_grad_(False)
    for layer in model.model.layers:
        layer.self_attn.sinks.normal_(mean=2)
    return model


@pytest.mark.parametrize("left_out", [None, "sink", "second cache"])
def test_deepseek_v4_matches_unless_something_is_left_out(deepseek_v4, left_out, monkeypatch):
    count = 140  # Enough for one row of 128 tokens.
    tokens = torch.randint(256, (1, count))
    expected = deepseek_v4(tokens, use_cache=False).logits[0]

    def attend(module, query, key, value, mask, *, scaling, s_aux, **unused):
        query, key, mask, s_aux = (tensor.to(DEVICE) for tensor in (query, key, mask, s_aux))
        cache = key[0, 0].bfloat16()[:, None, None]  # Pages of one row: raw ones, then compressed.

        def lists(seen):
            return torch.where(seen[:, 0] == 0, ints(range(seen.shape[-1])), -1)

        options = {"indices": lists(mask[..., :count]), "softmax_scale": scaling}
        if left_out != "sink":
            options["attn_sink"] = s_aux
        if len(cache) > count and left_out != "second cache":
            options["extra_k_cache"] = cache[count:]
            options["extra_indices_in_kvcache"] = lists(mask[..., count:])
        q, metadata = query.transpose(1, 2).bfloat16(), get_mla_metadata()
        out, _ = flash_mla_with_kvcache(q, cache[:count], None, None, 512, *metadata, **options)
        return out.float().cpu(), None

    monkeypatch.setattr(f"{type(deepseek_v4).__module__}.eager_attention_forward", attend)
    actual = deepseek_v4(tokens, use_cache=False).logits[0]
    error = ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max()
    print(f"deepseek_v4 without {left_out}: the worst token's error is {error:.2g}")
    assert error > 10 * LOGITS_BOUND if left_out else error <= LOGITS_BOUND
