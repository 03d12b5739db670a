"""The examples, in this process so that torch and transformers are imported once."""

import re

import deepseek
import mla_client
import pretrained
import pytest
import speculative
from harness import BIN

FLAGS = [f"--bin={BIN}", "--backend=cpu"]


@pytest.mark.parametrize("kv_format", ["bf16", "fp8", "mxfp4"])
def test_deepseek_matches_the_unmodified_model(kv_format, capsys):
    deepseek.main([*FLAGS, f"--kv-format={kv_format}"])
    printed = capsys.readouterr().out
    assert "scale is 0.135234" in printed and "OK: " in printed and "64 steps" in printed


def test_deepseek_fails_with_the_scale_of_the_row_s_width():
    with pytest.raises(SystemExit, match="FAILED"):
        deepseek.main([*FLAGS, f"--softmax-scale={1 / 24}"])


def test_the_pretrained_model_scores_and_generates(capsys):
    pretrained.main([*FLAGS, "--text-tokens=33", "--new-tokens=6"])
    printed = capsys.readouterr().out
    divergence = dict(re.findall(r"^(\w+) .*% +(\S+)$", printed, re.M))
    # Wide bands around docs/models.md, so that each is known to have used its own format.
    assert 0 < float(divergence["bf16"]) < 0.0003
    assert 0.0003 < float(divergence["fp8"]) < 0.02
    assert 0.02 < float(divergence["mxfp4"]) < 0.5
    texts = dict(re.findall(r"^(\w+) +'(.+)'$", printed, re.M))
    assert texts["bf16"] == texts["unmodified"] and len(texts) == 4


def test_speculation_on_a_shared_prompt(capsys):
    speculative.main(FLAGS)
    printed = capsys.readouterr().out
    assert "prompt takes 2 pages" in printed and "2 forks of it take 2 pages" in printed
    assert len(re.findall(r"kept [1-9]\d* drafted tokens and rolled back [1-9]", printed)) == 2


def test_speculation_fails_without_its_rollback(monkeypatch):
    monkeypatch.setattr(mla_client.Sequence, "truncate", lambda *_: None)
    with pytest.raises(SystemExit, match="FAILED"):
        speculative.main(FLAGS)
