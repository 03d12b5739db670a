"""Arrays that live in shared memory."""

import os
from pathlib import Path

import mla_client
import numpy as np
import pytest
from mla_client import contract, shared
from reference import BF16, SCALE, assert_attends, normal, prefilled


def shared_query(client, sequences):
    query = client.empty((sequences, 2, 576))
    query[:] = normal(sequences, 2)
    return query


def file_of(array):
    """The inode of the memfd that holds the array, or None."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        first, end = (int(it, 16) for it in line.split()[0].split("-"))
        if first <= array.ctypes.data < end and "mla-region" in line:
            return line.split()[4]
    return None


def test_the_server_reads_and_writes_them_in_place(connect, proxy, monkeypatch):
    def change_the_query(method, request):
        if method == "Decode":
            query[:] = late
            assert not contract.MESSAGES["DecodeRequest"].FromString(request).query.data
        return forward(method, request)

    client = connect(proxy, transport="shm")
    sequence, rows = prefilled(client, 9)
    query, late, forward = shared_query(client, 3)[1:], normal(2, 2), proxy._forward
    monkeypatch.setattr(proxy, "_forward", change_the_query)
    output, lse = client.decode([sequence] * 2, 0, query, softmax_scale=SCALE)
    assert_attends(output[1], lse[1], late[1], rows)
    assert output.dtype == BF16 and file_of(output) and file_of(output) == file_of(lse)


def test_results_are_the_caller_s_for_as_long_as_it_holds_any_view(connect, three, transport):
    client = connect(*three[:2], transport=transport)
    filled = [prefilled(client, 5, on=three[n].address) for n in (0, 1, 0)]
    held = []
    for count in [1] * (shared.MAX_LENT_RESULTS + 2) + [3]:
        query = shared_query(client, count)
        output, lse = client.decode([it for it, _ in filled[:count]], 0, query, softmax_scale=SCALE)
        held.append((output[-1], lse[-1].copy(), query[-1].copy(), filled[count - 1][1]))
    lent = [file_of(output) for output, *_ in held if file_of(output)]
    assert len(set(lent)) == (shared.MAX_LENT_RESULTS if transport == "shm" else 0)
    client.close()
    for each in held:
        assert_attends(*each)


def test_memory_is_used_again_and_outlasts_a_restart(start_server):
    server = start_server()
    with mla_client.Client(server.address, transport="shm") as client:
        query, files = shared_query(client, 1), set()
        for _ in range(2):
            sequence, rows = prefilled(client, 5)
            for _ in range(5):
                output, lse = client.decode([sequence], 0, query, softmax_scale=SCALE)
                assert_attends(output[0], lse[0], query[0], rows)
                files.add(file_of(output))
            server.restart()
        assert len(files) <= 4  # Of ten. A result is still held while the next is made.
        descriptors = len(os.listdir("/proc/self/fd"))  # noqa: PTH208
        for _ in range(50):
            client.empty(100)
        assert len(os.listdir("/proc/self/fd")) <= descriptors + 2  # noqa: PTH208


def test_a_late_call_cannot_write_into_a_later_result_or_store_later_rows(proxy):
    with mla_client.Client(proxy.address, transport="shm", retry_seconds=0) as client:
        (first, _), (second, rows) = prefilled(client, 5), prefilled(client, 6)
        query, new = shared_query(client, 1), client.empty((1, 576))
        new[:] = 1
        proxy.plan("Decode", "delay")
        with pytest.raises(mla_client.Unavailable):
            client.decode([first], 0, query, softmax_scale=SCALE)
        results = [client.decode([second], 0, query, softmax_scale=SCALE) for _ in range(3)]
        proxy.deliver()
        for output, lse in results:
            assert_attends(output[0], lse[0], query[0], rows)

    with mla_client.Client(proxy.address, transport="shm") as client:
        sequence, query, new = client.sequence(), shared_query(client, 1), client.empty((1, 576))
        new[:] = 1
        proxy.plan("Decode", "delay")
        client.decode([sequence], 0, query, new, softmax_scale=SCALE)
        new[:] = 2
        proxy.deliver()
        np.testing.assert_array_equal(sequence.read(0).to_float32(), 1)
