"""MLA decode attention over PyTorch's tensors, on the CPU, NVIDIA's sm90 and AMD's gfx950."""

from ._attention import Plan, Precision, attend, plan, plan_sparse, write_rows

__all__ = ["Plan", "Precision", "attend", "plan", "plan_sparse", "write_rows"]
