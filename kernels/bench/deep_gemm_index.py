"""DeepGEMM's paged logits and torch.topk as a contender, from vLLM's wheel. It needs nvcc.

Only its library and headers are unpacked. Its Python package has a helper that starts an MPS daemon
and repartitions the GPU, and that must never run.
"""

import tempfile
import zipfile
from pathlib import Path

import torch
from index_problem import TOP_K, IndexProblem
from problem import PAGE_TOKENS, Kernel

FOLDER = "vllm/third_party/deep_gemm/"
LIBRARY = FOLDER + "_C_extension.abi3.so"


class DeepGemm:
    def __init__(self, wheel: Path) -> None:
        self.version = "-".join(wheel.name.split("-")[:2])
        self.folder = tempfile.TemporaryDirectory()  # It compiles each kernel at its first call.
        root = Path(self.folder.name)
        with zipfile.ZipFile(wheel) as archive:
            headers = [name for name in archive.namelist() if name.startswith(FOLDER + "include/")]
            archive.extractall(root, [LIBRARY, *headers])
        torch.ops.load_library(str(root / LIBRARY))
        torch.ops.deep_gemm.init(str(root / FOLDER), "no_python_package")

    def kernels(self, problem: IndexProblem) -> list[Kernel]:
        """Its schedule is made outside the timing, and its lists are left unsorted."""
        shape = problem.shape
        if shape.heads not in (32, 64) or shape.q_len > 2:
            return []
        operators = torch.ops.deep_gemm
        later = torch.arange(shape.q_len - 1, -1, -1, dtype=torch.int32, device="cuda")
        seen = problem.lengths[:, None] - later
        schedule = operators.get_paged_mqa_logits_metadata(
            seen, PAGE_TOKENS, operators.get_num_sms()
        )

        def choose(copy: int) -> torch.Tensor:
            scores: torch.Tensor = operators.fp8_fp4_paged_mqa_logits(
                problem.query,
                None,
                problem.caches[copy],
                problem.weights.flatten(0, 1),
                seen,
                problem.page_table,
                schedule,
                shape.kv_len,
            )
            if shape.q_len == 2:  # It leaves any value where a token cannot see.
                scores[::2, -1].fill_(-torch.inf)
            return scores.topk(TOP_K, sorted=False).indices

        copies = len(problem.caches)
        return [Kernel("deepgemm", self.version, "fp8_e4m3", copies, choose, problem.stored)]
