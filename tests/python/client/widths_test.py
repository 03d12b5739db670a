"""Servers whose rows are 512 or 320 wide."""

import json
import subprocess

import mla_client
import numpy as np
import pytest
from harness import BIN
from mla_client import Encoded, InvalidRequest
from reference import SCALE, assert_attends, normal

ROW_BYTES = {
    (512, "bf16"): 1024,
    (512, "fp8"): 516,
    (512, "mxfp4"): 272,
    (320, "bf16"): 640,
    (320, "fp8"): 324,
    (320, "mxfp4"): 170,
}
ROUNDING = {"bf16": 0, "fp8": 0.04, "mxfp4": 0.15}


@pytest.mark.parametrize(
    ("backend", "width", "kv_format"),
    [("cpu", *rows) for rows in ROW_BYTES]
    + [("gfx950-sim", 512, "mxfp4"), ("gfx950-sim", 320, "fp8")],
)
def test_rows_are_stored_without_padding_and_attended(start_server, backend, width, kv_format):
    flags = f"--backend={backend}", f"--row-width={width}", f"--kv-format={kv_format}"
    try:
        server = start_server(*flags, "--cache-bytes=8MiB")
    except SystemExit as failure:
        if "MLA_HIP=OFF" in str(failure):
            pytest.skip("this build has no gfx950-sim")
        raise
    with mla_client.Client(server.address, transport="shm" if width == 320 else "stream") as client:
        info = client.info()
        assert (info.row_width, info.value_width) == (width, 256 if width == 320 else 512)
        assert info.total_pages == (8 << 20) // (2 * 16 * ROW_BYTES[width, kv_format])

        parent, rows = client.sequence(), normal(2, 43, width=width)
        client.write([parent], [rows[:, :40]])
        sequence, query, sinks = parent.fork(), normal(1, 3, 5, width=width), np.arange(5.0)
        answer = client.decode(
            [sequence], 1, query, rows[1:, 40:], softmax_scale=SCALE, sinks=sinks
        )
        stored = sequence.read(1)
        values = stored.to_float32()
        assert np.linalg.norm(values - rows[1]) <= ROUNDING[kv_format] * np.linalg.norm(rows[1])
        for token, (output, lse) in enumerate(zip(answer.output[0], answer.lse[0], strict=True)):
            assert_attends(output, lse, query[0, token], values[: 41 + token], sinks=sinks)

        sequence.write(0, stored, position=0)
        output, lse = client.decode(
            [sequence], 0, query[0, :1], softmax_scale=SCALE, listed_rows=[[42, -1, 7]]
        )
        assert_attends(output[0], lse[0], query[0, 0], values[[42, 7]])


def test_sequences_are_spread_and_moved_among_servers_of_one_width(start_server, server):
    narrow = [start_server("--row-width=320").address for _ in range(2)]
    rows, query = normal(20, width=320), normal(2, 4, width=320)
    with mla_client.Client(narrow) as client:
        sequences = [client.sequence(spread=2, stripe_rows=4), client.sequence(on=narrow[0])]
        for sequence in sequences:
            sequence.write(0, rows)
        sequences[1].move(narrow[1])
        for each in zip(
            *client.decode(sequences, 0, query, softmax_scale=SCALE), query, strict=True
        ):
            assert_attends(*each, rows)
    with mla_client.Client([narrow[0], server.address]) as client:
        with pytest.raises(InvalidRequest, match=r"must agree, but .* has rows of (320|576)"):
            client.sequence()
        with pytest.raises(InvalidRequest, match="needs a server with 2 layers and rows of 320"):
            client.sequence(on=narrow[0]).move(server.address)


def test_other_widths_are_refused_by_name(start_server, make_proxy):
    server = start_server("--row-width=512")
    with mla_client.Client(server.address) as client:
        sequence = client.sequence()
        with pytest.raises(InvalidRequest, match=r"rows has shape .* a last axis of 512"):
            sequence.write(0, normal(8))
        with pytest.raises(InvalidRequest, match="'flashmla', which is not for rows of 512"):
            sequence.write(0, Encoded("flashmla", np.zeros((1, 656), np.uint8)))

    # Through this proxy, the client knows only 576 and its requests name no width.
    proxy = make_proxy(server)
    proxy.as_released = True
    with mla_client.Client(proxy.address) as client:
        sequence, refusal = client.sequence(), "means 576, but this server's rows are 512 wide"
        with pytest.raises(InvalidRequest, match=refusal):
            sequence.write(0, normal(8))  # As large as nine rows of 512.
        with pytest.raises(InvalidRequest, match=refusal):
            client.decode([sequence], 0, normal(1, 8), softmax_scale=SCALE)


def test_the_command_and_the_c_plus_plus_client(start_server, folder):
    server = start_server("--row-width=320")

    def command(*words):
        line = [BIN / "mla-client", f"--target={server.address}", *words]
        return subprocess.check_output(line, cwd=folder, timeout=60)

    assert json.loads(command("info", "--json"))["row_width"] == 320
    query, rows = normal(4, width=320), normal(30, width=320)
    np.save(folder / "query.npy", query)
    np.save(folder / "rows.npy", rows)
    files = (f"--{name}={name}.npy" for name in ("query", "rows", "output", "lse"))
    command("decode", *files, f"--softmax-scale={SCALE}")
    assert_attends(np.load(folder / "output.npy"), np.load(folder / "lse.npy"), query, rows)
    # It checks an answer against float64 first.
    for way in ("--transport=shm", "--connections=2"):
        command("bench", "--batch=2", "--heads=4", "--kv-len=50", "--calls=2", way)
