"""Which server should take a new sequence, or a part of one."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from .errors import CacheFull, Draining, InvalidRequest, Overloaded, TimedOut, Unavailable
from .fleet import room
from .prefixes import Found, Prompt, look_up
from .runtime import Runtime, T
from .server import Server
from .tracking import Part, Tracked

# A prefix draws new sequences to a server only while this share of its pages would stay free, for
# its sequences to grow into.
SPARE_SHARE = 1 / 8


async def deal(
    runtime: Runtime, sequences: list[Tracked], prompts: Sequence[Prompt], servers: list[Server]
) -> dict[Server, list[Tracked]]:
    """Gives each in turn to the server with its longest prefix, or else to the roomiest."""
    dealt: dict[Server, list[Tracked]] = {}
    found: dict[tuple[Server, bytes], Found] = {}
    promised = dict.fromkeys(servers, 0)  # The pages that the prompts dealt so far will take.

    async def ask(server: Server) -> None:
        for keys in {prompt.keys_for(server) for prompt in prompts}:
            found[server, keys] = await look_up(server, keys)

    def lacking(server: Server, prompt: Prompt) -> int:
        return server.pages_for(len(prompt) + 1) - found[server, prompt.keys_for(server)].pages

    def merit(server: Server, prompt: Prompt | None) -> tuple[bool, int, float]:
        its_room = room(server, len(dealt.get(server, ())))
        if prompt is None:
            return True, 0, its_room
        pages, free_pages = found[server, prompt.keys_for(server)]
        # Our sequences that have yet to take their pages are taken to be like this one.
        left = free_pages - promised[server] - lacking(server, prompt) * (1 + len(server.empty))
        draws = left >= SPARE_SHARE * server.info.total_pages
        return left >= 0, pages * server.info.page_tokens if draws else 0, its_room

    if len(servers) == 1:
        return {servers[0]: sequences}
    if prompts:
        await each(runtime, ask, servers)
    for index, sequence in enumerate(sequences):
        prompt = prompts[index] if prompts else None
        best = max(servers, key=lambda server: merit(server, prompt))
        dealt.setdefault(best, []).append(sequence)
        promised[best] += 0 if prompt is None else lacking(best, prompt)
    return dealt


def suitable(sequence: Tracked, servers: list[Server]) -> list[Server]:
    layers, width, indexed = len(sequence.lengths), sequence.row_width, sequence.index_layers
    alike = [
        server
        for server in servers
        if (server.info.layers, server.info.row_width) == (layers, width)
        and server.info.index_layers == indexed
    ]
    if not alike:
        raise InvalidRequest(
            f"sequence {sequence.id!r} needs a server with {layers} layers and rows of {width}, "
            f"and index keys in layers {list(indexed)}"
        )
    return alike


def ranked(
    sequence: Tracked,
    servers: list[Server],
    like: Part | None,
    draw: Callable[[Server], int] = lambda _: 0,
) -> list[Server]:
    """For a part: those with no other part, then of the format of `like`, by draw, and by room."""
    taken = {part.server for part in sequence.parts}

    def rank(server: Server) -> tuple[bool, bool, int, float]:
        differs = like is not None and server.info.kv_format != like.kv_format
        return server in taken, differs, -draw(server), -room(server)

    return sorted(suitable(sequence, servers), key=rank)


async def first_to_take(servers: list[Server], start: Callable[[Server], Awaitable[T]]) -> T:
    for server in servers[:-1]:
        with suppress(CacheFull, Draining, Overloaded, TimedOut, Unavailable):
            return await start(server)
    return await start(servers[-1])


async def each(
    runtime: Runtime, ask: Callable[[Server], Awaitable[None]], servers: list[Server]
) -> None:
    """Asks them all at once."""
    for error in await runtime.gather(ask, servers):
        if error is not None:
            raise error
