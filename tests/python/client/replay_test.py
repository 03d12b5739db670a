"""client/examples/replay_chats.py, with small chats."""

import re

import mla_client
import numpy as np
import pytest
import replay_chats
from harness import BIN

CHATS, TURNS = 12, 3
FLAGS = [f"--bin={BIN}", "--backend=cpu", f"--chats={CHATS}", f"--turns={TURNS}", "--layers=2"]
FLAGS += ["--message-tokens=100"]


def test_with_the_tiers_no_row_is_written_twice(capsys):
    replay_chats.main(FLAGS)
    printed = capsys.readouterr().out
    none, prefixes, released, still_open = (
        int(it.replace(",", "")) for it in re.findall(r"(?:open|released) \| (\S+)", printed)
    )
    # A chat that is released loses only what it has of its last page.
    assert still_open == 0 < released < CHATS * (TURNS - 1) * replay_chats.PAGE_TOKENS
    assert 2 * released < min(none, prefixes) and "OK: " in printed


def test_it_fails_if_a_chat_gets_another_s_pages(monkeypatch):
    derive = mla_client.prefixes.page_keys
    monkeypatch.setattr(replay_chats, "SETUPS", replay_chats.SETUPS[1:2])
    monkeypatch.setattr(
        mla_client.prefixes, "page_keys", lambda *it: derive(*it[:2], np.zeros_like(it[2]))
    )
    with pytest.raises(SystemExit, match="FAILED: chat"):
        replay_chats.main(FLAGS)
