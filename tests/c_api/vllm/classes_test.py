"""Our classes over the real ones of vLLM with no engine, on the CPU or on MLA_TEST_BACKEND."""

import pickle
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from paged import DEVICE, SCALE, block_table, check, ints, normal, rows_seen
from vllm.config import VllmConfig, get_current_vllm_config, set_current_vllm_config
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.kv_cache_interface import MLAAttentionSpec

HEADS = 4
LAYER = SimpleNamespace(_k_scale=torch.tensor(0.02, device=DEVICE))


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


def captured(step):
    """A function that runs `step` again and returns its result: on a GPU, by replaying a graph."""
    step()
    if DEVICE == "cpu":
        return step
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = step()
    return lambda: graph.replay() or result


def make_builder(layer, page_tokens, drafts):
    """Over stand-ins for the model, which only its sizes are asked of."""
    config = get_current_vllm_config()
    model = mock.Mock(max_model_len=4096, dtype=torch.bfloat16, get_head_size=lambda: 576)
    speculation = mock.Mock(
        num_speculative_tokens=drafts, parallel_drafting=False, max_num_new_slots_for_drafting=0
    )
    vars(config).update(model_config=model, speculative_config=speculation)
    config.compilation_config.static_forward_context["layer"] = SimpleNamespace(
        **vars(layer), prefill_backend=mock.Mock()
    )
    spec = MLAAttentionSpec(
        block_size=page_tokens, num_kv_heads=1, head_size=576, dtype=torch.bfloat16
    )
    builder = backend_named("MLA_KERNELS").get_builder_cls()
    return builder(spec, ["layer"], config, torch.device(DEVICE))


@pytest.mark.parametrize("fp8", [False, True])
def test_dense_metadata_is_built_once_and_replayed_with_padding(fp8):
    layers = [make_layer("MLA_KERNELS") for _ in range(2)]
    table, lengths, starts = block_table([3840] * 3, 3, 1280), ints([2, 2, 2]), ints([0, 2, 4, 6])
    batch = CommonAttentionMetadata(
        query_start_loc=starts,
        query_start_loc_cpu=starts.cpu(),
        seq_lens=lengths,
        num_reqs=3,
        num_actual_tokens=6,
        max_query_len=2,
        max_seq_len=3840,
        block_table_tensor=table,
        slot_mapping=ints([-1] * 6),
    )
    metadata = make_builder(layers[0], 1280, drafts=1).build_for_cudagraph_capture(batch)
    caches, query = [make_cache(fp8, 1280) for _ in layers], normal(6, HEADS, 576)
    replay = captured(
        lambda: [
            layer.forward_mqa(query.split([512, 64], dim=2), cache, metadata, LAYER)
            for layer, (cache, _) in zip(layers, caches, strict=True)
        ]
    )
    table[2] = ints([-1, 99, -1])
    for rows in ([1500, 2, 0], [40, 2700, 0]):
        lengths.copy_(ints(rows))
        for result, (_, values) in zip(replay(), caches, strict=True):
            check(result, query, values, rows_seen(table, rows, 1280, 2))


@pytest.fixture
def sparse(monkeypatch):
    backend_named("MLA_KERNELS_SPARSE")
    monkeypatch.setattr(
        "vllm.model_executor.layers.attention.sparse_mla_attention"
        ".get_tensor_model_parallel_world_size",
        lambda: 1,
    )


@pytest.mark.skipif(DEVICE == "cpu", reason="vLLM converts positions to rows only on a GPU")
@pytest.mark.parametrize("fp8", [False, True])
def test_sparse_positions_are_replayed(fp8, sparse):
    positions, table = ints([[-1] * 2048] * 3), block_table([192] * 3, 3, 64)
    layer = make_layer("MLA_KERNELS_SPARSE", topk_indices_buffer=positions)
    (cache, values), query = make_cache(fp8, 64), normal(3, HEADS, 576)
    metadata = SimpleNamespace(
        topk_start=0,
        num_decode_tokens=3,
        block_size=64,
        kv_gathered=True,  # Has the rows found on the layer's own stream.
        req_id_per_token=ints([0, 1, 2]),
        block_table=table,
    )
    replay = captured(lambda: layer.forward_mqa(query, cache, metadata, LAYER))
    for counts in ([192, 1, 0], [3, 0, 100]):
        chosen = [torch.randperm(192, device=DEVICE)[:count] for count in counts]
        positions.fill_(-1)
        for row, own in zip(positions, chosen, strict=True):
            row[: len(own)] = own
        rows = rows_seen(table, [192] * 3, 64)
        check(replay(), query, values, [row[own] for row, own in zip(rows, chosen, strict=True)])


@pytest.mark.parametrize("fp8", [False, True])
def test_sparse_rows_in_several_calls(fp8, sparse, monkeypatch):
    monkeypatch.setattr("mla_kernels.vllm.sparse._MAX_QUERIES", 2 * HEADS)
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
