"""Page keys from tokens, by which a new sequence finds the pages that another has published."""

import hashlib
import operator
from contextlib import suppress
from typing import Any, NamedTuple

from .errors import InvalidRequest, MlaError
from .ledger import Ledger
from .resuming import repeated
from .server import Server
from .tensors import Array, to_integers
from .tracking import Part, Tracked

KEY_BYTES = 32
ROOT = b"mla-serve page key 1\0"
MAX_TOKEN_ID = (1 << 32) - 1


def page_keys(namespace: str, page_tokens: int, ids: Array) -> bytes:
    """Those of the full pages, end to end. Every client must derive the same."""
    key = hashlib.sha256(ROOT + page_tokens.to_bytes(4, "little") + namespace.encode()).digest()
    data, size, keys = ids.astype("<u4").tobytes(), 4 * page_tokens, []
    for end in range(size, len(data) + 1, size):
        keys.append(key := hashlib.sha256(key + data[end - size : end]).digest())
    return b"".join(keys)


class Prompt:
    """A caller's token ids, checked. `name` is their argument's."""

    def __init__(self, name: str, tokens: Any, namespace: str) -> None:
        self.name, self._namespace = name, namespace
        self._ids = ids = to_integers(name, tokens)
        self._keys: dict[int, bytes] = {}  # By the size of a page.
        if ids.ndim != 1:
            raise InvalidRequest(f"{name} has shape {ids.shape}, expected one axis")
        for extreme in (int(ids.min(initial=0)), int(ids.max(initial=0))):
            if not 0 <= extreme <= MAX_TOKEN_ID:
                raise InvalidRequest(f"{name} has {extreme}, expected ids from 0 to {MAX_TOKEN_ID}")

    def __len__(self) -> int:
        return len(self._ids)

    def require_at_most(self, most: int, limit: str) -> None:
        if len(self) > most:
            raise InvalidRequest(
                f"{self.name} has {len(self)} ids, expected at most {most}, {limit}"
            )

    def keys_for(self, server: Server) -> bytes:
        """As many as one request may have."""
        if not server.has("prefix_cache"):
            return b""
        if (size := server.info.page_tokens) not in self._keys:
            self._keys[size] = page_keys(self._namespace, size, self._ids)
        return self._keys[size][: server.info.limits.max_page_keys * KEY_BYTES]


class Found(NamedTuple):
    pages: int
    free_pages: int  # Once a sequence holds those.


async def look_up(server: Server, keys: bytes) -> Found:
    """Only to choose a server, so one that does not answer has nothing."""
    if keys:
        with suppress(MlaError):
            reply = await server.call_briefly("FindPages", 0, page_keys=keys)
            return Found(reply.pages, reply.free_pages)
    return Found(0, server.info.free_pages)


@repeated
async def publish(ledger: Ledger, sequences: list[Tracked], prompts: list[Prompt]) -> list[int]:
    """Returns how many of each one's tokens a new sequence would now find."""
    findable = [0] * len(sequences)

    async def send(own: list[tuple[Part, int, bytes]]) -> None:
        for part, index, keys in own:
            findable[index] = await give_keys(part, keys) * part.server.info.page_tokens

    with ledger.claim(sequences, None, changes=False):
        jobs = [
            (sequence.parts[0], index, keys)
            for index, (sequence, prompt) in enumerate(zip(sequences, prompts, strict=True))
            if (keys := _publishable(sequence, prompt))
        ]
        await ledger.each_server(send, jobs, operator.itemgetter(0))
    return findable


async def give_keys(part: Part, keys: bytes) -> int:
    """Returns how many of them now find a page. The revision keeps a late call off newer rows."""
    reply = await part.call("PublishPages", page_keys=keys, revision=part.sequence.revision)
    return int(reply.pages)


def _publishable(sequence: Tracked, prompt: Prompt) -> bytes:
    """Only confirmed rows count: the server may have filled more pages, in calls that failed."""
    if sequence.stripes.parts > 1:
        raise InvalidRequest(f"sequence {sequence.id!r} is spread, so it cannot be published")
    prompt.require_at_most(max(sequence.lengths), f"the rows of sequence {sequence.id!r}")
    for layer, draft in sequence.drafts.items():
        if draft.position < len(prompt):
            sequence.require_no_tree(layer, draft.end)
    server = sequence.parts[0].server
    return prompt.keys_for(server)[: min(sequence.lengths) // server.info.page_tokens * KEY_BYTES]
