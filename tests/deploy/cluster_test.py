"""The chart on a real API server and controllers. No kubelet runs, so the tests play its part."""

import contextlib
import json
import secrets
import ssl

import pytest
import yaml
from programs import (
    CHART,
    HOST,
    every_value,
    fetch,
    free_ports,
    make_certificate,
    pod_of,
    refusal,
    render,
    run,
    running,
    wait_for,
)


def operator_definition(kind):
    """Stands in for one of the Prometheus Operator's kinds. It accepts any fields."""
    plural, group = f"{kind.lower()}s", "monitoring.coreos.com"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }


class Cluster:
    def __init__(self, folder):
        self.env = {"KUBECONFIG": str(folder / "kubeconfig"), "HOME": str(folder)}

    def kubectl(self, *args, stdin=""):
        return run("kubectl", *args, env=self.env, stdin=stdin).stdout

    def list(self, kind):
        return json.loads(self.kubectl("get", kind, "--output=json"))["items"]

    def helm(self, *args, values):
        run("helm", *args, CHART, "--values=-", env=self.env, stdin=yaml.safe_dump(values))

    def post_to_pod(self, pod, group, kind, **fields):
        body = {"apiVersion": group, "kind": kind, "metadata": {"name": pod}, **fields}
        path = f"/api/v1/namespaces/default/pods/{pod}/{kind.lower()}"
        self.kubectl("create", "--raw", path, "--filename=-", stdin=json.dumps(body))

    def report(self, pod, ready):
        address = f"192.0.2.{1 + int(pod.rpartition('-')[2])}"
        conditions = [{"type": "Ready", "status": str(ready)}]
        status = {"phase": "Running", "podIP": address, "conditions": conditions}
        patch = json.dumps({"status": status})
        self.kubectl("patch", "pod", pod, "--subresource=status", "--patch", patch)

    def endpoints(self):
        """Each pod's conditions. DNS lists the pods that are `ready` here."""
        slices = self.list("endpointslices")
        return {e["hostname"]: e["conditions"] for s in slices for e in s["endpoints"] or []}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    etcd_port, peer_port, port = free_ports(3)
    etcd_url, url = f"http://{HOST}:{etcd_port}", f"https://{HOST}:{port}"
    certificate, key = make_certificate(folder, "api")
    token = secrets.token_hex()
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    where = {"server": url, "certificate-authority": str(certificate)}
    config = {
        "clusters": [{"name": "test", "cluster": where}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "kubeconfig").write_text(yaml.safe_dump(config))
    cluster = Cluster(folder)

    with contextlib.ExitStack() as stack:
        etcd = running(
            "etcd",
            f"--data-dir={folder}/etcd",
            f"--listen-client-urls={etcd_url}",
            f"--advertise-client-urls={etcd_url}",
            f"--listen-peer-urls=http://{HOST}:{peer_port}",
            "--unsafe-no-fsync",
            "--log-level=error",
        )
        api = running(
            "kube-apiserver",
            f"--etcd-servers={etcd_url}",
            f"--bind-address={HOST}",
            f"--advertise-address={HOST}",
            f"--secure-port={port}",
            f"--tls-cert-file={certificate}",
            f"--tls-private-key-file={key}",
            f"--token-auth-file={folder}/tokens.csv",
            f"--service-account-key-file={certificate}",
            f"--service-account-signing-key-file={key}",
            f"--service-account-issuer={url}",
            "--authorization-mode=RBAC",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=198.51.100.0/24",
        )
        processes = [stack.enter_context(etcd), stack.enter_context(api)]
        trust = ssl.create_default_context(cafile=certificate)
        wait_for(lambda: fetch(f"{url}/readyz", trust), *processes)
        controllers = running(
            "kube-controller-manager",
            f"--kubeconfig={folder}/kubeconfig",
            "--controllers=statefulset,endpointslice,disruption,serviceaccount",
            "--leader-elect=false",
            "--secure-port=0",
        )
        processes.append(stack.enter_context(controllers))

        node = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": "node"}}
        objects = [node, *map(operator_definition, ["ServiceMonitor", "PrometheusRule"])]
        cluster.kubectl("create", "--filename=-", stdin=yaml.safe_dump_all(objects))
        cluster.kubectl("wait", "--for=condition=Established", "crd", "--all", "--timeout=100s")
        policy = [f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn")]
        cluster.kubectl("label", "namespace", "default", *policy)
        wait_for(lambda: cluster.list("serviceaccounts"), *processes)
        yield cluster


DRY_RUN = [
    "create",
    "--dry-run=server",
    "--validate=strict",
    "--warnings-as-errors",
    "--filename=-",
]


@pytest.mark.parametrize("values", [{"backend": "cuda"}, {"backend": "cpu"}, every_value()])
def test_the_api_server_accepts_it(cluster, values):
    objects = render(values).values()
    created = cluster.kubectl(*DRY_RUN, stdin=yaml.safe_dump_all(objects))
    assert created.count(" created") == len(objects)


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"readynessProbe": {}}, "unknown field"),
        ({"livenessProbe": {"grpc": {"port": 70000}}}, "between 1 and 65535"),
        ({"securityContext": {}}, "PodSecurity"),
    ],
)
def test_the_api_server_rejects_a_spoilt_manifest(cluster, change, error):
    objects = render({})
    pod_of(objects)["containers"][0].update(change)
    manifest = yaml.safe_dump(objects["StatefulSet"])
    assert error in refusal("kubectl", *DRY_RUN, env=cluster.env, stdin=manifest)


def test_a_pod_that_is_evicted_stays_in_dns_and_protects_the_others(cluster):
    cluster.helm("install", "mla", values={"replicas": 2})
    wait_for(lambda: len(cluster.list("pods")) == 2, pause=1)
    for pod in ("mla-0", "mla-1"):
        cluster.post_to_pod(pod, "v1", "Binding", target={"name": "node"})
        cluster.report(pod, ready=True)
    wait_for(lambda: cluster.list("pdb")[0]["status"]["disruptionsAllowed"] == 1, pause=1)

    cluster.post_to_pod("mla-1", "policy/v1", "Eviction")
    cluster.report("mla-1", ready=False)
    with pytest.raises(AssertionError, match="disruption budget"):
        cluster.post_to_pod("mla-0", "policy/v1", "Eviction")
    assert cluster.list("pods")[1]["metadata"]["deletionGracePeriodSeconds"] == 3600
    draining = {"ready": True, "serving": False, "terminating": True}
    wait_for(lambda: cluster.endpoints().get("mla-1") == draining, pause=1)

    # A change that leaves the pods alone must not restart them, and lose their caches.
    revision = cluster.list("statefulsets")[0]["spec"]["template"]
    cluster.helm(
        "upgrade", "mla", values={"replicas": 3, "monitoring": every_value()["monitoring"]}
    )
    wait_for(lambda: len(cluster.list("pods")) == 3, pause=1)
    assert cluster.list("statefulsets")[0]["spec"]["template"] == revision

    # It is this field that keeps the pod there.
    cluster.kubectl("patch", "service/mla", '--patch={"spec": {"publishNotReadyAddresses": false}}')
    wait_for(lambda: not cluster.endpoints()["mla-1"]["ready"], pause=1)


def test_turning_autoscaling_on_keeps_the_pods(cluster):
    elsewhere = "--namespace=kube-public"  # Out of the other tests' sight.

    def upgrade(**values):
        cluster.helm("upgrade", "--install", "mla", elsewhere, values=values)
        found = cluster.kubectl("get", "sts/mla", elsewhere, "--output=json")
        return json.loads(found)["spec"]["replicas"]

    assert upgrade(replicas=3) == 3
    assert upgrade(autoscaling={"enabled": True}) == 3
    cluster.kubectl("scale", "sts/mla", elsewhere, "--replicas=5")  # As the autoscaler does.
    assert upgrade(autoscaling={"enabled": True, "maxReplicas": 9}) == 5
