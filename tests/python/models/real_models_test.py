"""The examples, in this process so that torch and transformers are imported once."""

import re

import mla_client
import pretrained
import pytest
import serve_chats
from harness import BIN

FLAGS = [f"--bin={BIN}", "--backend=cpu"]


@pytest.mark.parametrize("kv_format", ["bf16", "fp8", "mxfp4"])
def test_the_orchestrator_matches_the_unmodified_model(kv_format, capsys):
    serve_chats.main([*FLAGS, f"--kv-format={kv_format}"])
    printed = capsys.readouterr().out
    assert "scale is 0.135234" in printed and "OK: " in printed
    assert set(re.findall(r"^ +[1-9]\d* (.*)", printed, re.M)) == {
        "chats lost",
        "chats preempted",
        "chunks before a prompt's last",
        "drafts accepted from a first branch",
        "drafts accepted from a later branch",
        "drafts rejected",
        "further turns",
        "tokens found published",
        "tokens kept by a store",
    }


def test_it_fails_with_the_scale_of_the_row_s_width():
    with pytest.raises(SystemExit, match="FAILED: the logits"):
        serve_chats.main([*FLAGS, f"--softmax-scale={1 / 24}"])


def test_it_fails_if_a_tree_s_tokens_see_other_branches(monkeypatch):
    monkeypatch.setattr(mla_client.tracking.Draft, "is_chain", True)
    with pytest.raises(SystemExit, match="FAILED: the logits"):
        serve_chats.main(FLAGS)


def test_the_pretrained_model_scores_and_generates(capsys):
    pretrained.main([*FLAGS, "--text-tokens=33", "--new-tokens=6"])
    printed = capsys.readouterr().out
    divergence = dict(re.findall(r"^(\w+) .*% +(\S+)$", printed, re.M))
    # Wide bands around docs/models.md, so that each is known to have used its own format.
    assert 0 < float(divergence["bf16"]) < 0.0003
    assert 0.0003 < float(divergence["fp8"]) < 0.02
    assert 0.0003 < float(divergence["flashmla"]) < 0.02
    assert 0.02 < float(divergence["mxfp4"]) < 0.5
    texts = dict(re.findall(r"^(\w+) +'(.+)'$", printed, re.M))
    assert texts["bf16"] == texts["unmodified"] and len(texts) == 5
