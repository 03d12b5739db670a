"""Finds and runs the real programs that deploy/ is checked with."""

import contextlib
import os
import shutil
import socket
import subprocess
import time
import urllib.request
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).resolve().parents[2]
DEPLOY = ROOT / "deploy"
CHART = DEPLOY / "helm/mla-serve"
BIN = Path(os.environ.get("MLA_TEST_BIN", ROOT / "build/bin"))

# A loopback address of this process's own, so that no other test can take a port that it chose.
HOST = "127.{}.{}.{}".format(64 + (os.getpid() >> 16), *(os.getpid() & 0xFFFF).to_bytes(2, "big"))


def tool(name):
    if name.startswith("mla-"):
        return str(BIN / name)
    path = shutil.which(name, path=f"{ROOT}/.tools/bin:{os.environ['PATH']}")
    return path or pytest.skip(f"{name} is not installed")


def environment(extra):
    """Nothing of the user's: no MLA_ variable, proxy, or cluster of theirs."""
    return {"PATH": os.environ["PATH"], "KUBECONFIG": os.devnull, **(extra or {})}


def run(name, *args, env=None, stdin="", check=True):
    command = [tool(name), *map(str, args)]
    result = subprocess.run(
        command, env=environment(env), input=stdin, capture_output=True, text=True, timeout=120
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def refusal(name, *args, **options):
    """The output of a command that must fail."""
    result = run(name, *args, check=False, **options)
    assert result.returncode != 0, result.stdout
    return result.stdout + result.stderr


@contextlib.contextmanager
def running(name, *args, env=None):
    """A program in the background. pytest shows its output if the test fails."""
    process = subprocess.Popen([tool(name), *map(str, args)], env=environment(env))
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def wait_for(condition, *processes, pause=0.25):
    """Returns the condition's first true value. Fails at once if one of the processes ends."""
    deadline = time.monotonic() + 120
    while not (value := condition()):
        for process in processes:
            assert process.poll() is None, f"{process.args[0]} ended"
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause)
    return value


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


def fetch(url, context=None):
    """The page, or None if it is not there yet."""
    handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
    try:
        with urllib.request.build_opener(*handlers).open(url, timeout=30) as response:
            return response.read().decode()
    except OSError:
        return None


def make_certificate(folder, name):
    """A self-signed certificate for HOST, and its key."""
    certificate, key = folder / f"{name}.crt", folder / f"{name}.key"
    run(
        "openssl",
        *("req", "-x509", "-nodes", "-days", "2"),
        *("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1"),
        *("-subj", f"/CN={name}", "-addext", f"subjectAltName=IP:{HOST}"),
        *("-out", certificate, "-keyout", key),
    )
    return certificate, key


def render(values, chart=CHART):
    """The chart's objects, by kind."""
    text = run("helm", "template", "mla", chart, "--values=-", stdin=yaml.safe_dump(values)).stdout
    return {each["kind"]: each for each in yaml.safe_load_all(text) if each}


def pod_of(objects):
    return objects["StatefulSet"]["spec"]["template"]["spec"]


def rules(name):
    groups = yaml.safe_load((DEPLOY / f"prometheus/rules/{name}.yml").read_text())["groups"]
    return [rule for group in groups for rule in group["rules"]]


def every_value():
    return yaml.safe_load((Path(__file__).parent / "everything.yaml").read_text())
