#!/usr/bin/env python3
"""Runs orchestrator.py over two servers with small caches, and kills both midway.

One stays down. The other has a store, and is started again.

The model is transformers' DeepSeek-V3, small and with random weights. Every token's logits are
compared with the unmodified model's. Needs mla_client, torch and transformers.
"""

import random
import sys
import tempfile
from contextlib import ExitStack
from typing import Any

import deepseek
import mla_client
import torch
from mla_commands import KV_FORMATS, example_parser, server_on_socket
from orchestrator import Chat, Orchestrator

# The chats use only this many of the model's words, so drafts from earlier text are often right.
WORDS = 16
SYSTEM_TOKENS, CHATS, REPLY_TOKENS = 40, 6, 10
CACHE_TOKENS = 320  # On each server: too few for a full batch.
KILL_AT_STEP, SAVE_AT_STEP, RESTART_AT_STEP = 6, 12, 15
ROW_BYTES = {"bf16": 1152, "fp8": 580, "mxfp4": 306, "flashmla": 656}
# About twice what one attention may lose in each format: see docs/accuracy.md.
ERROR_BOUNDS = {"bf16": 0.012, "fp8": 0.06, "mxfp4": 0.24, "flashmla": 0.06}


def likeliest(logits: torch.Tensor) -> list[int]:
    return list(logits[:, :WORDS].argmax(-1).tolist())


def error_of(model: Any, chat: Chat) -> float:
    """The relative L2 error of the worst token's logits."""
    own = model(torch.tensor([chat.text], device=model.device), use_cache=False).logits[0]
    positions, logits = zip(*chat.logits, strict=True)
    if not set(positions) >= set(range(SYSTEM_TOKENS, len(chat.text) - 1)):
        sys.exit("FAILED: a token has no logits")
    expected = own[list(positions)]
    return float(((torch.stack(logits) - expected).norm(dim=-1) / expected.norm(dim=-1)).max())


def main(arguments: list[str] | None = None) -> None:
    parser = example_parser(__doc__)
    parser.add_argument("--device", default="cpu", help="the model's, such as cuda")
    parser.add_argument("--kv-format", choices=KV_FORMATS, default="bf16")
    parser.add_argument("--softmax-scale", type=float, help="a wrong one, to see it fail")
    flags = parser.parse_args(arguments)

    model = deepseek.random_model().to(flags.device)
    print(f"The model's softmax scale is {deepseek.softmax_scale(model):.6f}")
    layers, generator = model.config.num_hidden_layers, random.Random(0)
    server_flags = [
        f"--backend={flags.backend}",
        f"--kv-format={flags.kv_format}",
        f"--layers={layers}",
        "--page-tokens=16",
        f"--cache-bytes={CACHE_TOKENS * layers * ROW_BYTES[flags.kv_format]}",
        "--prefix-cache",
        "--allow-shared-memory",
    ]

    def words(least: int, most: int) -> list[int]:
        return generator.choices(range(WORDS), k=generator.randint(least, most))

    with ExitStack() as stack:
        store = f"--store-dir={stack.enter_context(tempfile.TemporaryDirectory())}"
        servers = [
            stack.enter_context(server_on_socket(flags.bin, *server_flags, *own))
            for own in ([], [store])
        ]
        client = mla_client.Client([it.address for it in servers], transport="shm", retry_seconds=1)
        stack.enter_context(client)
        orchestrator = Orchestrator(model, client, words(SYSTEM_TOKENS, SYSTEM_TOKENS), likeliest)
        orchestrator.softmax_scale = flags.softmax_scale or orchestrator.softmax_scale
        widest = 4 if "draft_trees" in client.info().features else 1
        chats = [
            Chat([words(5, 40), words(5, 20)], REPLY_TOKENS, branches=widest if n % 3 else 1)
            for n in range(CHATS)
        ]
        arriving, steps = list(chats), 0
        while arriving or orchestrator.waiting or orchestrator.running:
            if arriving:
                orchestrator.submit(arriving.pop())
            if (steps := steps + 1) == KILL_AT_STEP:
                servers[0].process.kill()
            elif steps == SAVE_AT_STEP:
                with mla_client.Client(servers[1].address) as operator:
                    operator.save()
            elif steps == RESTART_AT_STEP:
                servers[1].restart()
            orchestrator.step()

    print(f"{CHATS} chats took {steps} steps, with drafts of up to {widest} branches")
    for event, count in sorted(orchestrator.events.items()):
        print(f"{count:5} {event}")
    errors, bound = [error_of(model, chat) for chat in chats], ERROR_BOUNDS[flags.kv_format]
    verdict = f"the logits' worst relative error is {max(errors):.4f}, and the bound is {bound}"
    if not all(error <= bound for error in errors):
        sys.exit(f"FAILED: {verdict}")
    print(f"OK: {verdict}")


if __name__ == "__main__":
    main()
