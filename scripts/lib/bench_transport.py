"""The measurements of scripts/bench-transport, printed as Markdown tables."""

import argparse
import csv
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

TRANSPORTS = ("shm", "stream", "unary")
WIDTHS = (16, 128)  # Heads.


@dataclass(frozen=True)
class Sizes:
    layers: int = 61
    cache: str = "24GiB"
    batches: tuple[int, ...] = (1, 64, 256)
    kv_len: int = 1024
    calls: int = 2000
    callers: int = 64
    token_batch: int = 64
    token_kv_len: int = 8192
    tokens: int = 50
    prefill_kv_len: int = 65536
    idle_seconds: float = 5
    wide_cache: str = "2GiB"  # Of one layer.
    wide_calls: int = 500
    extend_tokens: tuple[int, ...] = (512, 8192)
    indexed_kv_len: int = 32768
    top_k: int = 2048
    load_seconds: float = 1


QUICK = Sizes(3, "512MiB", (1, 4), 64, 8, 4, 2, 64, 2, 4096, 0.1, "64MiB", 2, (16,), 64, 16, 0.01)


@contextmanager
def running(command: list[str], log: Path) -> Iterator[subprocess.Popen[bytes]]:
    with log.open("w") as sink:
        process = subprocess.Popen(command, stdout=sink, stderr=sink)
    try:
        yield process
    finally:
        process.terminate()
        process.wait()


def output_of(command: list[str]) -> str:
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{result.stderr}")
    return result.stdout


class Server:
    def __init__(self, process: subprocess.Popen[bytes], log: Path, bin_folder: Path) -> None:
        self.process = process
        self.folder = log.parent
        self.client = str(bin_folder / "mla-client")
        self.kernel_bench = bin_folder / "mla-bench"
        while not (ready := [x for x in log.read_text().split("\n")[:-1] if '"ready"' in x]):
            if process.poll() is not None:
                sys.exit(f"mla-server did not start:\n{log.read_text()}")
            time.sleep(0.02)
        self.ready: dict[str, Any] = json.loads(ready[0])

    def command(self, transport: str, **flags: int) -> list[str]:
        options = {"target": self.ready["listen"], "transport": transport, **flags}
        named = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
        return [self.client, "bench", "--json", *named]

    def bench(self, transport: str, **flags: int) -> dict[str, Any]:
        return dict(json.loads(output_of(self.command(transport, **flags))))

    def alone_us(self, batch: int, kv_len: int, heads: int, load_seconds: float = 0) -> list[float]:
        """A call's attention, and its copies, without the server. NaN if there is no mla-bench."""
        if not self.kernel_bench.exists():
            return [float("nan")] * 2
        results = self.folder / "attention.csv"
        flags = [
            f"--backend={self.ready['backend']}",
            f"--kv-format={self.ready['kv_format']}",
            f"--shapes={batch}x{kv_len}x{heads}",
            f"--check-every={batch}",
            "--max-seconds=0.5",
            f"--load-seconds={load_seconds}",
            "--copies",
            f"--csv={results}",
        ]
        output_of([str(self.kernel_bench), *flags])
        return [float(it["median_us"]) for it in csv.DictReader(results.read_text().splitlines())]

    def metric(self, name: str) -> float:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{self.ready['metrics_listen']}/metrics") as page:
            lines = page.read().decode().splitlines()
        return next(float(line.split()[-1]) for line in lines if line.startswith(name + " "))

    def cpu_seconds(self) -> float:
        fields = Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def row(*cells: object) -> None:
    texts = [f"{cell:,.1f}" if isinstance(cell, float) else str(cell) for cell in cells]
    print("| " + " | ".join(texts) + " |", flush=True)


def table(title: str, *columns: str) -> None:
    print(f"\n{title}\n")
    row(*columns)
    row(*["---"] * len(columns))


def latency(server: Server, sizes: Sizes) -> None:
    parts = ("kernel", "copy_in", "copy_out", "server")
    title = f"One caller at length {sizes.kv_len}, in microseconds"
    table(title, "transport", "batch", "p50 - kernel", "p50", "p99", *parts)
    for transport in TRANSPORTS:
        for batch in sizes.batches:
            # Large inline calls take milliseconds each.
            calls = sizes.calls if transport == "shm" or batch == 1 else sizes.calls // 5
            result = server.bench(transport, batch=batch, kv_len=sizes.kv_len, calls=calls)
            p50 = result["p50_us"]
            times = [result[f"{part}_p50_us"] for part in parts]
            row(transport, batch, p50 - times[0], p50, result["p99_us"], *times)


def tokens(server: Server, sizes: Sizes) -> None:
    batch, kv_len = sizes.token_batch, sizes.token_kv_len
    title = f"Tokens of {sizes.layers} layers at {batch} x {kv_len}, in microseconds"
    table(title, "transport", "token p50", "token p99", "call p50", "call p99", "kernel")
    result = server.bench("shm", batch=batch, kv_len=kv_len, tokens=sizes.tokens)
    names = ("token_p50_us", "token_p99_us", "p50_us", "p99_us", "kernel_p50_us")
    row("shm", *[result[name] for name in names])


def callers(server: Server, sizes: Sizes) -> None:
    title = f"{sizes.callers} single-sequence callers at length {sizes.kv_len}"
    table(title, "transport", "decodes a second", "p50", "p99", "calls in a step")
    for transport in TRANSPORTS:
        names = ("mla_batch_calls_sum", "mla_batch_calls_count")
        before = [server.metric(name) for name in names]
        result = server.bench(
            transport, callers=sizes.callers, kv_len=sizes.kv_len, calls=sizes.calls // 2
        )
        calls, steps = (server.metric(n) - b for n, b in zip(names, before, strict=True))
        row(
            transport, *[result[n] for n in ("calls_per_second", "p50_us", "p99_us")], calls / steps
        )


def prefill(server: Server, sizes: Sizes) -> None:
    title = "One caller's prefill of bf16 rows, and another's shm decodes at batch 1 meanwhile"
    table(title, "rows", "GB/s alone", "decode p50", "decode p99", "GB/s meanwhile")
    for transport, name in (("shm", "shared"), ("unary", "inline")):
        alone = server.bench(transport, batch=4, kv_len=sizes.prefill_kv_len, calls=1)
        # A token's prefill fills every layer, so it outlasts the decodes. The last column shows it.
        command = server.command(transport, batch=8, kv_len=sizes.prefill_kv_len, tokens=1)
        written = server.metric("mla_rows_written_total")
        with running(command, server.folder / "writer") as writer:
            while (first := server.metric("mla_rows_written_total")) == written:
                if writer.poll() is not None:
                    sys.exit((server.folder / "writer").read_text())
                time.sleep(0.005)
            begin = time.monotonic()
            beside = server.bench("shm", kv_len=sizes.kv_len, calls=sizes.calls // 2)
            rows = server.metric("mla_rows_written_total") - first
            rate = rows * 1152 / (time.monotonic() - begin) / 1e9
        row(name, alone["prefill_gb_per_second"], beside["p50_us"], beside["p99_us"], rate)


def idle(server: Server, sizes: Sizes) -> None:
    title = f"After {sizes.idle_seconds:g} idle seconds, at batch 1"
    table(title, "transport", "first call, microseconds", "server's CPU meanwhile, % of a core")
    for transport in TRANSPORTS:
        cpu, begin = server.cpu_seconds(), time.monotonic()
        pause_ms = round(sizes.idle_seconds * 1000)
        result = server.bench(transport, kv_len=sizes.kv_len, calls=1, pause_ms=pause_ms)
        share = (server.cpu_seconds() - cpu) / (time.monotonic() - begin)
        row(transport, result["max_us"], 100 * share)


def widths(server: Server, sizes: Sizes) -> None:
    batch, kv_len = sizes.token_batch, sizes.token_kv_len
    title = f"Shared memory at {batch} x {kv_len}, in microseconds"
    parts = ("kernel", "copy_in", "copy_out")
    table(title, "heads", "p50 - attention", "p50", "attention alone", *parts)
    for heads in WIDTHS:
        attention, _ = server.alone_us(batch, kv_len, heads)
        result = server.bench(
            "shm", heads=heads, batch=batch, kv_len=kv_len, calls=sizes.wide_calls
        )
        p50 = result["p50_us"]
        row(heads, p50 - attention, p50, attention, *[result[f"{it}_p50_us"] for it in parts])


def throughput(server: Server, sizes: Sizes) -> None:
    """A busy GPU meets its power limit, so attention alone gets the load that the server does."""
    batch, kv_len = sizes.token_batch, sizes.token_kv_len
    title = f"Two in flight at {batch} x {kv_len} under steady load, in microseconds for each call"
    table(title, "heads", "server", "attention alone", "copies alone", "the slower's share, %")
    for heads in WIDTHS:
        alone = server.alone_us(batch, kv_len, heads, sizes.load_seconds)
        calls = {"calls": 4 * sizes.wide_calls, "warmup_calls": 4 * sizes.wide_calls}
        result = server.bench("shm", heads=heads, batch=batch, kv_len=kv_len, in_flight=2, **calls)
        period = 1e6 / result["calls_per_second"]
        row(heads, period, *alone, 100 * max(alone) / period)


def connections(server: Server, sizes: Sizes) -> None:
    batch, kv_len = sizes.token_batch, sizes.token_kv_len
    shape = {"batch": batch, "kv_len": kv_len, "calls": sizes.wide_calls // 5 + 1}
    title = f"128 heads at {batch} x {kv_len}, in microseconds"
    table(title, "transport", "through", "p50", "p99", "client's CPU")
    for transport, lanes in (*(("stream", count) for count in (0, 1, 4, 8)), ("shm", 1)):
        result = server.bench(transport, heads=128, connections=lanes, **shape)
        through = f"Decoder, connections = {lanes}" if lanes else "Client"
        row(
            transport, through, *[result[n] for n in ("p50_us", "p99_us", "client_cpu_us_per_call")]
        )


def extend(server: Server, sizes: Sizes) -> None:
    history = sizes.token_kv_len
    title = f"An extend at 128 heads after {history} rows, through a Decoder, in milliseconds"
    columns = ("p50", "client's CPU", "kernel", "the kernels' TFLOP/s")
    table(title, "transport", "connections", "tokens", *columns)
    for transport, lanes in (("shm", 1), ("stream", 1), ("stream", 4)):
        flags = {"heads": 128, "connections": lanes, "calls": 3, "warmup_calls": 1}
        for count in sizes.extend_tokens:
            result = server.bench(transport, query_tokens=count, kv_len=history + count, **flags)
            times = [result[name] / 1e3 for name in ("p50_us", "client_cpu_us_per_call")]
            # Side by side, pieces could share a step and count its time twice.
            kernel = result["kernel_p50_us"] if lanes == 1 else float("nan")
            flop = count * (history + (count + 1) / 2) * 128 * 2 * (576 + 512)
            row(transport, lanes, count, *times, kernel / 1e3, flop / kernel / 1e6)


def indexed(server: Server, sizes: Sizes) -> None:
    batch, kv_len, top_k = sizes.token_batch, sizes.indexed_kv_len, sizes.top_k
    title = f"V3.2 in shared memory: the best {top_k} of {batch} x {kv_len}, in microseconds"
    parts = ("kernel", "copy_in", "copy_out")
    table(title, "heads", "p50", "p99", *parts)
    result = server.bench(
        "shm", heads=128, batch=batch, kv_len=kv_len, top_k=top_k, calls=sizes.wide_calls
    )
    row(128, result["p50_us"], result["p99_us"], *[result[f"{part}_p50_us"] for part in parts])


@contextmanager
def serving(bin_folder: Path, flags: list[str]) -> Iterator[Server]:
    # Not $TMPDIR: a socket's path may have only 107 bytes.
    with tempfile.TemporaryDirectory(prefix="mla-", dir="/tmp") as folder:
        log = Path(folder, "log")
        command = [
            str(bin_folder / "mla-server"),
            "--allow-shared-memory",
            *flags,
            f"--listen=unix:{folder}/socket",
            "--metrics-listen=127.0.0.1:0",
        ]
        with running(command, log) as process:
            yield Server(process, log, bin_folder)


def main() -> None:
    deep = (latency, tokens, callers, prefill, idle)
    wide = (widths, throughput, connections, extend)
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--bin", type=Path, required=True)
    parser.add_argument("--quick", action="store_true")
    names = [it.__name__ for it in (*deep, *wide, indexed)]
    parser.add_argument("--only", action="append", choices=names)
    arguments, server_flags = parser.parse_known_args()
    sizes = QUICK if arguments.quick else Sizes()
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: sys.exit(128 + received))

    # With every layer, two wide batches would not fit the cache.
    shallow = ["--layers=1", f"--cache-bytes={sizes.wide_cache}"]
    for measures, flags in (
        (deep, [f"--layers={sizes.layers}", f"--cache-bytes={sizes.cache}"]),
        (wide, shallow),
        ((indexed,), [*shallow, "--index-keys"]),
    ):
        chosen = [it for it in measures if not arguments.only or it.__name__ in arguments.only]
        if not chosen:
            continue
        with serving(arguments.bin, flags + server_flags) as server:
            title = "\n{backend} on {device}, {kv_format}, 16 heads unless stated"
            print(title.format(**server.ready))
            for measure in chosen:
                measure(server, sizes)


if __name__ == "__main__":
    main()
