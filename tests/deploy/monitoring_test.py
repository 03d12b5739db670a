"""A real Prometheus scrapes a server under load, and evaluates every expression that we ship."""

import contextlib
import json
import math
import re
import urllib.parse

import pytest
import yaml
from programs import DEPLOY, HOST, ROOT, fetch, free_ports, refusal, rules, run, running, wait_for

DASHBOARD = json.loads((DEPLOY / "grafana/dashboards/mla-serve.json").read_text())
PANELS = {
    f"{panel['title']} {target['refId']}": target["expr"]
    for panel in DASHBOARD["panels"]
    for target in panel["targets"]
}
RULES = [*rules("recording"), *rules("alerts")]
KV_LEN, LAYERS, ROW_BYTES = 256, 61, 580


def selectors(expression):
    """The series that an expression reads, each with its label matchers."""
    labels = r"\b(?:by|without|on|ignoring|group_left)\s*\([^)]*\)"
    other = (
        rf'{labels}|"[^"]*"|\[[^\]]*\]|\w+\s*\(|\b(?:and|or|unless|offset|sum|avg|max)\b|\d[\w.]*'
    )
    return [
        found for found in re.findall(rf"{other}|([\w:]+(?:\{{[^}}]*\}})?)", expression) if found
    ]


def with_variables(expression):
    for name, value in {"instance": ".*", "layers": str(LAYERS), "__rate_interval": "1m"}.items():
        expression = expression.replace(f"${name}", value)
    return expression


class Monitored:
    def __init__(self, stack):
        self.stack = stack
        self.rpc, self.metrics, self.prometheus = (f"{HOST}:{port}" for port in free_ports(3))

    def start_server(self):
        flags = "--backend=cpu", "--cpu-threads=1", "--cache-bytes=16MiB", f"--listen={self.rpc}"
        server = running("mla-server", *flags, f"--metrics-listen={self.metrics}")
        self.server = self.stack.enter_context(server)
        info = "mla-client", "info", f"--target={self.rpc}"
        wait_for(lambda: run(*info, check=False).returncode == 0, self.server)

    def page(self):
        return fetch(f"http://{self.metrics}/metrics")

    def query(self, expression):
        """The result, or None if Prometheus refuses the expression."""
        query = urllib.parse.urlencode({"query": expression})
        reply = fetch(f"http://{self.prometheus}/api/v1/query?{query}")
        return reply and json.loads(reply)["data"]["result"]

    def values(self, expression):
        return [float(sample["value"][1]) for sample in self.query(expression)]

    def check(self, expression):
        assert self.query(expression) is not None, "Prometheus refuses it"
        assert selectors(expression)
        for selector in selectors(expression):
            assert self.query(selector), f"nothing matches {selector}"


@pytest.fixture(scope="module")
def system(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prometheus")
    with contextlib.ExitStack() as stack:
        system = Monitored(stack)
        config = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text())
        config["global"] = {"scrape_interval": "2s", "evaluation_interval": "1s"}
        config["rule_files"] = [str(DEPLOY / "prometheus" / each) for each in config["rule_files"]]
        config["scrape_configs"][0]["static_configs"][0]["targets"] = [system.metrics]
        (folder / "prometheus.yml").write_text(yaml.safe_dump(config))

        system.start_server()
        prometheus = running(
            "prometheus",
            f"--config.file={folder}/prometheus.yml",
            f"--storage.tsdb.path={folder}/data",
            f"--web.listen-address={system.prometheus}",
        )
        processes = [stack.enter_context(prometheus), system.server]
        for transport in ("unary", "stream"):
            flags = f"--target={system.rpc}", f"--transport={transport}", f"--kv-len={KV_LEN}"
            load = running("mla-client", "bench", *flags, "--calls=100000", "--pause-ms=20")
            processes.append(stack.enter_context(load))
        # The rules have run on several scrapes of the load.
        ready = 'count_over_time(stage:mla_seconds:mean{stage="call"}[1m]) >= 5'
        wait_for(lambda: system.query(ready), *processes)
        yield system


def test_promtool_accepts_the_metrics(system):
    run("promtool", "check", "metrics", stdin=system.page())
    spoilt = system.page().replace("mla_rows_read_total", "mla_rows_read")
    assert "_total" in refusal("promtool", "check", "metrics", stdin=spoilt)


def test_the_manual_lists_exactly_what_there_is(system):
    exported = re.findall(r"^# TYPE (\S+)", system.page(), re.MULTILINE)
    recorded = [rule["record"] for rule in rules("recording")]
    rows = re.findall(r"^\| (`[^|]*)\|", (ROOT / "docs/metrics.md").read_text(), re.MULTILINE)
    assert set(re.findall(r"`((?:\w+:)?mla_[\w:]+)", " ".join(rows))) == {*exported, *recorded}


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.get("record") or rule["alert"])
def test_a_rule_reads_series_that_exist(system, rule):
    system.check(rule["expr"])
    if "record" in rule:
        assert system.query(rule["record"])


def test_prometheus_runs_every_rule(system):
    groups = json.loads(fetch(f"http://{system.prometheus}/api/v1/rules"))["data"]["groups"]
    assert [rule["health"] for group in groups for rule in group["rules"]] == ["ok"] * len(RULES)
    assert system.query('ALERTS{alertname!="MlaDecodeSlow"}') == []  # This machine may be slow.


@pytest.mark.parametrize("panel", PANELS)
def test_a_panel_shows_numbers(system, panel):
    expression = with_variables(PANELS[panel])
    system.check(expression)
    values = system.values(expression)
    assert values
    assert all(math.isfinite(value) and value >= 0 for value in values)


def test_the_server_menu_is_filled(system):
    (menu,) = (each for each in DASHBOARD["templating"]["list"] if each["type"] == "query")
    metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", menu["query"]).groups()
    assert [sample["metric"][label] for sample in system.query(metric)] == [system.metrics]


@pytest.mark.parametrize(
    ("expression", "error"),
    [
        ("mla_pages_used / (mla_pages_used + mla_page_free) > 0.9", "matches mla_page_free"),
        ('sum by (status) (rate(mla_calls_total{method="decode"}[1m]))', "matches mla_calls_total"),
        ("mla_serving or stage:mla_seconds:p98", "matches stage:mla_seconds:p98"),
        ("rate(mla_calls_total)", "refuses"),
    ],
)
def test_a_wrong_expression_fails(system, expression, error):
    with pytest.raises(AssertionError, match=error):
        system.check(expression)


def test_every_stage_is_recorded(system):
    for statistic in ("p50", "p99", "mean"):
        stages = {
            each["metric"]["stage"] for each in system.query(f"stage:mla_seconds:{statistic}")
        }
        assert stages == {"call", "queue", "copy_in", "kernel", "copy_out"}


def test_the_bytes_read_are_those_of_the_load(system):
    (rule,) = (
        rule for rule in RULES if rule.get("record") == "instance:mla_cache_read_bytes:rate1m"
    )
    (each_item,) = system.values(f"({rule['expr']}) / rate(mla_batch_size_sum[1m])")
    assert each_item == pytest.approx(KV_LEN * ROW_BYTES, rel=0.1)


def test_a_restart_fires_its_alert(system):  # Last, since it ends the load.
    system.server.kill()
    system.server.wait()
    wait_for(lambda: system.query('ALERTS{alertname="MlaServerDown"}'))
    system.start_server()
    wait_for(lambda: system.query('ALERTS{alertname="MlaRestarted", alertstate="firing"}'))
