"""Continuous batching of chats, with the KV cache in mla-serve. serve_chats.py runs it."""

import collections
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import deepseek
import mla_client
import torch

MAX_BATCH = 6
CHUNK_TOKENS = 24  # Of a prompt, in one step.
DRAFT_DEPTH = 2

Choose = Callable[[torch.Tensor], list[int]]  # From logits (tokens, words) to each next token.


@dataclass(eq=False)
class Chat:
    messages: list[list[int]]  # The user's, still to come.
    reply_tokens: int  # The length of each reply.
    branches: int  # Of its drafts: 0 for none, 1 for a chain, and more for a tree.
    text: list[int] = field(default_factory=list)  # All so far, from the system prompt on.
    reply_end: int = 0
    logits: list[tuple[int, torch.Tensor]] = field(default_factory=list)  # With their positions.

    def next_turn(self) -> None:
        self.text += self.messages.pop(0)
        self.reply_end = len(self.text) + self.reply_tokens


@dataclass
class Feed:
    """What one sequence gives the model in a step: a chain of known tokens, then any drafts."""

    tokens: list[int]
    parents: list[int]
    positions: list[int]
    known: int

    @classmethod
    def chain(cls, tokens: list[int], start: int) -> "Feed":
        count = len(tokens)
        return cls(tokens, [*range(-1, count - 1)], [*range(start, start + count)], count)

    def add_branch(self, guesses: list[int]) -> None:
        parent = self.known - 1
        for guess in guesses:
            self.tokens.append(guess)
            self.parents.append(parent)
            self.positions.append(self.positions[parent] + 1)
            parent = len(self.tokens) - 1

    def accepted(self, best: list[int], end: int) -> list[int]:
        """The path on which every draft is the model's own choice, and leaves room before `end`."""
        path = [*range(self.known)]
        for token in range(self.known, len(self.tokens)):
            is_right = self.parents[token] == path[-1] and self.tokens[token] == best[path[-1]]
            if is_right and self.positions[token] + 1 < end:
                path.append(token)
        return path


def draft(text: list[int], branches: int) -> list[list[int]]:
    """Guesses that the last token goes on as it has before, in its most recent ways."""
    found: dict[int, list[int]] = {}
    for index in reversed(range(1, len(text))):
        if text[index - 1] == text[-1]:
            found.setdefault(text[index], text[index : index + DRAFT_DEPTH])
    return sorted(list(found.values())[:branches])


class Orchestrator:
    def __init__(
        self, model: Any, client: mla_client.Client, system_prompt: list[int], choose: Choose
    ) -> None:
        self.model, self.client = model, client
        self.system_prompt, self.choose = system_prompt, choose
        self.softmax_scale = deepseek.softmax_scale(model)
        self.waiting: list[Chat] = []
        self.running: dict[Chat, mla_client.Sequence] = {}
        self.batch_limit = MAX_BATCH
        self.events = collections.Counter[str]()

    def submit(self, chat: Chat) -> None:
        chat.text = list(self.system_prompt)
        chat.next_turn()
        self.waiting.append(chat)

    def step(self) -> None:
        """Takes every running chat one step on, or deals with what prevents that."""
        try:
            self.admit()
            try:
                self.advance()
            except mla_client.RowsLost as error:
                self.cut_back(error.lengths)
        except mla_client.CacheFull:
            if len(self.running) <= 1:
                raise
            self.requeue([*self.running][-1:], "chats preempted")
            self.batch_limit = len(self.running)  # Until one has ended.
        except mla_client.SequenceLost:
            self.requeue([chat for chat, it in self.running.items() if it.lost], "chats lost")

    def admit(self) -> None:
        """A chat starts with what has been published of its text, whose last token it must feed."""
        if chats := self.waiting[: self.batch_limit - len(self.running)]:
            sequences = self.client.create(tokens=[chat.text[:-1] for chat in chats])
            self.running.update(zip(chats, sequences, strict=True))
            self.events["tokens found published"] += sum(it.length for it in sequences)
            del self.waiting[: len(chats)]

    def advance(self) -> None:
        chats, sequences = list(self.running), list(self.running.values())
        feeds = [self.feed(chat, sequence.length) for chat, sequence in self.running.items()]
        with self.client.step(sequences):  # If this fails in any layer, no sequence has grown.
            logits = self.forward(sequences, feeds)
            paths = [
                feed.accepted(self.choose(own), chat.reply_end)
                for chat, feed, own in zip(chats, feeds, logits, strict=True)
            ]
            self.client.keep(sequences, paths)
        for each in zip(chats, feeds, logits, paths, strict=True):
            self.record(*each)
        if ended := [chat for chat in chats if len(chat.text) == chat.reply_end]:
            self.client.release([self.running.pop(chat) for chat in ended])
            self.batch_limit = MAX_BATCH
        for chat, feed in zip(chats, feeds, strict=True):
            if feed.known > 1 and (sequence := self.running.get(chat)):  # It was fed a chunk.
                sequence.publish(chat.text[: sequence.length])

    def feed(self, chat: Chat, cached: int) -> Feed:
        """A prompt, a new turn and a preempted chat's text all go in chunks."""
        feed = Feed.chain(chat.text[cached : cached + CHUNK_TOKENS], cached)
        if cached == len(chat.text) - 1:
            for guesses in draft(chat.text, chat.branches):
                feed.add_branch(guesses)
        return feed

    def forward(
        self, sequences: list[mla_client.Sequence], feeds: list[Feed]
    ) -> list[torch.Tensor]:
        counts = [len(feed.tokens) for feed in feeds]
        parents = [parent for feed in feeds for parent in feed.parents]

        def attend(layer: int, query: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
            return self.client.decode(
                sequences,
                layer,
                query,
                rows,
                softmax_scale=self.softmax_scale,
                query_tokens=counts,
                parents=parents,
            ).output

        tokens = [token for feed in feeds for token in feed.tokens]
        positions = [position for feed in feeds for position in feed.positions]
        return list(deepseek.forward(self.model, tokens, positions, attend).split(counts))

    def record(self, chat: Chat, feed: Feed, logits: torch.Tensor, path: list[int]) -> None:
        chat.logits += [(feed.positions[token], logits[token]) for token in path]
        if feed.positions[feed.known - 1] < len(chat.text) - 1:
            self.events["chunks before a prompt's last"] += 1
            return
        chat.text += self.choose(logits[path[feed.known - 1 :]])
        self.events["drafts rejected"] += len(feed.tokens) - len(path)
        branch = "first" if path[-1] == len(path) - 1 else "later"
        self.events[f"drafts accepted from a {branch} branch"] += len(path) - feed.known
        if len(chat.text) == chat.reply_end and chat.messages:
            chat.next_turn()
            self.events["further turns"] += 1

    def cut_back(self, good: dict[str, tuple[int, ...]]) -> None:
        """A store has kept their first rows. The next steps feed only the rest."""
        short = [sequence for sequence in self.running.values() if sequence.id in good]
        self.client.truncate(short, [min(good[sequence.id]) for sequence in short])
        self.events["tokens kept by a store"] += sum(sequence.length for sequence in short)

    def requeue(self, chats: list[Chat], event: str) -> None:
        """Their text is kept, so they go on where they were once it has been found or fed."""
        self.client.release([self.running.pop(chat) for chat in chats])
        self.waiting[:0] = chats
        self.events[event] += len(chats)
