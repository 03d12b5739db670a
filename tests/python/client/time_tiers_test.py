"""client/examples/time_tiers.py, with small sequences."""

import time_tiers
from harness import BIN


def test_it_times_both_tiers(capsys):
    sizes = ["--tokens=512", "--layers=2", "--caller-tokens=8", "--caller-calls=3"]
    time_tiers.main([f"--bin={BIN}", "--backend=cpu", *sizes])
    printed = capsys.readouterr().out
    assert all(it in printed for it in ("| As many pages leave |", "| 64 |", "| Loading |", "OK: "))
