"""Runs the server with exactly the arguments, variables, probes and hook that the chart renders.

Values put the pod's ports on loopback and its volumes in a temporary folder.
"""

import contextlib
import json
import re
import tempfile
from pathlib import Path

import pytest
from programs import (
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

BENCH = ["mla-client", "bench", "--kv-len=64"]


def project(folder, files):
    """Fills or updates a Secret's volume as a kubelet does: by replacing one link."""
    folder.mkdir(exist_ok=True)
    version = Path(tempfile.mkdtemp(dir=folder, prefix=".."))
    for name, text in files.items():
        (version / name).write_text(text)
        if not (folder / name).is_symlink():
            (folder / name).symlink_to(f"..data/{name}")
    (folder / "..next").symlink_to(version.name)
    (folder / "..next").replace(folder / "..data")


def variables(container):
    return {each["name"]: each["value"] for each in container["env"]}


class Pod:
    def __init__(self, values, folder, secrets):
        ports = dict(zip(["grpcPort", "healthPort", "metricsPort"], free_ports(3), strict=True))
        here = {"backend": "cpu", "gpuResource": "", "cpus": 1, "listen": {"host": HOST, **ports}}
        server = {**values.get("server", {}), "cacheBytes": "64MiB"}
        spec = pod_of(render({**values, **here, "server": server, "mountPath": str(folder)}))
        self.server, *self.sidecars = spec["containers"]
        self.ports = {port["name"]: port["containerPort"] for port in self.server["ports"]}
        self.target = f"--target={HOST}:{self.ports['grpc']}"
        self.mounts = {m["name"]: Path(m["mountPath"]) for m in self.server["volumeMounts"]}
        for volume in spec["volumes"]:
            if "secret" in volume:
                project(self.mounts[volume["name"]], secrets[volume["secret"]["secretName"]])

    @contextlib.contextmanager
    def started(self):
        with running("mla-server", *self.server["args"], env=variables(self.server)) as process:
            wait_for(lambda: self.probe("startup"), process)
            yield process

    def probe(self, kind):
        probe = self.server[f"{kind}Probe"]["grpc"]
        flags = f"--target={HOST}:{probe['port']}", f"--service={probe['service']}"
        return run("mla-client", "health", *flags, check=False).returncode == 0

    def decodes(self):
        page = fetch(f"http://{HOST}:{self.ports['metrics']}/metrics")
        return float(re.search(r"^mla_batch_size_count (\S+)", page, re.MULTILINE)[1])


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory() as name:  # pytest's own are too long for a socket.
        yield Path(name)


def test_with_default_values(folder):
    pod = Pod({}, folder, {})
    assert not pod.probe("startup")
    with pod.started():
        assert pod.probe("liveness")
        assert pod.probe("readiness")
        info = json.loads(run("mla-client", "info", "--json", pod.target).stdout)
        assert (info["layers"], info["page_tokens"]) == (61, 64)
        run(*BENCH, "--calls=2", pod.target)
        run(*pod.server["lifecycle"]["preStop"]["exec"]["command"], env=variables(pod.server))


def test_a_pod_with_a_store_hands_its_cache_to_the_next(folder):
    pod = Pod({"store": {"enabled": True}, "server": {"layers": 1}}, folder, {})
    with pod.started() as process:
        with running(*BENCH, "--calls=100000", "--pause-ms=20", pod.target) as caller:
            wait_for(pod.decodes, caller)
            caller.kill()  # It leaves its sequence.
        run(*pod.server["lifecycle"]["preStop"]["exec"]["command"], env=variables(pod.server))
        process.kill()
    with pod.started():
        assert json.loads(run("mla-client", "info", "--json", pod.target).stdout)["sequences"] == 1


class TestWithEverything:
    @pytest.fixture
    def pod(self, folder, tmp_path):
        certificate, key = make_certificate(tmp_path, "server")
        caller_certificate, caller_key = make_certificate(tmp_path, "caller")
        secrets = {
            "server-tls": {"tls.crt": certificate.read_text(), "tls.key": key.read_text()},
            "callers-ca": {"ca.crt": caller_certificate.read_text()},
            "tokens": {"token": "the-first-token-of-this-test\n"},
        }
        self.token_file = tmp_path / "token"
        self.token_file.write_text(secrets["tokens"]["token"])
        self.token = f"--token-file={self.token_file}"
        self.trust = f"--tls-ca={certificate}"
        self.identity = f"--tls-client-cert={caller_certificate}", f"--tls-client-key={caller_key}"
        pod = Pod(every_value(), folder, secrets)
        self.caller = pod.target, self.trust, *self.identity, self.token
        with pod.started() as self.process:
            yield pod

    def test_a_caller_needs_every_credential(self, pod):
        run("mla-client", "info", *self.caller)
        refusal("mla-client", "info", pod.target, self.token)
        refusal("mla-client", "info", pod.target, self.trust, self.token)
        assert "token" in refusal("mla-client", "info", pod.target, self.trust, *self.identity)
        refusal("mla-client", "info", f"--target={HOST}:{pod.ports['health']}", self.token)

    def test_a_changed_secret_needs_no_restart(self, pod):
        project(pod.mounts["token"], {"token": "the-second-token-of-this-test\n"})
        wait_for(lambda: run("mla-client", "info", *self.caller, check=False).returncode != 0)
        self.token_file.write_text("the-second-token-of-this-test\n")
        run("mla-client", "info", *self.caller)

    def test_a_sidecar_uses_shared_memory(self, pod):
        (sidecar,) = pod.sidecars
        env = variables(sidecar)
        assert env["MODEL"] == "deepseek"
        mounts = [Path(mount["mountPath"]) for mount in sidecar["volumeMounts"]]
        for name in ("MLA_TARGET", "MLA_TOKEN_FILE"):
            assert Path(env[name].removeprefix("unix:")).parent in mounts
        run(*BENCH, "--calls=2", "--transport=shm", env=env)

    def test_deletion_waits_for_the_sequences_and_serves_them(self, pod):
        hook = pod.server["lifecycle"]["preStop"]["exec"]["command"]
        with running(*BENCH, "--calls=100000", "--pause-ms=20", *self.caller) as caller:
            wait_for(pod.decodes, caller)
            assert pod.probe("readiness")
            with running(*hook, env=variables(pod.server)) as drain:
                wait_for(lambda: not pod.probe("readiness"), drain)
                assert pod.probe("liveness")
                assert "draining" in refusal(*BENCH, *self.caller)
                before = pod.decodes()
                wait_for(lambda: pod.decodes() > before + 50, caller, drain)
                assert drain.poll() is None
                caller.terminate()  # It releases its sequence.
                assert drain.wait(60) == 0
        self.process.terminate()
        assert self.process.wait(60) == 0
