"""What the chart renders, and what it refuses."""

import json

import pytest
import yaml
from programs import CHART, DEPLOY, every_value, pod_of, refusal, render, rules, run


@pytest.mark.parametrize("values", [{}, every_value()], ids=["defaults", "everything"])
def test_lint(values, tmp_path):
    (tmp_path / "values.yaml").write_text(yaml.safe_dump(values))
    run("helm", "lint", "--strict", CHART, "--values", tmp_path / "values.yaml")


@pytest.mark.parametrize(
    ("setting", "error"),
    [
        ("backend=rocm", "'hip', 'cuda', 'cpu'"),
        ("server.layer=3", "'layer' not allowed"),
        ("server.layers=257", "/server/layers"),
        ("server.pageTokens=48", "/server/pageTokens"),
        ("server.queueBytes=1Gi", "MiB|GiB"),
        ("server.idleLease=600", "/server/idleLease"),
        ("server.receiveBytes=511MiB", "expected at least 512MiB"),
        ("server.cacheBytes=2MiB", "expected at least the 3MiB of one page"),
        ("server.kvFormat=flashmla,server.pageTokens=256,server.cacheBytes=9MiB", "the 10MiB of"),
        ("listen.host=::", "/listen/host"),
        ("memory=5GiB", "expected at least the 5632MiB"),
        ("access.clientCaSecret=ca", "needs access.tlsSecret"),
        ("listen.healthPort=50051", "must differ"),
        ("server.extraArgs={--queue-bytes=8GiB}", "has --queue-bytes"),
        ("gpuResource=gpu", "/gpuResource"),
        ("backend=cpu,gpuResource=amd.com/gpu", "expected none with the cpu backend"),
        ("env[0].name=MLA_ALLOW_SHARED_MEMORY", "env has MLA_ALLOW_SHARED_MEMORY, which is a flag"),
        ("env[0].name=AMD_LOG_LEVEL,env[0].value=1", "/env/0/value"),
        ("autoscaling.enabled=true,autoscaling.minReplicas=9", "above autoscaling.maxReplicas"),
    ],
)
def test_bad_values_are_named(setting, error):
    assert error in refusal("helm", "template", "mla", CHART, "--set", setting)


@pytest.mark.parametrize(
    ("values", "image", "limits"),
    [
        ({}, "rocm", {"amd.com/gpu": 1, "memory": "6324Mi"}),
        ({"memory": "5632MiB"}, "rocm", {"amd.com/gpu": 1, "memory": "5632Mi"}),
        ({"gpuResource": "amd.com/cpx_nps1"}, "rocm", {"amd.com/cpx_nps1": 1, "memory": "6324Mi"}),
        # As after `helm upgrade --reuse-values` from a chart that had none of them.
        (
            {"gpuResource": None, "env": None, "store": None},
            "rocm",
            {"amd.com/gpu": 1, "memory": "6324Mi"},
        ),
        ({"backend": "cuda"}, "cuda", {"nvidia.com/gpu": 1, "memory": "5632Mi"}),
        ({"backend": "cuda", "memory": "8GiB"}, "cuda", {"nvidia.com/gpu": 1, "memory": "8192Mi"}),
        ({"sharedMemory": {"enabled": True}}, "rocm", {"amd.com/gpu": 1, "memory": "10420Mi"}),
        ({"server": {"hostCacheBytes": "1GiB"}}, "rocm", {"amd.com/gpu": 1, "memory": "7348Mi"}),
        ({"backend": "cpu"}, "cpu", {"memory": "11264Mi"}),
        (
            {"backend": "cpu", "server": {"cacheBytes": "2GiB", "queueBytes": "256MiB"}},
            "cpu",
            {"memory": "6816Mi"},
        ),
    ],
)
def test_image_and_limits_follow_the_values(values, image, limits):
    server = pod_of(render(values))["containers"][0]
    version = run("mla-server", "--version").stdout.split()[1]
    assert server["image"] == f"mla-serve:{version}-{image}"
    assert server["resources"]["limits"] == limits


def test_values_at_their_limits_become_flags():
    values = {"server": {"receiveBytes": "512MiB", "cacheBytes": "3MiB"}}
    flags = {"--receive-bytes=512MiB", "--cache-bytes=3MiB"}
    assert flags <= set(pod_of(render(values))["containers"][0]["args"])


def test_a_store_has_a_volume_of_its_own():
    objects = render({"store": {"enabled": True, "size": "10GiB", "storageClassName": "nvme"}})
    (claim,) = objects["StatefulSet"]["spec"]["volumeClaimTemplates"]
    assert claim["spec"]["resources"]["requests"]["storage"] == "10240Mi"
    assert claim["spec"]["storageClassName"] == "nvme"
    server = pod_of(objects)["containers"][0]
    mounts = {mount["name"]: mount["mountPath"] for mount in server["volumeMounts"]}
    flags = {f"--store-dir={mounts[claim['metadata']['name']]}", "--store-bytes=9216MiB"}
    assert flags <= set(server["args"])


def test_env_reaches_the_server_alone():
    server, sidecar = pod_of(render(every_value()))["containers"]
    assert server["env"][-1] == {"name": "AMD_LOG_LEVEL", "value": "1"}
    assert [variable["name"] for variable in server["env"][:-1]] == ["MLA_TARGET", "MLA_TOKEN_FILE"]
    assert server["env"][-1] not in sidecar["env"]


def test_a_gpus_node_may_be_tainted_under_either_name():
    def tolerated(values):
        return [toleration["key"] for toleration in pod_of(render(values))["tolerations"]]

    assert tolerated({}) == ["amd.com/gpu"]
    assert tolerated({"gpuResource": "amd.com/spx_nps1"}) == ["amd.com/gpu", "amd.com/spx_nps1"]
    assert tolerated({"backend": "cpu"}) == []


def test_services_cannot_set_flags():
    assert pod_of(render({}))["enableServiceLinks"] is False


def test_no_callers_means_nobody_rather_than_everybody():
    def open_ports(values):
        ingress = render({"networkPolicy": values})["NetworkPolicy"]["spec"]["ingress"] or []
        assert all(rule["from"] for rule in ingress)
        return [port["port"] for rule in ingress for port in rule["ports"]]

    assert open_ports({}) == [50051, 9464]
    assert open_ports({"callers": []}) == [9464]
    assert open_ports({"callers": [], "scrapers": []}) == []


def test_an_upgrade_does_not_undo_autoscaling():
    assert render({"replicas": 8})["StatefulSet"]["spec"]["replicas"] == 8
    objects = render({"replicas": 8, "autoscaling": {"enabled": True}})
    assert "replicas" not in objects["StatefulSet"]["spec"]
    behavior = objects["HorizontalPodAutoscaler"]["spec"]["behavior"]
    assert behavior["scaleDown"]["selectPolicy"] == "Disabled"


def test_monitoring_names_what_exists():
    objects = render(every_value())
    monitor, service = objects["ServiceMonitor"]["spec"], objects["Service"]
    labels = service["metadata"]["labels"]
    assert monitor["selector"]["matchLabels"].items() <= labels.items()
    assert monitor["endpoints"][0]["port"] in [port["name"] for port in service["spec"]["ports"]]
    assert f'up{{job="{labels[monitor["jobLabel"]]}"}}' in rules("alerts")[0]["expr"]

    (adapter,) = yaml.safe_load((DEPLOY / "helm/prometheus-adapter.yaml").read_text())["rules"][
        "custom"
    ]
    (metric,) = objects["HorizontalPodAutoscaler"]["spec"]["metrics"]
    assert metric["pods"]["metric"]["name"] == adapter["name"]["as"]
    assert adapter["seriesQuery"] in [rule["record"] for rule in rules("recording")]


def test_the_package_carries_the_rules_and_the_dashboard(tmp_path):
    run("helm", "package", CHART, "--destination", tmp_path)
    objects = render(every_value(), chart=next(tmp_path.glob("*.tgz")))
    groups = objects["PrometheusRule"]["spec"]["groups"]
    assert [group["rules"] for group in groups] == [rules("alerts"), rules("recording")]
    dashboard = (DEPLOY / "grafana/dashboards/mla-serve.json").read_text()
    assert json.loads(objects["ConfigMap"]["data"]["mla-serve.json"]) == json.loads(dashboard)
