"""Checks tensors, and makes inputs fit for the kernels. Each error names its argument."""

import operator
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

INT32, FLOAT32 = (torch.int32,), (torch.float32,)
MASK_DTYPES = (torch.int64, torch.uint64)


def _not_a_tensor(name: str, value: object) -> TypeError:
    return TypeError(f"{name} is of type {type(value).__name__}, expected a torch.Tensor")


def shape_of(name: str, tensor: Tensor, *axes: str) -> torch.Size:
    """The shape of a tensor that must have one dimension for each of `axes`."""
    if not isinstance(tensor, Tensor):
        raise _not_a_tensor(name, tensor)
    if len(shape := tensor.shape) != len(axes):
        raise ValueError(f"{name} has shape {tuple(shape)}, expected [{', '.join(axes)}]")
    return shape


def expect(
    name: str,
    tensor: Tensor,
    shape: tuple[int, ...],
    dtypes: Collection[torch.dtype],
    device: torch.device,
) -> None:
    if not isinstance(tensor, Tensor):
        raise _not_a_tensor(name, tensor)
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} is {tensor.dtype}, expected {' or '.join(map(str, dtypes))}")
    if tensor.shape != shape:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, expected {tuple(shape)}")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, expected {device}")


def integer(name: str, value: int) -> int:
    if isinstance(value, (int, torch.SymInt)):  # PyTorch 2.7 cannot compile a union of types.
        return value
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}, expected an int") from None


def pair(name: str, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    if not isinstance(tensors, (tuple, list)) or len(tensors) != 2:
        raise TypeError(f"{name} is not a pair of tensors")
    return tensors


def with_a_column(table: Tensor) -> Tensor:
    """The library needs one, which the table or the lists of a batch with no rows may lack."""
    return table.new_full((table.shape[0], 1), -1) if table.shape[1] == 0 else table


def _expect_memory(name: str, tensor: Tensor) -> None:
    """The library would take an address of 0 for an input that was left out."""
    if tensor.data_ptr() == 0 and tensor.numel() > 0:
        raise ValueError(f"{name} has no memory: it was freed, or is a wrapper such as a DTensor")


def packed(
    name: str,
    tensor: Tensor | None,
    shape: tuple[int, ...],
    dtypes: Collection[torch.dtype],
    device: torch.device,
) -> Tensor | None:
    """An optional input without gaps. Keep the result until its kernel is queued."""
    if tensor is None:
        return None
    expect(name, tensor, shape, dtypes, device)
    _expect_memory(name, tensor)
    return tensor.contiguous()


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def byte_strides(tensor: Tensor) -> list[int] | None:
    """Those before the last dimension, or None if the kernels cannot follow them."""
    *strides, last = tensor.stride()
    result = []
    for size, stride in zip(tensor.shape, strides, strict=False):
        if size > 1 and (stride == 0 or stride * tensor.itemsize % 16 != 0):
            return None
        result.append(stride * tensor.itemsize if size > 1 else 0)
    return result if last == 1 and tensor.data_ptr() % 16 == 0 else None


def copy_of(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def strided(name: str, tensor: Tensor) -> tuple[Tensor, list[int]]:
    """An input with its byte_strides, which are zeros if it is packed. Copies it if it must."""
    _expect_memory(name, tensor)
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor, [0] * (tensor.dim() - 1)
    if (strides := byte_strides(tensor)) is not None:
        return tensor, strides
    return strided(name, copy_of(tensor))
