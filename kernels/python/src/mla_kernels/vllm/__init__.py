"""Offers vLLM two attention backends, which it uses only when they are named."""

from typing import Any

from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

_BACKENDS = {
    "MLA_KERNELS": "mla_kernels.vllm.dense.DenseBackend",
    "MLA_KERNELS_SPARSE": "mla_kernels.vllm.sparse.SparseBackend",
}


def _backend(name: str) -> Any:
    if name not in AttentionBackendEnum.__members__:
        register_backend(name, _BACKENDS[name])
        # A spawned engine unpickles its configuration before it loads any plugin.
        AttentionBackendEnum[name].__reduce_ex__ = lambda protocol: (_backend, (name,))
    return AttentionBackendEnum[name]


def register() -> None:
    """The entry point. vLLM calls it in each of its processes."""
    if hasattr(AttentionBackendEnum, "register"):  # An older vLLM must still start.
        for name in _BACKENDS:
            _backend(name)
