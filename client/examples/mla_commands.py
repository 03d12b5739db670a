"""What the examples share: mla-server and mla-client as subprocesses, and the error measure."""

import argparse
import json
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[np.floating[Any]]

ROW_VALUES = 576
LATENT_VALUES = 512
KV_FORMATS = ("bf16", "fp8", "mxfp4", "flashmla")
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M"
DEFAULT_TEXT = Path(__file__).with_name("page.txt")
DEFAULT_BIN = Path(__file__).resolve().parent.parent.parent / "build" / "bin"


class Client:
    """Runs mla-client against one server. A failure ends the script with the client's message."""

    def __init__(self, bin_folder: Path, target: str) -> None:
        self.program = find_program(bin_folder, "mla-client")
        self.target = target

    def output_of(self, *arguments: str) -> str:
        command = [str(self.program), *arguments, f"--target={self.target}"]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode != 0:
            sys.exit(result.stderr.strip() or f"mla-client ended with {result.returncode}")
        return result.stdout

    def info(self) -> dict[str, Any]:
        return dict(json.loads(self.output_of("info", "--json")))

    def decode(self, query: Path, rows: Path, softmax_scale: float) -> Array:
        with tempfile.TemporaryDirectory() as folder:
            output = Path(folder, "output.npy")
            self.output_of(
                "decode",
                f"--query={query}",
                f"--rows={rows}",
                f"--softmax-scale={softmax_scale}",
                f"--output={output}",
            )
            return np.asarray(np.load(output))


def find_program(bin_folder: Path, name: str) -> Path:
    program = bin_folder.absolute() / name
    if not program.is_file():
        sys.exit(f"{program} does not exist: build it, or name its folder with --bin")
    return program


class Server:
    """An mla-server that has started. `address` is where it listens."""

    def __init__(self, bin_folder: Path, log: Path, *flags: str) -> None:
        defaults = ("--cache-bytes=64MiB", "--metrics-listen=127.0.0.1:0")
        self.log = log
        self._command = [str(find_program(bin_folder, "mla-server")), *defaults, *flags]
        self._start()

    def restart(self, how: signal.Signals = signal.SIGKILL) -> None:
        self.process.send_signal(how)
        self.process.wait()
        self._start(f"--listen={self.address}")

    def _start(self, *flags: str) -> None:
        log = self.log
        with log.open("w") as sink:
            self.process = subprocess.Popen([*self._command, *flags], stdout=sink, stderr=sink)
        try:
            deadline = time.monotonic() + 120
            while not (ready := re.search(r'^.*"message": ?"ready".*\n', log.read_text(), re.M)):
                if self.process.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"mla-server did not start:\n{log.read_text()}")
                time.sleep(0.01)
        except BaseException:
            self.stop()
            raise
        self.address: str = json.loads(ready[0])["listen"]

    def stop(self) -> None:
        self.process.terminate()
        try:
            self.process.wait(15)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()


@contextmanager
def server_on_socket(bin_folder: Path, *flags: str) -> Iterator[Server]:
    """Runs a server on a socket that only this user can reach, and stops it however we end."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    # Not $TMPDIR: a socket's path may have only 107 bytes.
    with tempfile.TemporaryDirectory(prefix="mla-", dir="/tmp") as folder:
        server = Server(bin_folder, Path(folder, "log"), f"--listen=unix:{folder}/socket", *flags)
        try:
            yield server
        finally:
            server.stop()


@contextmanager
def private_server(bin_folder: Path, *flags: str) -> Iterator[Client]:
    """Likewise, for mla-client."""
    with server_on_socket(bin_folder, *flags) as server:
        yield Client(bin_folder, server.address)


def example_parser(description: str | None) -> argparse.ArgumentParser:
    """With the flags of an example that starts servers of its own."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--bin", type=Path, default=DEFAULT_BIN, help="the programs' folder")
    parser.add_argument("--backend", default="auto", help="for the servers that this starts")
    return parser


def causal_attention(query: Array, rows: Array, softmax_scale: float) -> Array:
    """In float64, for a query (tokens, heads, 576) whose tokens are the last of rows (n, 576)."""
    keys = rows.astype(np.float64)
    scores = softmax_scale * (query.astype(np.float64) @ keys.T)
    visible = np.tri(len(query), len(rows), len(rows) - len(query), dtype=bool)
    scores = np.where(visible[:, None, :], scores, -np.inf)
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return np.asarray(weights / weights.sum(axis=-1, keepdims=True) @ keys[:, :LATENT_VALUES])


def head_errors(actual: Array, expected: Array) -> Array:
    """|actual - expected| / |expected| in the L2 norm, over the last axis."""
    difference = np.linalg.norm(actual - expected, axis=-1)
    return np.asarray(difference / np.linalg.norm(expected, axis=-1))
