"""Runs promtool on the configuration, and checks that no alert lacks a test or a runbook entry."""

import shutil

import pytest
import yaml
from programs import DEPLOY, ROOT, refusal, rules, run

PROMETHEUS = DEPLOY / "prometheus"


def test_configuration():
    result = run("promtool", "check", "config", "--lint-fatal", PROMETHEUS / "prometheus.yml")
    assert "2 rule files found" in result.stdout


def test_unit_tests():
    run("promtool", "test", "rules", *PROMETHEUS.glob("tests/*.yml"))


@pytest.mark.parametrize(
    ("name", "old", "new", "failure"),
    [
        ("alerts", "ratio > 0.9", "ratio > 0.8", "MlaCacheNearlyFull"),
        ("recording", "* mla_row_bytes", "* 576", "mla_cache_read_bytes"),
    ],
)
def test_unit_tests_notice_a_changed_rule(tmp_path, name, old, new, failure):
    copy = shutil.copytree(PROMETHEUS, tmp_path / "prometheus")
    file = copy / f"rules/{name}.yml"
    file.write_text(file.read_text().replace(old, new))
    assert failure in refusal("promtool", "test", "rules", copy / f"tests/{name}.yml")


@pytest.mark.parametrize("rule", rules("alerts"), ids=lambda rule: rule["alert"])
def test_an_alert_has_a_unit_test_and_a_runbook_entry(rule):
    name = rule["alert"]
    cases = yaml.safe_load((PROMETHEUS / "tests/alerts.yml").read_text())["tests"]
    checks = [check for case in cases for check in case["alert_rule_test"]]
    assert any(check["alertname"] == name and check["exp_alerts"] for check in checks)
    page, anchor = rule["annotations"]["runbook"].split("#")
    assert anchor == name.lower()
    assert f"\n### {name}\n" in (ROOT / page).read_text()
