#!/usr/bin/env python3
"""Two requests share a prompt's pages, and each decodes speculatively, with rollback.

The drafts are copied from earlier in the text. The unmodified model checks every token.
Needs mla_client, torch and transformers.
"""

import sys
from typing import Any

import mla_client
import torch
from mla_commands import DEFAULT_MODEL, DEFAULT_TEXT, example_parser
from pretrained import load
from served_model import ServedModel, own_logits, serve

SHARED_TOKENS, NEW_TOKENS, DRAFT_TOKENS = 128, 24, 4
ENDINGS = ("\n\nA tide mill works for", "\n\nThe miller lifts the")
# A near tie may go either way with a bf16 cache. A stale row costs whole units.
LOGIT_TOLERANCE = 0.1


def draft(tokens: list[int]) -> list[int]:
    """What followed the last token when it last appeared."""
    for index in reversed(range(len(tokens) - 1)):
        if tokens[index] == tokens[-1]:
            return tokens[index + 1 : index + 1 + DRAFT_TOKENS]
    return []


def speculate(served: ServedModel, sequence: mla_client.Sequence, prompt: list[int]) -> list[int]:
    """Returns the new tokens. The sequence holds all of the prompt but its last token."""
    tokens = list(prompt)
    steps = drafted = kept = 0
    while len(tokens) < len(prompt) + NEW_TOKENS:
        guesses = draft(tokens)
        best = served.decode([sequence], [tokens[-1:] + guesses])[0].argmax(-1).tolist()
        right = next((i for i, guess in enumerate(guesses) if guess != best[i]), len(guesses))
        tokens += best[: right + 1]
        if right < len(guesses):
            sequence.truncate(len(tokens) - 1)  # Drops the wrong guesses' rows, in every layer.
        steps, drafted, kept = steps + 1, drafted + len(guesses), kept + right
    print(f"{steps} steps kept {kept} drafted tokens and rolled back {drafted - kept}")
    return tokens[len(prompt) :]


def check(model: Any, prompt: list[int], new_tokens: list[int]) -> None:
    logits = own_logits(model, prompt + new_tokens[:-1])[len(prompt) - 1 :]
    chosen = logits[torch.arange(len(new_tokens)), new_tokens]
    if not (shortfall := float((logits.max(-1).values - chosen).max())) <= LOGIT_TOLERANCE:
        sys.exit(f"FAILED: a token's logit is {shortfall:.3f} below the unmodified model's best")


def main(arguments: list[str] | None = None) -> None:
    flags = example_parser(__doc__).parse_args(arguments)
    model, tokenizer = load(DEFAULT_MODEL)
    shared = tokenizer.encode(DEFAULT_TEXT.read_text(encoding="utf-8"))[:SHARED_TOKENS]

    with serve(model, flags.bin, flags.backend, "bf16") as served:
        client = served.client

        def pages_used() -> int:
            info = client.info()
            return info.total_pages - info.free_pages

        with client.sequence() as parent:
            served.prefill(parent, shared)
            print(f"The prompt takes {pages_used()} pages")
            requests = [parent.fork() for _ in ENDINGS]
        print(f"{len(requests)} forks of it take {pages_used()} pages")

        for sequence, ending in zip(requests, ENDINGS, strict=True):
            prompt = shared + tokenizer.encode(ending)
            with sequence:
                served.decode([sequence], [prompt[len(shared) : -1]])
                new_tokens = speculate(served, sequence, prompt)
            print(f"  {ending.strip()!r} goes on: {tokenizer.decode(new_tokens)!r}")
            check(model, prompt, new_tokens)
    print("OK: every token is the unmodified model's choice, or ties with it")


if __name__ == "__main__":
    main()
