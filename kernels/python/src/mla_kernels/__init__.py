"""MLA decode attention over PyTorch's tensors, on the CPU, NVIDIA's sm90 and AMD's gfx950."""

from ._attention import Plan, Precision, attend, plan, plan_sparse, write_rows
from ._indexer import Choice, choose_rows

__all__ = [
    "Choice",
    "Plan",
    "Precision",
    "attend",
    "choose_rows",
    "plan",
    "plan_sparse",
    "write_rows",
]
