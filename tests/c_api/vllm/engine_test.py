"""A real vLLM generates through our backend on the CPU. scripts/check-vllm runs this."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

LAYERS = 2
# The two kernels round differently, and the model's other bf16 arithmetic then does too.
BOUND = 0.02


@pytest.fixture(scope="module")
def generate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    config = transformers.DeepseekV3Config(
        vocab_size=128,
        hidden_size=256,
        intermediate_size=256,
        num_hidden_layers=LAYERS,
        first_k_dense_replace=LAYERS,
        num_attention_heads=16,
        num_key_value_heads=16,
        q_lora_rank=128,
        initializer_range=0.08,  # Large enough that the softmax is far from flat.
    )
    torch.manual_seed(0)
    transformers.DeepseekV3ForCausalLM(config).bfloat16().save_pretrained(folder)

    def run(variant):
        program, result = Path(__file__).with_name("generate.py"), folder.parent / variant
        subprocess.run([sys.executable, program, folder, variant, result], check=True)
        return torch.load(result)

    own = run("own")["logits"]

    def compare(variant):
        result = run(variant)
        error = ((result["logits"] - own).norm(dim=1) / own.norm(dim=1)).max().item()
        print(f"{variant}: the worst of {len(own)} tokens' logits differ by {error:.4f}")
        assert result["layers"] == LAYERS * len(result["query_tokens"]) > 0
        return error, max(result["query_tokens"])

    return compare


@pytest.mark.parametrize(("variant", "query_tokens"), [("ours", 1), ("speculative", 3)])
def test_logits_match_vllms_own_backend(generate, variant, query_tokens):
    error, most_tokens = generate(variant)
    assert error <= BOUND
    assert most_tokens == query_tokens


def test_a_wrong_softmax_scale_would_be_seen(generate):
    assert generate("wrong")[0] > BOUND
