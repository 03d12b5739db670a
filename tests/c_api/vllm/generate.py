"""Usage: generate.py MODEL own|ours|speculative|wrong RESULT

Generates with vLLM on the CPU, and saves the logits and how our backend was called.
"""

import os
import sys

os.environ.update(
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    HF_HUB_OFFLINE="1",
)

import torch
from vllm import LLM, SamplingParams
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

VOCABULARY = 128


def use_our_backend(calls, scale_factor):
    # The CPU platform ignores a backend's name, so ours takes the place of its own.
    load_general_plugins()
    backend = AttentionBackendEnum["MLA_KERNELS"]
    register_backend(AttentionBackendEnum.CPU_MLA, backend.get_path())
    dense = sys.modules[backend.get_class().__module__]
    plan, attend = dense.plan, dense.attend

    def noted_plan(*args, **kwargs):
        calls["query_tokens"].append(kwargs["query_tokens"])
        return plan(*args, **kwargs)

    def noted_attend(query, cache, step, scale, **kwargs):
        calls["layers"] += 1
        return attend(query, cache, step, scale * scale_factor, **kwargs)

    dense.plan, dense.attend = noted_plan, noted_attend


def main(model, variant, result):
    calls = {"query_tokens": [], "layers": 0}
    if variant != "own":
        use_our_backend(calls, 0.9 if variant == "wrong" else 1)
    drafts = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2}
    engine = LLM(
        model,
        dtype="bfloat16",
        attention_backend="CPU_MLA",
        enforce_eager=True,
        skip_tokenizer_init=True,
        max_model_len=256,
        max_num_seqs=4,
        kv_cache_memory_bytes=16 << 20,
        # With vLLM's CPU kernel for this, a token's rotary values depend on its place in the batch.
        compilation_config={"custom_ops": ["all", "-rotary_embedding"]},
        max_logprobs=VOCABULARY,
        logprobs_mode="raw_logits",
        speculative_config=drafts if variant == "speculative" else None,
    )
    torch.manual_seed(0)
    prompts = [{"prompt_token_ids": torch.randint(VOCABULARY, (n,)).tolist()} for n in (5, 30, 140)]
    # Every run is held to the same tokens, so that a near tie cannot send one off by itself.
    sampling = [
        SamplingParams(
            temperature=0,
            max_tokens=count,
            ignore_eos=True,
            detokenize=False,
            allowed_token_ids=[count],
            logprobs=VOCABULARY,
        )
        for count in (20, 9, 14)
    ]
    logits = [
        [step[token].logprob for token in range(VOCABULARY)]
        for request in engine.generate(prompts, sampling, use_tqdm=False)
        for step in request.outputs[0].logprobs
    ]
    torch.save({"logits": torch.tensor(logits), **calls}, result)


if __name__ == "__main__":
    main(*sys.argv[1:])
