"""Whatever a forked child does with its parent's client, the parent notices nothing."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("kind", ["blocking", "asyncio"])
def test_children_are_refused_and_harm_nobody(route, kind):
    transport, start_server = route
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [
        sys.executable,
        "-B",
        "-m",
        "forking_program",
        start_server().address,
        kind,
        transport,
    ]
    subprocess.run(command, env=environment, timeout=300, check=True)
