"""Servers whose cache holds FlashMLA's 656-byte rows.

The released client runs these too, but for those of features that it lacks.
"""

import json
import subprocess
import time

import mla_client
import numpy as np
import pytest
from harness import BIN
from mla_client import Encoded
from reference import BF16, SCALE, assert_attends, normal

FORMAT = "--kv-format=flashmla"


def with_outliers(count):
    """Rotary values so large that one fp8 scale for the row would lose the latent ones."""
    rows = normal(count)
    rows[:, 512:] *= 2**20
    return rows


def assert_decodes(client, sequence, stored, **options):
    query = normal(1, 4) / 4
    query[..., 512:] /= 2**20
    output, lse = client.decode([sequence], 0, query, softmax_scale=SCALE, **options)
    assert_attends(output[0], lse[0], query[0], stored)


@pytest.mark.parametrize("transport", ["unary", "stream", "shm"])
def test_rotary_values_are_exact_and_the_format_s_own_rows_keep_every_bit(start_server, transport):
    server = start_server(FORMAT, "--cache-bytes=8MiB")
    with mla_client.Client(server.address, transport=transport) as client:
        info = client.info()
        assert (info.kv_format, info.total_pages) == ("flashmla", (8 << 20) // (2 * 16 * 656))
        sequence, rows = client.sequence(), with_outliers(70)
        sequence.write(0, rows)
        stored = sequence.read(0).to_float32()
        np.testing.assert_array_equal(stored[:, 512:], rows[:, 512:])
        np.testing.assert_allclose(stored[:, :512], rows[:, :512], rtol=1 / 16, atol=1e-4)
        assert_decodes(client, sequence, stored)
        assert_decodes(client, sequence, stored[[69, 3, 40]], listed_rows=[[69, 3, -1, 40]])

        any_bytes = np.random.default_rng(1).integers(256, size=(20, 656), dtype=np.uint8)
        sequence.write(1, Encoded("flashmla", any_bytes))
        np.testing.assert_array_equal(sequence.read(1).data, any_bytes)


# The bounds are a little above what rounding N(0,1) values to each format costs.
@pytest.mark.parametrize(("other", "bound"), [("bf16", 0.002), ("fp8", 0.03), ("mxfp4", 0.15)])
def test_a_sequence_moves_to_another_format_and_back(start_server, other, bound):
    here, there = start_server(FORMAT), start_server(f"--kv-format={other}")
    with mla_client.Client([here.address, there.address]) as client:
        sequence = client.sequence(on=here.address)
        sequence.write(0, normal(40))
        first = sequence.read(0).to_float32()
        sequence.move(there.address)
        moved = sequence.read(0)
        second = moved.to_float32()
        assert moved.format == other
        assert np.linalg.norm(second - first) < bound * np.linalg.norm(first)
        sequence.move(here.address)
        third = sequence.read(0).to_float32()
        if other == "fp8":  # Its codes move, and are not rounded a second time.
            np.testing.assert_array_equal(third[:, :512], second[:, :512])
        np.testing.assert_array_equal(third[:, 512:], second[:, 512:].astype(BF16).astype("f4"))
        assert_decodes(client, sequence, third)


def test_the_host_tier_and_the_store_keep_every_bit(start_stored):
    page_bytes = 2 * 16 * 656
    sizes = f"--cache-bytes={4 * page_bytes}", f"--host-cache-bytes={32 * page_bytes}"
    server = start_stored(FORMAT, *sizes, "--park-after=0.005s")
    with mla_client.Client(server.address) as client:
        sequence = client.sequence()
        sequence.write(0, with_outliers(40))
        stored = sequence.read(0)
        time.sleep(0.02)
        with client.sequence() as ballast:
            ballast.reserve(4 * 16)
        assert client.info().held_host_pages == 3
        np.testing.assert_array_equal(sequence.read(0).data, stored.data)
        client.save()
        server.restart()
        np.testing.assert_array_equal(sequence.read(0).data, stored.data)
        assert_decodes(client, sequence, stored.to_float32())


def test_the_command_decodes_safetensors(start_server, folder):
    files = pytest.importorskip("safetensors.numpy")
    server = start_server(FORMAT)

    def command(*words):
        line = [BIN / "mla-client", f"--target={server.address}", *words]
        return subprocess.check_output(line, cwd=folder, timeout=60)

    assert json.loads(command("info", "--json"))["kv_format"] == "flashmla"
    query, rows = normal(4), normal(30)
    files.save_file({"query": query, "rows": rows.astype(BF16)}, folder / "in.safetensors")
    inputs = "--query=in.safetensors", "--rows=in.safetensors", f"--softmax-scale={SCALE}"
    command("decode", *inputs, "--output=output.npy", "--lse=lse.npy")
    with mla_client.Client(server.address) as client, client.sequence() as sequence:
        sequence.write(0, rows)
        stored = sequence.read(0).to_float32()
    assert_attends(np.load(folder / "output.npy"), np.load(folder / "lse.npy"), query, stored)
    command("bench", "--batch=2", "--heads=4", "--kv-len=50", "--calls=2", "--transport=shm")


def test_another_width_is_refused_by_name():
    flags = "--backend=cpu", FORMAT, "--row-width=512", "--listen=127.0.0.1:0"
    line = [BIN / "mla-server", *flags, "--metrics-listen=127.0.0.1:0"]
    result = subprocess.run(line, capture_output=True, text=True, timeout=60, check=False)
    assert result.returncode != 0
    assert "--row-width is 512, but flashmla rows are 576 wide" in result.stderr
