#!/usr/bin/env python3
"""Serves every layer's decode attention of a small pretrained model, in each cache format.

Scores a text against the unmodified model, then generates. packing.py fits the model's ordinary
attention into the row. Needs mla_client, torch and transformers.
"""

import sys
from pathlib import Path
from typing import Any

import torch
from mla_commands import DEFAULT_MODEL, DEFAULT_TEXT, KV_FORMATS, example_parser
from packing import Packing, read_values
from served_model import ServedModel, Step, own_logits, serve
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer


def attend(module: Any, query: Any, key: Any, value: Any, *rest: Any, **options: Any) -> Any:
    """A transformers attention function. Its tensors are (batch, heads, tokens, width)."""
    step: Step | None = options.pop("mla", None)
    if step is not None:
        packing = Packing(query.shape[1], key.shape[1], key.shape[3])
        if packing.groups > 1:
            sys.exit(f"a token's keys and values need {packing.groups} rows, expected one")
        q, k, v = (tensor.transpose(1, 2).numpy() for tensor in (query, key, value))
        [rows], layer = packing.rows(k, v), module.layer_idx
        if not step.prefill:
            output, _ = step.client.decode(
                step.sequences, layer, packing.query(q)[0], rows, softmax_scale=module.scaling
            )
            return torch.from_numpy(read_values(output, packing.value_columns, packing.width)), None
        step.sequences[0].write(layer, rows[0])
    return AttentionInterface()["sdpa"](module, query, key, value, *rest, **options)


def load(name: str) -> tuple[Any, Any]:
    """A Llama-style model in float32, which attends as ever unless it is given a Step."""
    AttentionInterface.register("mla_serve", attend)
    model = AutoModelForCausalLM.from_pretrained(name, attn_implementation="mla_serve").float()
    return model, AutoTokenizer.from_pretrained(name)


def served_logits(served: ServedModel, tokens: list[int]) -> torch.Tensor:
    """Feeds the whole text through decode, as many tokens at a time as a call takes."""
    step = served.client.info().limits.max_query_tokens
    with served.client.sequence() as sequence:
        pieces = (tokens[first : first + step] for first in range(0, len(tokens), step))
        return torch.cat([served.decode([sequence], [piece])[0] for piece in pieces])


def report(name: str, logits: torch.Tensor, own: torch.Tensor, tokens: list[int]) -> None:
    logs, own_logs = logits.log_softmax(-1), own.log_softmax(-1)
    perplexity = torch.nn.functional.nll_loss(logs, torch.tensor(tokens[1:])).exp()
    agreement = (logits.argmax(-1) == own.argmax(-1)).float().mean()
    divergence = (own_logs.exp() * (own_logs - logs)).sum(-1).mean()
    print(f"{name:10}{perplexity:12.3f}{agreement:17.1%}{divergence:15.5f}", flush=True)


def main(arguments: list[str] | None = None) -> None:
    parser = example_parser(__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a name or a folder")
    parser.add_argument("--kv-format", choices=KV_FORMATS, nargs="+", default=KV_FORMATS)
    parser.add_argument("--text", type=Path, default=DEFAULT_TEXT, help="to score")
    parser.add_argument("--text-tokens", type=int, default=2048, help="at most")
    parser.add_argument("--prompt", default="The difference between a river and a canal is")
    parser.add_argument("--new-tokens", type=int, default=32)
    flags = parser.parse_args(arguments)
    if flags.text_tokens < 2 or flags.new_tokens < 1:
        parser.error("expected --text-tokens of at least 2, and --new-tokens of at least 1")
    try:
        text = flags.text.read_text(encoding="utf-8")
    except (OSError, UnicodeError) as error:
        parser.error(f"--text: {error}")

    model, tokenizer = load(flags.model)
    tokens, prompt = tokenizer.encode(text)[: flags.text_tokens], tokenizer.encode(flags.prompt)
    if min(len(tokens), len(prompt)) < 2:
        parser.error("expected at least 2 tokens in each of --text and --prompt")
    own = own_logits(model, tokens[:-1])
    print(f"{flags.model} on {len(tokens)} tokens of {flags.text.name}")
    print(f"{'cache':10}{'perplexity':>12}{'top-1 agreement':>17}{'KL divergence':>15}")
    report("unmodified", own, own, tokens)
    generated = model.generate(
        torch.tensor([prompt]), max_new_tokens=flags.new_tokens, do_sample=False, pad_token_id=0
    )
    texts = {"unmodified": generated[0, len(prompt) :]}
    for kv_format in flags.kv_format:
        with serve(model, flags.bin, flags.backend, kv_format) as served:
            report(kv_format, served_logits(served, tokens[:-1]), own, tokens)
            with served.client.sequence() as sequence:
                served.prefill(sequence, prompt[:-1])
                [texts[kv_format]] = served.generate([sequence], prompt[-1:], flags.new_tokens)
    print(f"\n{flags.prompt!r} goes on:")
    for name, new_tokens in texts.items():
        print(f"{name:11}{tokenizer.decode(new_tokens)!r}")


if __name__ == "__main__":
    main()
