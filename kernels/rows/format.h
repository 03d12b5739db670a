// What a row is: its element types, its widths, and how rows lie in a cache. Compiles as host code
// and as device code.
#pragma once

#include <stdint.h>

namespace mla {

inline constexpr int kMaxHeads = 128;
inline constexpr int kMaxQueryTokens = 8;
inline constexpr int kMaxPageTokens = 256;
inline constexpr int kMaxListedRows = 4096;  // Of one query token, in sparse attention.
inline constexpr int kMxGroupValues = 32;    // MXFP4 values that share one scale.

// FlashMLA's row has no scales apart from its data. That is 512 fp8 codes, then a float32 scale for
// each group of them, then 64 bf16 rotary values.
inline constexpr int kFlashMlaCodes = 512;
inline constexpr int kFlashMlaGroupValues = 128;
inline constexpr int kFlashMlaGroups = kFlashMlaCodes / kFlashMlaGroupValues;
inline constexpr int kFlashMlaScalesOffset = kFlashMlaCodes;
inline constexpr int kFlashMlaRotaryOffset = kFlashMlaScalesOffset + 4 * kFlashMlaGroups;

// Element types of incoming tensors. The numbers are the wire contract's.
enum class DType : int32_t { kBf16 = 1, kF16 = 2, kF32 = 3, kFp8 = 4, kMxfp4 = 5, kFlashMla = 7 };

// The element types that a cache can hold.
enum class KvFormat : int32_t { kBf16 = 1, kFp8 = 4, kMxfp4 = 5, kFlashMla = 7 };

// The element types that attention can write.
enum class OutputType : int32_t { kBf16, kF32 };

// How coarsely a kernel may round the query and the softmax weights. It may always do better.
enum class Precision : int32_t { kDefault = 0, kFp8 = 1, kMxfp4 = 2, kBf16 = 3 };
inline constexpr Precision kPrecisions[] = {Precision::kDefault, Precision::kBf16, Precision::kFp8,
                                            Precision::kMxfp4};

// Whether the query may be rounded to fewer bits than bf16 has.
constexpr bool AllowsRoundedQuery(Precision precision) {
  switch (precision) {
    case Precision::kDefault:
    case Precision::kBf16:
      return false;
    case Precision::kFp8:
    case Precision::kMxfp4:
      return true;
  }
  __builtin_unreachable();
}

constexpr DType ToDType(KvFormat format) { return static_cast<DType>(format); }

constexpr DType ToDType(OutputType type) {
  switch (type) {
    case OutputType::kBf16:
      return DType::kBf16;
    case OutputType::kF32:
      return DType::kF32;
  }
  __builtin_unreachable();
}

// Bytes of `width` elements, without their scales.
constexpr int DataBytes(DType dtype, int width) {
  switch (dtype) {
    case DType::kF32:
      return width * 4;
    case DType::kBf16:
    case DType::kF16:
      return width * 2;
    case DType::kFp8:
      return width;
    case DType::kMxfp4:
      return width / 2;
    case DType::kFlashMla:  // Of a whole row, scales and all.
      return kFlashMlaRotaryOffset + (width - kFlashMlaCodes) * 2;
  }
  __builtin_unreachable();
}

// Bytes of the scales of a row of `width` elements.
constexpr int ScaleBytes(DType dtype, int width) {
  switch (dtype) {
    case DType::kF32:
    case DType::kBf16:
    case DType::kF16:
    case DType::kFlashMla:
      return 0;
    case DType::kFp8:
      return sizeof(float);
    case DType::kMxfp4:
      return width / kMxGroupValues;  // An E8M0 byte for each group.
  }
  __builtin_unreachable();
}

// A whole row is a key, and its first columns are also the value. Both widths are multiples of 64.
struct RowShape {
  int32_t key_width;    // Also a query's.
  int32_t value_width;  // Also an output's.

  constexpr int mx_groups() const { return key_width / kMxGroupValues; }
  constexpr int query_bytes() const { return DataBytes(DType::kBf16, key_width); }
  constexpr int output_bytes(OutputType type) const {
    return DataBytes(ToDType(type), value_width);
  }

  constexpr bool operator==(const RowShape&) const = default;
};

// A cache's rows. A kernel is built for the widths and the format, and reads the rest as it runs.
//
// A *slot* is the index of a row in the cache's arrays. Slot s has its data at byte
// `s * row_stride` of one array, and its scales at byte `s * scale_stride` of another.
struct RowLayout : RowShape {
  KvFormat format;
  int32_t row_stride;    // Bytes: a multiple of 16, and at least data_bytes().
  int32_t scale_stride;  // Bytes. 0 gives every fp8 row the same scale.
  int32_t page_stride;   // Slots from one page to the next; at least page_tokens().
  int32_t page_shift;    // log2 of the tokens in a page.

  constexpr RowShape shape() const { return {key_width, value_width}; }
  constexpr int data_bytes() const { return DataBytes(ToDType(format), key_width); }
  constexpr int scale_bytes() const { return ScaleBytes(ToDType(format), key_width); }
  constexpr int row_bytes() const { return data_bytes() + scale_bytes(); }
  constexpr int page_tokens() const { return 1 << page_shift; }

  // The same rows on pages of `tokens`, a power of two, with no gap between pages.
  constexpr RowLayout Paged(int32_t tokens) const {
    return {shape(), format, row_stride, scale_stride, tokens, __builtin_ctz(tokens)};
  }

  // Whether one kernel serves both.
  constexpr bool SameRows(const RowLayout& other) const {
    return shape() == other.shape() && format == other.format;
  }

  constexpr bool operator==(const RowLayout&) const = default;
};

// DeepSeek's: 512 latent columns, then 64 rotary ones.
inline constexpr RowShape kDefaultShape = {576, 512};

// Whether there are such rows.
constexpr bool HasShape(KvFormat format, RowShape shape) {
  return format != KvFormat::kFlashMla || shape == kDefaultShape;
}

// Rows with no gaps between them, on pages of one token.
constexpr RowLayout PackedLayout(KvFormat format, RowShape shape = kDefaultShape) {
  return {shape,
          format,
          DataBytes(ToDType(format), shape.key_width),
          ScaleBytes(ToDType(format), shape.key_width),
          1,
          0};
}

// The layout table: every backend has kernels for each of these.
inline constexpr RowLayout kBf16Rows = PackedLayout(KvFormat::kBf16);
inline constexpr RowLayout kFp8Rows = PackedLayout(KvFormat::kFp8);
inline constexpr RowLayout kMxfp4Rows = PackedLayout(KvFormat::kMxfp4);
inline constexpr RowLayout kFlashMlaRows = PackedLayout(KvFormat::kFlashMla);
inline constexpr RowLayout kRowLayouts[] = {kBf16Rows, kFp8Rows, kMxfp4Rows, kFlashMlaRows};

// Room for one row of any layout.
inline constexpr int kMaxKeyWidth = [] {
  int width = 0;
  for (const RowLayout& rows : kRowLayouts) width = rows.key_width > width ? rows.key_width : width;
  return width;
}();

// The default shape's sizes, for code that knows no other. shapes.h has the rest.
inline constexpr int kRowValues = kDefaultShape.key_width;
inline constexpr int kLatentValues = kDefaultShape.value_width;
inline constexpr int kMxGroups = kDefaultShape.mx_groups();
constexpr int DataBytes(DType dtype) { return DataBytes(dtype, kDefaultShape.key_width); }
constexpr int ScaleBytes(DType dtype) { return ScaleBytes(dtype, kDefaultShape.key_width); }
constexpr int DataBytes(KvFormat format) { return DataBytes(ToDType(format)); }
constexpr int ScaleBytes(KvFormat format) { return ScaleBytes(ToDType(format)); }
constexpr int RowBytes(KvFormat format) { return DataBytes(format) + ScaleBytes(format); }

}  // namespace mla
