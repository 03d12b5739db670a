"""What vLLM's CPU platform cannot run: our classes over its real ones, with made-up metadata."""

import pickle
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from paged import SCALE, block_table, check, ints, normal, rows_seen
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.attention.mla_attention import MLACommonDecodeMetadata
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backends.registry import AttentionBackendEnum

HEADS = 4
LAYER = SimpleNamespace(_k_scale=torch.tensor(0.02))


@pytest.fixture(autouse=True)
def configured(monkeypatch):
    # No engine starts, so what the platform would need for one does not matter.
    monkeypatch.setattr(type(current_platform), "check_and_update_config", lambda *args: None)
    load_general_plugins()
    with set_current_vllm_config(VllmConfig()):
        yield


def backend_named(name):
    try:
        return AttentionBackendEnum[name].get_class()
    except ImportError as error:
        if "needs a newer vLLM" in str(error):
            pytest.skip(str(error))
        raise


def make_layer(name, **changes):
    options = dict(
        num_heads=HEADS,
        head_size=576,
        scale=SCALE,
        num_kv_heads=1,
        alibi_slopes=None,
        sliding_window=None,
        kv_cache_dtype="auto",
        logits_soft_cap=None,
        attn_type="decoder",
        kv_sharing_target_layer_name=None,
        q_lora_rank=1536,
        kv_lora_rank=512,
        qk_nope_head_dim=128,
        qk_rope_head_dim=64,
        qk_head_dim=192,
        v_head_dim=128,
        kv_b_proj=None,
    )
    return backend_named(name).get_impl_cls()(**options | changes)


def make_cache(fp8, page_tokens):
    """One of two layers that share each page, and the values that it stands for."""
    cache = normal(3, 2, page_tokens, 576)
    if not fp8:
        return cache[:, 1], cache[:, 1]
    cache = (cache / LAYER._k_scale).to(torch.float8_e4m3fn)[:, 1]
    return cache, cache.float() * LAYER._k_scale


@pytest.mark.parametrize("fp8", [False, True])
def test_dense_metadata_that_is_used_again_with_padding(fp8):
    layers = [make_layer("MLA_KERNELS") for _ in range(2)]
    table = block_table([3840] * 3, 3, 1280)
    table[2] = ints([-1, 99, -1])
    decode = MLACommonDecodeMetadata(table, ints([0, 0, 0]), None)
    metadata = SimpleNamespace(decode=decode, num_decodes=3)
    for lengths in ([1500, 2, 0], [40, 2700, 0]):
        decode.seq_lens.copy_(ints(lengths))
        for layer in layers:
            (cache, values), query = make_cache(fp8, 1280), normal(6, HEADS, 576)
            result = layer.forward_mqa(query.split([512, 64], dim=2), cache, metadata, LAYER)
            check(result, query, values, rows_seen(table, lengths, 1280, 2))


@pytest.mark.parametrize("fp8", [False, True])
def test_sparse_rows_in_several_calls(fp8, monkeypatch):
    backend_named("MLA_KERNELS_SPARSE")
    monkeypatch.setattr("mla_kernels.vllm.sparse._MAX_QUERIES", 2 * HEADS)
    monkeypatch.setattr(
        "vllm.model_executor.layers.attention.sparse_mla_attention"
        ".get_tensor_model_parallel_world_size",
        lambda: 1,
    )
    layer = make_layer("MLA_KERNELS_SPARSE")
    (cache, values), query = make_cache(fp8, 64), normal(3, HEADS, 576)
    # vLLM counts the other layer's rows too: 128 to a page.
    rows, counts = ints([[5, 129, 319], [-1, -1, -1], [256, -1, -1]]), ints([3, 0, 1])
    result = layer._forward_mqa_kernel(
        query.split([512, 64], dim=2),
        cache,
        rows,
        counts,
        layer=LAYER,
        block_size=64,
        is_decode=True,
    )
    check(result, query, values, [[5, 65, 191], [], [128]])


@pytest.mark.parametrize("name", ["MLA_KERNELS", "MLA_KERNELS_SPARSE"])
def test_vllm_accepts_an_h100_and_refuses_the_rest(name):
    def objections(**changes):
        configuration = dict(
            head_size=576,
            dtype=torch.bfloat16,
            kv_cache_dtype="fp8",
            block_size=64,
            use_mla=True,
            has_sink=False,
            use_sparse=name.endswith("SPARSE"),
            use_mm_prefix=False,
            use_per_head_quant_scales=False,
            device_capability=DeviceCapability(9, 0),
            attn_type="decoder",
        )
        return backend.validate_configuration(**configuration | changes)

    backend = backend_named(name)
    assert not backend.get_builder_cls().__abstractmethods__
    assert objections() == []
    assert objections(dtype=torch.float16)
    assert objections(kv_cache_dtype="fp8_ds_mla")
    assert objections(head_size=512)
    assert objections(device_capability=DeviceCapability(10, 0))
    with pytest.raises(NotImplementedError, match="sliding_window"):
        make_layer(name, sliding_window=128)


def test_the_choice_reaches_a_process_that_has_loaded_no_plugin():
    program = "import pickle, sys; assert pickle.load(sys.stdin.buffer).name == 'MLA_KERNELS'"
    choice = pickle.dumps(AttentionBackendEnum["MLA_KERNELS"])
    subprocess.run([sys.executable, "-c", program], input=choice, check=True)
