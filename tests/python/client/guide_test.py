"""The code in docs/orchestrator.md runs as written."""

import re
from pathlib import Path

GUIDE = Path(__file__).resolve().parents[3] / "docs" / "orchestrator.md"


def test_the_guide_s_code(start_server, capsys):
    blocks = re.findall(r"^```python\n(.*?)^```", GUIDE.read_text(), re.M | re.S)
    code = "\n".join(blocks)
    for port in (50051, 50052):
        server = start_server("--layers=4", "--kv-format=fp8", "--prefix-cache", "--page-tokens=64")
        code = code.replace(f"127.0.0.1:{port}", server.address)
    exec(code, {})
    promised = re.findall(r"print\(.*\)  # (.*)", code)
    assert len(promised) >= 4 and capsys.readouterr().out.splitlines() == promised
