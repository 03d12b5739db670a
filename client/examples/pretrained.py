#!/usr/bin/env python3
"""Serves every layer's decode attention of a small pretrained model, in each cache format.

Scores a text against the unmodified model, then generates. packing.py fits the model's ordinary
attention into the row. Needs mla_client, torch and transformers.
"""

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mla_client
import torch
from mla_commands import DEFAULT_MODEL, DEFAULT_TEXT, KV_FORMATS, example_parser, server_on_socket
from packing import Packing, read_values
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer


def attend(module: Any, query: Any, key: Any, value: Any, *rest: Any, **options: Any) -> Any:
    """A transformers attention function. Its tensors are (batch, heads, tokens, width)."""
    decode: Callable[..., Any] | None = options.pop("decode", None)
    if decode is None:
        return AttentionInterface()["sdpa"](module, query, key, value, *rest, **options)
    packing = Packing(query.shape[1], key.shape[1], key.shape[3])
    if packing.groups > 1:
        sys.exit(f"a token's keys and values need {packing.groups} rows, expected one")
    q, k, v = (tensor.transpose(1, 2).numpy() for tensor in (query, key, value))
    [q], [rows] = packing.query(q), packing.rows(k, v)
    output, _ = decode(module.layer_idx, q, rows, softmax_scale=module.scaling)
    return torch.from_numpy(read_values(output, packing.value_columns, packing.width)), None


def load(name: str) -> tuple[Any, Any]:
    """A Llama-style model in float32, which attends as ever unless it is given `decode`."""
    AttentionInterface.register("mla_serve", attend)
    model = AutoModelForCausalLM.from_pretrained(name, attn_implementation="mla_serve").float()
    return model.requires_grad_(False), AutoTokenizer.from_pretrained(name)


def extend(
    model: Any, client: mla_client.Client, sequence: mla_client.Sequence, tokens: list[int]
) -> torch.Tensor:
    """Appends the tokens, and returns their logits."""
    positions = sequence.length + torch.arange(len(tokens))[None]
    decode = functools.partial(client.decode, [sequence])
    inputs = torch.tensor([tokens])
    return model(inputs, position_ids=positions, use_cache=False, decode=decode).logits[0]


def generate(model: Any, client: mla_client.Client, prompt: list[int], count: int) -> list[int]:
    text = list(prompt)
    with client.sequence() as sequence:
        for _ in range(count):
            text.append(int(extend(model, client, sequence, text[sequence.length :])[-1].argmax()))
    return text[len(prompt) :]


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
    own = model(torch.tensor([tokens[:-1]]), use_cache=False).logits[0]
    print(f"{flags.model} on {len(tokens)} tokens of {flags.text.name}")
    print(f"{'cache':10}{'perplexity':>12}{'top-1 agreement':>17}{'KL divergence':>15}")
    report("unmodified", own, own, tokens)
    generated = model.generate(
        torch.tensor([prompt]), max_new_tokens=flags.new_tokens, do_sample=False, pad_token_id=0
    )
    texts = {"unmodified": generated[0, len(prompt) :]}
    server_flags = [f"--backend={flags.backend}", "--cache-bytes=512MiB"]
    server_flags.append(f"--layers={model.config.num_hidden_layers}")
    for kv_format in flags.kv_format:
        with (
            server_on_socket(flags.bin, *server_flags, f"--kv-format={kv_format}") as server,
            mla_client.Client(server.address) as client,
        ):
            with client.sequence() as sequence:
                report(kv_format, extend(model, client, sequence, tokens[:-1]), own, tokens)
            texts[kv_format] = generate(model, client, prompt, flags.new_tokens)
    print(f"\n{flags.prompt!r} goes on:")
    for name, new_tokens in texts.items():
        print(f"{name:11}{tokenizer.decode(new_tokens)!r}")


if __name__ == "__main__":
    main()
