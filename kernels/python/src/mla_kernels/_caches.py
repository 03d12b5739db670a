"""Reads the format and the layout of a cache from its tensor."""

import torch
from torch import Tensor

from . import _library
from ._tensors import FLOAT32, expect, shape_of

VALUE_WIDTHS = {576: 512, 512: 512, 320: 256}  # By row width.
INDEX_WIDTH = 128
FLASHMLA_BYTES = 656  # Of a row of 576.
BYTE_DTYPES = (torch.float8_e4m3fn, torch.uint8, torch.int8)
_MX_GROUP = 32

# By a cache's dtype and last dimension, its format and its row width.
_FORMATS = {
    (dtype, row // packing): (kv_format, row)
    for row in VALUE_WIDTHS
    for dtype, packing, kv_format in (
        (torch.bfloat16, 1, _library.KV_BF16),
        (torch.float16, 1, _library.KV_F16),
        (torch.float8_e4m3fn, 1, _library.KV_FP8),
        (torch.uint8, 1, _library.KV_FP8),
        (torch.uint8, 2, _library.KV_MXFP4),
    )
} | {(dtype, FLASHMLA_BYTES): (_library.KV_FLASHMLA, 576) for dtype in BYTE_DTYPES}


def _pitch(tensor: Tensor, pages: int, page_tokens: int) -> tuple[int, int]:
    """The strides of pages and of rows. That of a dimension of size 1 means nothing in PyTorch."""
    page, row = tensor.stride()[:2]
    if page_tokens == 1:
        row = page if pages > 1 else tensor.shape[2:].numel()
    return page if pages > 1 else page_tokens * row, row


def cache_layout(cache: Tensor) -> tuple[int, int, int, int, int, int]:
    """Its format, pages, page tokens, page stride in rows, row stride in bytes, and row width."""
    pages, page_tokens, width = shape_of("cache", cache, "pages", "page tokens", "width")
    known = _FORMATS.get((cache.dtype, int(width)))
    if known is None:
        raise TypeError(
            f"cache has rows of {width} x {cache.dtype}, expected 576 x bfloat16, float16, "
            "float8_e4m3fn or uint8, 288 x uint8 for MXFP4, or FlashMLA's 656 bytes; "
            "or rows of 512 or 320"
        )
    kv_format, row_width = known
    page, row = _pitch(cache, pages, page_tokens)
    if cache.stride(2) != 1 or row < width or page < page_tokens * row or page % row != 0:
        raise ValueError(
            f"cache has strides {cache.stride()}, expected rows without gaps inside them, "
            "and pages a whole number of rows apart"
        )
    return kv_format, pages, page_tokens, page // row, row * cache.itemsize, row_width


def scale_stride(cache: Tensor, kv_format: int, page_stride: int, scales: Tensor | None) -> int:
    """Checks a cache's scales, and gives the bytes from one row's to the next."""
    if (scales is None) == (kv_format in (_library.KV_FP8, _library.KV_MXFP4)):
        raise ValueError("cache_scales must be given for an fp8 or MXFP4 cache, and for no other")
    if scales is None:
        return 0
    pages, page_tokens, row_bytes = cache.shape
    if kv_format == _library.KV_FP8:
        shared = isinstance(scales, Tensor) and scales.numel() == 1 and scales.dim() < 2
        shape = scales.shape if shared else (pages, page_tokens)
        expect("cache_scales", scales, shape, FLOAT32, cache.device)
        if shared:
            return 0
    else:
        shape = (pages, page_tokens, 2 * row_bytes // _MX_GROUP)
        expect("cache_scales", scales, shape, (torch.uint8,), cache.device)
    page, row = _pitch(scales, pages, page_tokens)
    if row == 0 or page != page_stride * row or scales.stride()[2:] not in ((), (1,)):
        raise ValueError(
            f"cache_scales has strides {scales.stride()}, "
            f"expected pages {page_stride} rows apart, as the cache's are"
        )
    return int(row * scales.itemsize)


def _page_bytes(name: str, tensor: Tensor) -> int:
    """From one page to the next, or 0 if there is only one."""
    if not tensor[:1].is_contiguous() or (len(tensor) > 1 and tensor.stride(0) == 0):
        raise ValueError(f"{name} has strides {tensor.stride()}, expected no gaps inside a page")
    return int(tensor.stride(0) * tensor.itemsize) if len(tensor) > 1 else 0


def key_layout(
    keys: Tensor, scales: Tensor | None, name: str, scales_name: str
) -> tuple[int, int, int, int]:
    """For index keys and then for their scales, the address and the bytes between pages."""
    pages, page_tokens, _ = keys.shape
    width = INDEX_WIDTH + 4 if scales is None else INDEX_WIDTH
    expect(name, keys, (pages, page_tokens, width), (torch.uint8, torch.float8_e4m3fn), keys.device)
    start, page_bytes = keys.data_ptr(), _page_bytes(name, keys)
    if scales is None:
        return start, page_bytes, start + page_tokens * INDEX_WIDTH, page_bytes
    expect(scales_name, scales, (pages, page_tokens), FLOAT32, keys.device)
    return start, page_bytes, scales.data_ptr(), _page_bytes(scales_name, scales)
