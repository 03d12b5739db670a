"""Installs the package as users do, into a clean environment, and decodes with it."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[3]
PROGRAM = """
import importlib.resources, sys
import numpy as np
import mla_client

with mla_client.Client(sys.argv[1], transport="shm") as client, client.sequence() as sequence:
    sequence.write(0, np.full((2, 576), 3.0))
    output, _ = client.decode([sequence], 0, np.ones((1, 1, 576)), softmax_scale=0.1)
    typed = importlib.resources.files(mla_client).joinpath("py.typed").is_file()
    print(client.info().backend, output.mean(), typed, mla_client.__file__.startswith(sys.prefix))
"""


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture
def repository(folder):
    """What a commit of the working tree would hold, and so nothing generated."""
    copy = folder / "repository"
    for part in ("client/python", "proto"):
        ignore = shutil.ignore_patterns("*.binpb", "__pycache__")
        shutil.copytree(ROOT / part, copy / part, ignore=ignore)
    shutil.copy(ROOT / ".gitignore", copy)
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@localhost")
    for arguments in (["init", "--quiet"], ["add", "."], ["commit", "--quiet", "-m", "Test"]):
        run(*git, *arguments, cwd=copy)
    return copy


def assert_installs(folder, server, *requirements):
    python = folder / "venv/bin/python"
    run(sys.executable, "-m", "venv", "--without-pip", folder / "venv")
    pip = (sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-compile")
    run(*pip, *requirements)
    assert run(python, "-I", "-c", PROGRAM, server.address) == "cpu 3.0 True True\n"


def test_from_a_git_url(folder, server, repository):
    assert_installs(folder, server, f"git+file://{repository}#subdirectory=client/python")


def test_from_a_wheel_built_from_the_sdist_with_the_oldest_dependencies(folder, server, repository):
    package = repository / "client/python"
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, package)
    [wheel] = folder.glob("*-py3-none-any.whl")
    oldest = ["grpcio==1.60.0", "ml_dtypes==0.3.1", "numpy==1.24.0", "protobuf==4.22.0"]
    assert_installs(folder, server, wheel, *(oldest if sys.version_info < (3, 12) else []))
