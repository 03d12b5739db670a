"""The Compose file as Compose itself reads it. scripts/check-image tests the image."""

import json
import re
from pathlib import Path

import pytest
import yaml
from programs import DEPLOY, HOST, free_ports, refusal, run, running, wait_for

FILE = DEPLOY / "compose.yaml"
DOCKERFILE = (DEPLOY / "Dockerfile").read_text()


def services(profile, text=None, env=None):
    flags = "--file=-", f"--project-directory={DEPLOY}", f"--profile={profile}"
    config = "config", "--format=json"
    result = run("docker-compose", *flags, *config, env=env, stdin=text or FILE.read_text())
    assert result.stderr == ""
    return json.loads(result.stdout)["services"]


def published_hosts(found):
    return {port.get("host_ip") for service in found.values() for port in service["ports"]}


@pytest.mark.parametrize(
    ("profile", "backend"), [("rocm", "hip"), ("cuda", "cuda"), ("cpu", "cpu")]
)
def test_a_profile_has_one_server_and_its_monitoring(profile, backend):
    found = services(profile)
    assert found.keys() == {profile, "prometheus", "grafana"}
    assert published_hosts(found) == {"127.0.0.1"}
    server = found[profile]
    assert server["environment"]["MLA_BACKEND"] == backend
    version = run("mla-server", "--version").stdout.split()[1]
    assert server["image"] == f"mla-serve:{version}-{profile}"
    assert f"ARG VERSION={version}\n" in DOCKERFILE
    assert Path(server["build"]["context"], server["build"]["dockerfile"]).is_file()
    assert all(f"ARG {name}=" in DOCKERFILE for name in server["build"].get("args", {}))

    (job,) = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text())["scrape_configs"]
    host, port = job["static_configs"][0]["targets"][0].split(":")
    assert host in server["networks"]["default"]["aliases"]
    assert f"MLA_METRICS_LISTEN=0.0.0.0:{port} " in DOCKERFILE


def test_the_checks_can_fail():
    wide = FILE.read_text().replace("127.0.0.1:3000:3000", "3000:3000")
    assert published_hosts(services("cpu", wide)) != {"127.0.0.1"}
    spoilt = FILE.read_text().replace("read_only:", "readonly:")
    assert "readonly" in refusal("docker-compose", "--file=-", "config", stdin=spoilt)


def test_rocm_gets_the_devices_and_their_group():
    server = services("rocm", env={"RENDER_GID": "992", "GPU": "3"})["rocm"]
    assert [device["source"] for device in server["devices"]] == ["/dev/kfd", "/dev/dri"]
    assert "992" in server["group_add"]
    assert server["environment"]["HIP_VISIBLE_DEVICES"] == "3"


def test_a_size_turns_the_store_on():
    assert not services("cpu")["cpu"]["environment"]["MLA_STORE_DIR"]
    server = services("cpu", env={"MLA_STORE_BYTES": "8GiB"})["cpu"]
    (volume,) = server["volumes"]
    assert server["environment"]["MLA_STORE_DIR"] == volume["target"]
    assert volume["target"] in DOCKERFILE


def test_grafana_finds_its_files_and_has_no_account():
    grafana = services("cpu")["grafana"]
    mounts = {volume["target"]: Path(volume["source"]) for volume in grafana["volumes"]}
    provider = mounts["/etc/grafana/provisioning"] / "dashboards/mla-serve.yaml"
    folder = yaml.safe_load(provider.read_text())["providers"][0]["options"]["path"]
    home = Path(grafana["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"])
    assert (mounts[folder] / home.relative_to(folder)).is_file()
    assert grafana["environment"]["GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION"] == "true"


def test_the_server_starts_from_the_variables_and_passes_the_health_check(tmp_path_factory):
    env = dict(re.findall(r"(MLA_\w+)=(\S+)", DOCKERFILE))
    env |= services("cpu", env={"MLA_KV_FORMAT": "mxfp4"})["cpu"]["environment"]
    moves = {"/run/mla": str(tmp_path_factory.mktemp("run")), "0.0.0.0": HOST}
    moves |= dict(zip([":50051", ":9464"], (f":{port}" for port in free_ports(2)), strict=True))
    pattern = "|".join(map(re.escape, moves))
    env = {name: re.sub(pattern, lambda m: moves[m[0]], value) for name, value in env.items()}
    health_check = json.loads(re.search(r"HEALTHCHECK .* CMD (.*)", DOCKERFILE)[1])

    refusal(*health_check, env=env)
    with running("mla-server", env=env) as server:
        wait_for(lambda: run(*health_check, env=env, check=False).returncode == 0, server)
        info = json.loads(run("mla-client", "info", "--json", "--target", env["MLA_LISTEN"]).stdout)
    assert (info["layers"], info["kv_format"]) == (61, "mxfp4")
