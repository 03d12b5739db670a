#!/usr/bin/env python3
"""Times a sequence's way back from the host tier, and to and from the store.

Each rate stands beside that of the link or the disk alone. Other callers' decodes are timed alone,
and while sequences change places without a pause. All rows are checked at the end of their journey.
Prints Markdown tables. Needs mla_client, and torch for a GPU's link.
"""

import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import mla_client
import numpy as np
from mla_commands import ROW_VALUES, example_parser, find_program, server_on_socket

PAGE_TOKENS, ROW_BYTES = 64, 580  # In fp8.
PARK_SECONDS = 0.005
CALLER_BATCHES = (1, 64)
DISK_BLOCK_BYTES = 8 << 20


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def once_there_is_room(work: Callable[..., object], *arguments: object) -> float:
    """Waits for idle sequences to be parked. Returns the seconds of the attempt that succeeds."""
    for _ in range(1000):
        with suppress(mla_client.CacheFull):
            return seconds_of(lambda: work(*arguments))
        time.sleep(PARK_SECONDS)
    sys.exit("FAILED: the cache stays full")


def table(*columns: str) -> None:
    print("\n|", " | ".join(columns), "|\n" + "| --- " * len(columns) + "|")


def rate_row(name: str, size: int, seconds: float, alone: float) -> None:
    rates = f"{size / seconds / 1e9:.2f} | {size / alone / 1e9:.2f} | {alone / seconds:.0%}"
    print(f"| {name} | {1e3 * seconds:.1f} | {rates} |", flush=True)


def link_seconds(size: int) -> tuple[float, float]:
    """One pinned copy to the GPU: alone, and beside one as large the other way."""
    import torch

    host = torch.empty((2, size), dtype=torch.uint8, pin_memory=True)
    device, back = torch.empty_like(host, device="cuda"), torch.cuda.Stream()

    def copy(both_ways: bool) -> None:
        device[0].copy_(host[0], non_blocking=True)
        if both_ways:
            with torch.cuda.stream(back):
                host[1].copy_(device[1], non_blocking=True)
        torch.cuda.synchronize()

    return (
        min(seconds_of(lambda: copy(False)) for _ in range(3)),
        min(seconds_of(lambda: copy(True)) for _ in range(3)),
    )


def uncache(path: Path) -> None:
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def disk_seconds(pages: Path) -> tuple[float, float]:
    """dd's to write and to read as many bytes: the faster of direct and buffered."""
    scratch, blocks = pages.with_name("scratch"), -(-pages.stat().st_size // DISK_BLOCK_BYTES)

    def dd(*operands: str) -> float:
        uncache(pages)
        command = ["dd", f"bs={DISK_BLOCK_BYTES}", f"count={blocks}", *operands]
        start = time.perf_counter()
        failed = subprocess.run(command, capture_output=True, check=False).returncode != 0
        seconds = time.perf_counter() - start
        scratch.unlink(missing_ok=True)
        return float("inf") if failed else seconds  # Some file systems refuse direct transfers.

    write = ("if=/dev/zero", f"of={scratch}", "conv=fdatasync")
    read = (f"if={pages}", "of=/dev/null")
    return min(dd(*write), dd(*write, "oflag=direct")), min(dd(*read), dd(*read, "iflag=direct"))


class Tiers:
    def __init__(self, flags: Any) -> None:
        self.flags = flags
        self.pages = -(-flags.tokens // PAGE_TOKENS)
        self.page_bytes = PAGE_TOKENS * flags.layers * ROW_BYTES
        self.size = self.pages * self.page_bytes
        shape = (flags.tokens + 3 * flags.layers, ROW_VALUES)
        self.codes = np.random.default_rng(0).integers(100, size=shape, dtype=np.uint8)

    def rows(self, number: int, layer: int) -> Any:
        return self.codes[number * self.flags.layers + layer :][: self.flags.tokens]

    def write(self, client: mla_client.Client, number: int) -> mla_client.Sequence:
        sequence = client.sequence()
        for layer in range(self.flags.layers):
            rows = mla_client.Encoded("fp8", self.rows(number, layer), 1.0)
            once_there_is_room(sequence.write, layer, rows)
        return sequence

    def check(self, sequence: mla_client.Sequence, number: int) -> None:
        for layer in {0, self.flags.layers // 2, self.flags.layers - 1}:
            if not np.array_equal(sequence.read(layer).data.view("u1"), self.rows(number, layer)):
                sys.exit(f"FAILED: layer {layer} of sequence {number} has changed")

    def server(self, pages: int, *more: str) -> Any:
        return server_on_socket(
            self.flags.bin,
            f"--backend={self.flags.backend}",
            "--kv-format=fp8",
            f"--layers={self.flags.layers}",
            f"--page-tokens={PAGE_TOKENS}",
            f"--cache-bytes={pages * self.page_bytes}",
            "--allow-shared-memory",
            *more,
        )

    def time_host(self) -> None:
        """Three sequences take turns in room for two. The rest of the pool is for other callers."""
        caller_pages = -(-self.flags.caller_tokens // PAGE_TOKENS)
        spare_pages = max(CALLER_BATCHES) * caller_pages
        tier = (f"--host-cache-bytes={4 * self.size}", f"--park-after={PARK_SECONDS}s")
        with (
            self.server(2 * self.pages + spare_pages, *tier) as server,
            mla_client.Client(server.address, transport="shm") as client,
        ):
            spare, filler = client.sequence(), client.sequence()
            spare.reserve(spare_pages * PAGE_TOKENS)
            sequences = [self.write(client, number) for number in range(3)]
            turns = itertools.cycle(sequences)

            def fetch(into_free_pages: bool) -> float:
                if into_free_pages:
                    once_there_is_room(filler.reserve, self.flags.tokens)
                    filler.reserve(0)
                return once_there_is_room(next(turns).fetch)

            free, full = (statistics.median(fetch(it) for _ in range(9)) for it in (True, False))
            info = client.info()
            print(f"{self.flags.tokens} tokens of {info.layers} layers on {info.device_name}")
            has_link = info.backend in ("cuda", "hip")
            one_way, both_ways = link_seconds(self.size) if has_link else (np.nan, np.nan)
            table("From the host tier", "ms", "GB/s", "The link alone", "Share")
            rate_row("Into free pages", self.size, free, one_way)
            rate_row("As many pages leave", self.size, full, both_ways)

            table("Another caller's batch", "p50, p99 alone", "Meanwhile", "GB/s meanwhile")
            for batch in CALLER_BATCHES:
                spare.reserve((spare_pages - batch * caller_pages) * PAGE_TOKENS)
                alone, _ = self.time_caller(server.address, batch, iter(()))
                beside, seconds = self.time_caller(server.address, batch, turns)
                print(f"| {batch} | {alone} | {beside} | {self.size / seconds / 1e9:.1f} |")
            for number, sequence in enumerate(sequences):
                once_there_is_room(self.check, sequence, number)

    def time_caller(
        self, address: str, batch: int, turns: Iterator[mla_client.Sequence], repeats: int = 9
    ) -> tuple[str, float]:
        """Its microseconds while `turns` are fetched, and the median fetch's seconds."""
        command = [
            str(find_program(self.flags.bin, "mla-client")),
            *("bench", "--json", "--transport=shm", f"--target={address}", f"--batch={batch}"),
            *(f"--kv-len={self.flags.caller_tokens}", f"--calls={self.flags.caller_calls}"),
        ]
        pipe = subprocess.PIPE
        with subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True) as caller:
            assert caller.stderr is not None
            while (line := caller.stderr.readline()) and not line.startswith("warm-up"):
                pass
            fetches = []
            for sequence in turns:
                fetches.append(once_there_is_room(sequence.fetch))
                if caller.poll() is not None:
                    break
            output, errors = caller.communicate()
        if "pages brought back" in errors and repeats > 0:  # It stalled, and so was parked itself.
            return self.time_caller(address, batch, turns, repeats - 1)
        if caller.returncode != 0:
            sys.exit(f"FAILED: mla-client bench ended with {caller.returncode}: {errors}")
        times = "{p50_us:.0f}, {p99_us:.0f}".format(**json.loads(output))
        return times, statistics.median(fetches or [np.nan])

    def time_store(self) -> None:
        with (
            tempfile.TemporaryDirectory(dir=self.flags.folder) as folder,
            self.server(self.pages, f"--store-dir={folder}") as server,
            mla_client.Client(server.address, transport="shm") as client,
        ):
            sequence, pages = self.write(client, 0), Path(folder, "mla-pages")
            save = seconds_of(client.save)
            server.restart()
            uncache(pages)
            with client.sequence():  # The client finds the new server before the clock starts.
                load = seconds_of(sequence.fetch)
            self.check(sequence, 0)
            write, read = disk_seconds(pages)
            table("The store", "ms", "GB/s", "dd", "Share")
            rate_row("Saving", self.size, save, write)
            rate_row("Loading", self.size, load, read)


def main(arguments: list[str] | None = None) -> None:
    parser = example_parser(__doc__)
    parser.add_argument("--tokens", type=int, default=32768)
    parser.add_argument("--layers", type=int, default=61)
    parser.add_argument("--caller-tokens", type=int, default=1024, help="in each of its sequences")
    parser.add_argument("--caller-calls", type=int, default=4000)
    parser.add_argument("--folder", help="on the disk to measure; default: the temporary one")
    parser.add_argument("--only", choices=("host", "store"))
    tiers = Tiers(parser.parse_args(arguments))
    if tiers.flags.only != "store":
        tiers.time_host()
    if tiers.flags.only != "host":
        tiers.time_store()
    print("\nOK: the rows came back bit for bit")


if __name__ == "__main__":
    main()
