"""The Python examples against the real programs. Usage: examples_test.py BIN_DIR"""

import importlib
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from unittest import mock

import numpy as np

EXAMPLES = Path(__file__).resolve().parents[2] / "client" / "examples"
BIN = Path(sys.argv.pop(1))
sys.path.insert(0, str(EXAMPLES))


def run(script, *arguments):
    command = [sys.executable, "-B", EXAMPLES / script, "--backend=cpu", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


class ExamplesTest(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def test_demo_passes_in_every_format(self):
        for kv_format in ("bf16", "fp8", "mxfp4"):
            result = run("demo.py", f"--bin={BIN}", f"--kv-format={kv_format}")
            self.assertEqual(result.returncode, 0, result.stderr)
            self.assertIn(f"{kv_format} cache", result.stdout)

    def test_demo_fails_on_a_slightly_wrong_answer(self):
        (self.folder / "mla-server").symlink_to(BIN / "mla-server")
        client = self.folder / "mla-client"
        client.write_text(f'#!/bin/bash\nexec "{BIN}/mla-client" "${{@/=0.135234/=0.133}}"\n')
        client.chmod(0o700)
        result = run("demo.py", f"--bin={self.folder}")
        self.assertEqual(result.returncode, 1)
        self.assertIn("FAILED: the worst head", result.stderr)

    def test_packed_attention_matches_ordinary_attention(self):
        with mock.patch.dict(sys.modules, torch=mock.Mock(), transformers=mock.Mock()):
            capture = importlib.import_module("capture_attention")
        # Six KV heads, each shared by two heads, fill two sequences.
        generator = np.random.default_rng(0)
        query, key, value = (generator.normal(size=(20, heads, 64)) for heads in (12, 6, 6))
        weights = np.tril(np.exp(np.einsum("thd,nhd->htn", query, key.repeat(2, 1)) / 8))
        weights /= weights.sum(-1, keepdims=True)
        output = np.einsum("htn,nhd->thd", weights, value.repeat(2, 1))
        layer = capture.Attention(query, key, value, output, 1 / 8)
        capture.save(self.folder, layer, 11, {"model": "random", "layer": 0})
        self.assertEqual(np.load(self.folder / "rows.npy").shape, (2, 20, 576))

        result = run("compare_attention.py", f"--bin={BIN}", self.folder)
        self.assertEqual(result.returncode, 0, result.stderr)
        errors = [float(line.split()[0]) for line in result.stdout.splitlines()[-6:]]
        # About twice what rounding N(0,1) inputs costs: nothing, bf16 queries, then each format.
        for error, bound in zip(errors, (1e-6, 0.006, 0.006, 0.06, 0.24, 0.06), strict=True):
            self.assertLess(error, bound, result.stdout)


if __name__ == "__main__":
    unittest.main()
