"""Between the caller's numpy or torch tensors and the bytes on the wire."""

import math
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import ml_dtypes
import numpy as np
import numpy.typing as npt

from .contract import ENUMS
from .errors import InvalidRequest

ROW_VALUES = 576
LATENT_VALUES = 512
# By the width of a server's rows, that of their values and so of its outputs.
VALUE_WIDTHS = {ROW_VALUES: LATENT_VALUES, 512: 512, 320: 256}
INDEX_WIDTH = 128  # Of an index key, and of each head of an index query.
BF16 = np.dtype(ml_dtypes.bfloat16)

Array = npt.NDArray[Any]
Lines = slice | Array  # Which lines of a tensor. A slice takes them without a copy.
Tensor = TypeVar("Tensor")  # A numpy array or a torch tensor.
Format = Literal["bf16", "fp8", "mxfp4", "fp8_fnuz", "flashmla"]


class Layout(NamedTuple):
    """How a format holds 576 values."""

    dtype: int
    element: np.dtype[Any]
    width: int
    scale: np.dtype[Any] | None = None
    scale_width: int = 0

    def of_width(self, row_width: int) -> "Layout":
        """The same for rows of another width. Other engines' formats have only the one."""
        if row_width == ROW_VALUES or self.dtype in _FOREIGN:
            return self
        scale_width = row_width // 32 if self.scale == _U8 else self.scale_width
        return self._replace(width=self.width * row_width // ROW_VALUES, scale_width=scale_width)


_U8, _F32 = np.dtype(np.uint8), np.dtype(np.float32)
_E4M3, _FNUZ = np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e4m3fnuz)
LAYOUTS: dict[Format, Layout] = {
    "bf16": Layout(ENUMS["DTYPE_BF16"], BF16, ROW_VALUES),
    "fp8": Layout(ENUMS["DTYPE_FP8_E4M3"], _E4M3, ROW_VALUES, _F32, 1),
    "fp8_fnuz": Layout(ENUMS["DTYPE_FP8_E4M3_FNUZ"], _FNUZ, ROW_VALUES, _F32, 1),
    "mxfp4": Layout(ENUMS["DTYPE_MXFP4"], _U8, ROW_VALUES // 2, _U8, 18),
    "flashmla": Layout(ENUMS["DTYPE_FLASHMLA_FP8"], _U8, 656),
}
_FOREIGN = (LAYOUTS["fp8_fnuz"].dtype, LAYOUTS["flashmla"].dtype)
_FLOATS = {BF16: "BF16", np.dtype(np.float16): "F16", _F32: "F32", np.dtype(np.float64): "F32"}
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


@dataclass(frozen=True, eq=False)
class Encoded(Generic[Tensor]):
    """Rows or queries that are already in one of the formats. The last axis of `data` holds:

    bf16: 576 bfloat16.
    fp8: 576 codes, as uint8 or that float8; `scales` has a float for each row, or one.
    mxfp4: 288 uint8; `scales` has 18 uint8 (E8M0) for each row.
    fp8_fnuz: as fp8.
    flashmla: 656 uint8.

    For a server of another row width, the first three and their scales are narrower in proportion.
    Rows that were read from layers with index keys have those too, and a write takes them along.
    """

    format: Format
    data: Tensor
    scales: Any = None
    index_keys: "Encoded[Any] | None" = None

    def to_float32(self) -> Array:
        """The values that the codes stand for, as numpy (..., row width)."""
        row_width = row_width_of(self, (*VALUE_WIDTHS, INDEX_WIDTH))
        packed = pack("rows", self, row_width)
        data = packed.data.view(LAYOUTS[self.format].element)
        if self.format == "mxfp4":
            values = _E2M1[np.stack([data & 15, data >> 4], axis=-1)]
            values = values.reshape(-1, row_width // 32, 32)
            exponents = packed.scales[..., None].astype(np.int32)
            with np.errstate(over="ignore"):
                values = np.where(exponents == 255, np.nan, np.ldexp(values, exponents - 127))
        elif self.format == "flashmla":
            codes, scales, rotary = (part.copy() for part in np.split(data, [512, 528], axis=1))
            latent = codes.view(_E4M3).astype(_F32) * scales.view(_F32).repeat(128, axis=1)
            values = np.concatenate([latent, rotary.view(BF16).astype(_F32)], axis=1)
        else:
            values = data.astype(_F32) * (packed.scales.view(_F32) if packed.scales.size else 1)
        return np.asarray(values, _F32).reshape(*packed.shape, row_width)


@dataclass(eq=False, slots=True)
class Packed:
    """A tensor as it travels: `data` and `scales` are uint8, with a line for each row or head."""

    dtype: int
    shape: tuple[int, ...]  # The caller's, without the last axis.
    data: Array
    scales: Array

    def __len__(self) -> int:
        return len(self.data)

    @property
    def line_bytes(self) -> int:
        return int(self.data.shape[1] + self.scales.shape[1])

    def take(self, lines: Lines, group: int = 1) -> "Packed":
        """With `group`, each of `lines` stands for that many in a row."""
        if group > 1 and isinstance(lines, slice):
            lines = slice(lines.start * group, lines.stop * group)
        elif group > 1:
            lines = np.add.outer(np.asarray(lines) * group, np.arange(group)).reshape(-1)
        data = self.data[lines]
        return Packed(self.dtype, (len(data),), data, self.scales[lines])

    def unflattened(self) -> tuple[Array, Array]:
        """Views of `data` and `scales` with the caller's leading axes."""
        data, scales = (it.reshape(*self.shape, it.shape[1]) for it in (self.data, self.scales))
        return data, scales


def as_lines(numbers: list[int]) -> Lines:
    first, end = numbers[0], numbers[0] + len(numbers)
    return slice(first, end) if numbers == list(range(first, end)) else np.array(numbers)


def format_of(dtype: int) -> Format:
    return next(name for name, layout in LAYOUTS.items() if layout.dtype == dtype)


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")  # A caller with such a tensor has imported it.
    return torch is not None and isinstance(value, torch.Tensor)


def any_on_device(*values: Any) -> bool:
    """Whether any is, or holds, a torch tensor outside host memory."""
    for value in values:
        if isinstance(value, Encoded):
            if any_on_device(value.data, value.scales, value.index_keys):
                return True
        elif value is not None and is_torch(value) and not value.is_cpu:
            return True
    return False


def to_numpy(name: str, value: Any) -> Array:
    if is_torch(value):
        torch = sys.modules["torch"]
        value = value.detach().cpu()
        extra = getattr(ml_dtypes, str(value.dtype).removeprefix("torch."), None)
        if extra is None:
            return np.asarray(value.numpy())
        bits = torch.int16 if value.element_size() == 2 else torch.uint8
        return np.asarray(value.view(bits).numpy().view(extra))
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise InvalidRequest(f"{name} is not a tensor: {error}") from None
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def to_integers(name: str, value: Any) -> Array:
    array = to_numpy(name, value)
    if array.size == 0:  # numpy takes an empty list for floats.
        return array.astype(np.int64)
    if array.dtype.kind not in "iu":
        raise InvalidRequest(f"{name} has dtype {array.dtype}, expected integers")
    return array


def like(example: Any, array: Array, dtype: npt.DTypeLike | None = None) -> Any:
    """`array` with the kind of tensor and the device of `example`, and by default its dtype."""
    if not is_torch(example):
        return array.astype(np.asarray(example).dtype if dtype is None else dtype, copy=False)
    torch = sys.modules["torch"]
    is_bf16 = array.dtype == BF16
    tensor = torch.from_numpy(array.view(np.int16) if is_bf16 else array)
    wanted = example.dtype if dtype is None else getattr(torch, np.dtype(dtype).name)
    # In two steps, so that a GPU does the conversion and the host makes no second copy.
    return (tensor.view(torch.bfloat16) if is_bf16 else tensor).to(example.device).to(wanted)


def _lines(array: Array, width: int) -> Array:
    return np.ascontiguousarray(array).reshape(-1, width).view(_U8)


def _packed(name: str, dtype: int, data: Array, width: int, scales: Array | None = None) -> Packed:
    if data.shape[-1:] != (width,):
        raise InvalidRequest(f"{name} has shape {data.shape}, expected a last axis of {width}")
    lines = _lines(data, width)
    scales = np.empty((len(lines), 0), _U8) if scales is None else scales
    return Packed(dtype, data.shape[:-1], lines, scales)


def pack_positions(positions: Array) -> Packed:
    return _packed("listed_rows", ENUMS["DTYPE_I32"], positions.astype(np.int32).reshape(-1, 1), 1)


def pack_weights(name: str, value: Any, shape: tuple[int, ...]) -> Packed:
    array = to_numpy(name, value)
    if array.shape != shape or array.dtype not in _FLOATS:
        raise InvalidRequest(f"{name} is {array.dtype} {array.shape}, expected floats {shape}")
    return _packed(name, ENUMS["DTYPE_F32"], array.astype(_F32, copy=False)[..., None], 1)


def row_width_of(value: Any, widths: Iterable[int] = VALUE_WIDTHS) -> int:
    """For a tensor that no server gives a width: the one that its last axis suggests."""
    encoded = isinstance(value, Encoded)
    layout = LAYOUTS.get(value.format if encoded else "bf16", LAYOUTS["bf16"])
    last = to_numpy("the tensor", value.data if encoded else value).shape[-1:]
    return next((it for it in widths if (layout.of_width(it).width,) == last), ROW_VALUES)


def pack(name: str, value: Any, row_width: int) -> Packed:
    if isinstance(value, Encoded):
        return _pack_encoded(name, value, row_width)
    array = to_numpy(name, value)
    if (wire := _FLOATS.get(array.dtype)) is None:
        expected = f"{', '.join(map(str, _FLOATS))}, or codes and their scales in an Encoded"
        raise InvalidRequest(f"{name} has dtype {array.dtype}, expected {expected}")
    if array.dtype == np.float64:
        array = array.astype(_F32)
    return _packed(name, ENUMS[f"DTYPE_{wire}"], array, row_width)


def _pack_encoded(name: str, value: Encoded[Any], row_width: int) -> Packed:
    if (layout := LAYOUTS.get(value.format)) is None:
        raise InvalidRequest(f"{name}.format is {value.format!r}, expected {', '.join(LAYOUTS)}")
    if layout.dtype in _FOREIGN and row_width != ROW_VALUES:
        raise InvalidRequest(
            f"{name}.format is {value.format!r}, which is not for rows of {row_width}"
        )
    layout = layout.of_width(row_width)
    data = to_numpy(f"{name}.data", value.data)
    if data.dtype != layout.element and (data.dtype != _U8 or layout.element.itemsize != 1):
        raise InvalidRequest(f"{name}.data has dtype {data.dtype}, expected {layout.element}")
    if (value.scales is None) != (layout.scale is None):
        has = "no scales" if layout.scale is None else "scales"
        raise InvalidRequest(f"{name}.scales does not suit {value.format}, which has {has}")
    if layout.scale is None:
        return _packed(f"{name}.data", layout.dtype, data, layout.width)

    scales = to_numpy(f"{name}.scales", value.scales)
    shape = (*data.shape[:-1], layout.scale_width)
    if layout.scale == _F32 and (scales.dtype in _FLOATS or isinstance(value.scales, int)):
        scales = scales.astype(_F32)
        if scales.size == 1 or scales.shape == shape[:-1]:
            scales = np.broadcast_to(
                scales.item() if scales.size == 1 else scales[..., None], shape
            )
            scales = scales.astype(_F32)
    elif scales.dtype.name == "float8_e8m0fnu":
        scales = scales.view(_U8)
    if (scales.dtype, scales.shape) != (layout.scale, shape):
        raise InvalidRequest(
            f"{name}.scales is {scales.dtype} {scales.shape}, expected {layout.scale} {shape}"
        )
    lines = _lines(scales, layout.scale_width)
    return _packed(f"{name}.data", layout.dtype, data, layout.width, lines)


def empty_rows(kv_format: Format, row_width: int, *shape: int) -> Packed:
    layout, count = LAYOUTS[kv_format].of_width(row_width), math.prod(shape)
    scale_bytes = 0 if layout.scale is None else layout.scale.itemsize * layout.scale_width
    data = np.empty((count, layout.width * layout.element.itemsize), _U8)
    return Packed(layout.dtype, shape, data, np.empty((count, scale_bytes), _U8))


def unpack(rows: Packed, keys: Packed | None = None) -> Encoded[Array]:
    name = format_of(rows.dtype)
    layout, (data, scales) = LAYOUTS[name], rows.unflattened()
    return Encoded(
        name,
        data.view(layout.element),
        None if layout.scale is None else scales.view(layout.scale),
        None if keys is None else unpack(keys),
    )
