#!/usr/bin/env python3
"""Replays seeded chats whose rows are three times the pool, with the cache's tiers and without.

The chats share a system prompt, and their turns come one at a time in a random order. A turn
resumes its chat, writes a message and decodes a reply, whose answer in every layer is checked
against float64. No model runs, so the time to resume leaves out computing the rows that are written
again. Prints a Markdown table. Needs mla_client.
"""

import argparse
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import ml_dtypes
import mla_client
import numpy as np
import numpy.typing as npt
from mla_commands import LATENT_VALUES, ROW_VALUES, example_parser, head_errors, server_on_socket

PAGE_TOKENS, ROW_BYTES = 64, 580  # In fp8.
POOLS_IN_WORKING_SET = 3
SYSTEM_TOKENS, REPLY_TOKENS = 2 * PAGE_TOKENS, 4
WORDS, HEADS, SOFTMAX_SCALE = 509, 2, 0.135234
PARK_SECONDS = 0.005  # Short, so that the pauses between turns can be.
ERROR_BOUND = 0.006  # See docs/accuracy.md.

Tokens = npt.NDArray[np.int64]


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class Setup(NamedTuple):
    prefix_cache: bool
    host_tier: bool
    stays_open: bool  # Between turns, until its pages are needed. Otherwise it is released at once.

    def __str__(self) -> str:
        tiers = ["prefix cache"] * self.prefix_cache + ["host tier"] * self.host_tier
        return f"{' and '.join(tiers) or 'none'} | {'open' if self.stays_open else 'released'}"


SETUPS = (
    Setup(prefix_cache=False, host_tier=False, stays_open=True),
    Setup(prefix_cache=True, host_tier=False, stays_open=False),
    Setup(prefix_cache=True, host_tier=True, stays_open=False),
    Setup(prefix_cache=True, host_tier=True, stays_open=True),
)


class Turn(NamedTuple):
    chat: int
    history: Tokens
    text: Tokens  # The history, the message and the reply.


class Trace:
    """The turns, and a stand-in for the model that gives each word a row in each layer."""

    def __init__(self, seed: int, chats: int, turns: int, message_tokens: int, layers: int) -> None:
        generator = np.random.default_rng(seed)
        self.layers = layers
        self.system_prompt = generator.integers(WORDS, size=SYSTEM_TOKENS)
        texts = [self.system_prompt] * chats
        self.turns: list[Turn] = []
        for chat in generator.permutation(np.repeat(np.arange(chats), turns)).tolist():
            count = generator.integers(1, 2 * message_tokens) + REPLY_TOKENS
            history = texts[chat]
            texts[chat] = np.concatenate([history, generator.integers(WORDS, size=count)])
            self.turns.append(Turn(chat, history, texts[chat]))
        self.tokens = SYSTEM_TOKENS + sum(len(text) - SYSTEM_TOKENS for text in texts)
        own_pages = sum(pages_for(len(text) - SYSTEM_TOKENS) for text in texts)
        self.pages = pages_for(SYSTEM_TOKENS) + own_pages
        self.pool_pages = self.pages // POOLS_IN_WORKING_SET
        if max(map(len, texts)) > self.pool_pages * PAGE_TOKENS:
            sys.exit(f"--chats is {chats}, too few for the longest to fit in a third of them all")
        self._codes = generator.standard_normal((WORDS, ROW_VALUES)).astype(ml_dtypes.float8_e4m3fn)
        self._values = self._codes.astype(np.float64)
        # So small that the softmax is nearly flat, and any wrong page shows.
        query = generator.standard_normal((REPLY_TOKENS, HEADS, ROW_VALUES)) / 4
        self.query: Any = query.astype(ml_dtypes.bfloat16)
        self._weights = np.exp(SOFTMAX_SCALE * self.query.astype(np.float64) @ self._values.T)

    def rows(self, tokens: Tokens, layers: Any) -> mla_client.Encoded[Any]:
        """In the cache's format, so that they are stored exactly."""
        return mla_client.Encoded("fp8", self._codes[np.add.outer(layers, tokens) % WORDS], 1.0)

    def check(self, turn: Turn, layer: int, output: Any) -> None:
        """A word has one row, so an answer depends only on how often the token sees each word."""
        words = (turn.text + layer) % WORDS
        ends = len(words) + 1 + np.arange(-REPLY_TOKENS, 0)
        counts = np.array([np.bincount(words[:end], minlength=WORDS) for end in ends])
        weights = self._weights * counts[:, None]
        weights /= weights.sum(axis=-1, keepdims=True)
        # Not a matmul, whose threads would go on spinning while the next turn is timed.
        expected = np.einsum("thw,wv->thv", weights, self._values[:, :LATENT_VALUES])
        error = head_errors(output, expected).max()
        if not error <= ERROR_BOUND:
            sys.exit(
                f"FAILED: chat {turn.chat}'s answer over {len(words)} rows of layer {layer} "
                f"is off by {error:.4f}, and the bound is {ERROR_BOUND}"
            )


@dataclass
class Replay:
    client: mla_client.Client
    trace: Trace
    setup: Setup
    tokens_written: int = 0
    resume_seconds: list[float] = field(default_factory=list)  # Of all turns but a chat's first.
    idle: dict[int, mla_client.Sequence] = field(default_factory=dict)  # The oldest first.

    def run(self) -> None:
        self.system = self.client.sequence()
        self.extend(self.system, self.trace.system_prompt)
        if self.setup.prefix_cache:
            self.system.publish(self.trace.system_prompt)
        for turn in self.trace.turns:
            if self.setup.host_tier:
                time.sleep(2 * PARK_SECONDS)
            else:
                self.make_room(turn)
            start = time.perf_counter()
            sequence = self.resume(turn)
            if len(turn.history) > SYSTEM_TOKENS:
                self.resume_seconds.append(time.perf_counter() - start)
            self.extend(sequence, turn.text[:-REPLY_TOKENS])
            for layer in range(self.trace.layers):
                self.reply(sequence, turn, layer)
            self.tokens_written += REPLY_TOKENS
            if self.setup.stays_open:
                self.idle[turn.chat] = sequence
            else:
                sequence.publish(turn.text)
                sequence.release()

    def resume(self, turn: Turn) -> mla_client.Sequence:
        """Returns once the whole history is on the device."""
        if turn.chat in self.idle:
            sequence = self.idle.pop(turn.chat)
        elif self.setup.prefix_cache:
            sequence = self.client.sequence(tokens=turn.history)
        else:
            sequence = self.system.fork()
        if self.setup.host_tier:
            sequence.fetch()
        self.extend(sequence, turn.history)
        return sequence

    def extend(self, sequence: mla_client.Sequence, text: Tokens) -> None:
        if len(lacking := text[sequence.length :]):
            rows = self.trace.rows(lacking, np.arange(self.trace.layers))
            self.client.write([sequence], [rows])
            self.tokens_written += len(lacking)

    def reply(self, sequence: mla_client.Sequence, turn: Turn, layer: int) -> None:
        answer = self.client.decode(
            [sequence],
            layer,
            self.trace.query,
            self.trace.rows(turn.text[-REPLY_TOKENS:], layer),
            softmax_scale=SOFTMAX_SCALE,
            query_tokens=[REPLY_TOKENS],
        )
        self.trace.check(turn, layer, answer.output.astype(np.float64))

    def make_room(self, turn: Turn) -> None:
        """Releases the other chats that have been idle longest, until the turn fits."""
        held = len(turn.history) if turn.chat in self.idle else SYSTEM_TOKENS
        needed = pages_for(len(turn.text)) - pages_for(held)
        others = [chat for chat in self.idle if chat != turn.chat]
        while others and self.client.info().free_pages < needed:
            self.idle.pop(others.pop(0)).release()


def server_flags(trace: Trace, setup: Setup) -> list[str]:
    page_bytes = PAGE_TOKENS * trace.layers * ROW_BYTES
    flags = [
        "--kv-format=fp8",
        f"--layers={trace.layers}",
        f"--page-tokens={PAGE_TOKENS}",
        f"--cache-bytes={trace.pool_pages * page_bytes}",
        "--allow-shared-memory",
    ]
    if setup.prefix_cache:
        flags.append("--prefix-cache")
    if setup.host_tier:
        flags += [f"--host-cache-bytes={trace.pages * page_bytes}", f"--park-after={PARK_SECONDS}s"]
    return flags


def at_least(lowest: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if int(text) < lowest:
            raise argparse.ArgumentTypeError(f"expected at least {lowest}")
        return int(text)

    return count


def main(arguments: list[str] | None = None) -> None:
    parser = example_parser(__doc__)
    parser.add_argument("--seed", type=at_least(0), default=0)
    parser.add_argument("--chats", type=at_least(1), default=24)
    parser.add_argument("--turns", type=at_least(2), default=6, help="of each chat")
    parser.add_argument("--message-tokens", type=at_least(1), default=600, help="on average")
    parser.add_argument("--layers", type=at_least(1), default=8)
    flags = parser.parse_args(arguments)

    trace = Trace(flags.seed, flags.chats, flags.turns, flags.message_tokens, flags.layers)
    lines = []
    for setup in SETUPS:
        own_flags = [f"--backend={flags.backend}", *server_flags(trace, setup)]
        with (
            server_on_socket(flags.bin, *own_flags) as server,
            mla_client.Client(server.address, transport="shm") as client,
        ):
            info, replay = client.info(), Replay(client, trace, setup)
            replay.run()
        again, times = replay.tokens_written - trace.tokens, 1000 * np.array(replay.resume_seconds)
        figures = (times.mean(), *np.percentile(times, [50, 99]))
        lines.append(f"| {setup} | {again:,} | {' | '.join(f'{it:.1f}' for it in figures)} |")
    print(
        f"{len(trace.turns)} turns on {info.backend} ({info.device_name}): {trace.tokens:,} rows "
        f"in each of {info.layers} layers, {trace.pages} pages, and a pool of {info.total_pages}\n"
    )
    print("| Tiers | Between turns | Rows written again | Mean ms to resume | Median | p99 |")
    print("| --- " * 6 + "|", *lines, sep="\n")
    print("\nOK: every answer is within the bound")


if __name__ == "__main__":
    main()
