// Rows in other engines' formats: those that the host converts to the cache's, and those that
// attention reads where they lie.
#pragma once

#include <cstdint>

#include "kernels/rows/format.h"

namespace mla {

// The numbers are the wire contract's.
enum class ForeignFormat : int32_t { kFnuz = 6, kFlashMla = 7 };

// Both are defined for rows of this shape alone.
inline constexpr RowShape kForeignShape = kDefaultShape;
inline constexpr int kFlashMlaGroupValues = 128;  // Latent values that share one float32 scale.

constexpr int DataBytes(ForeignFormat format) {
  const auto [width, latent] = kForeignShape;
  switch (format) {
    case ForeignFormat::kFnuz:
      return width;
    case ForeignFormat::kFlashMla:  // fp8 latent values, their scales, and bf16 rotary values.
      return latent + latent / kFlashMlaGroupValues * 4 + (width - latent) * 2;
  }
  __builtin_unreachable();
}

constexpr int ScaleBytes(ForeignFormat format) {
  switch (format) {
    case ForeignFormat::kFnuz:
      return sizeof(float);
    case ForeignFormat::kFlashMla:
      return 0;
  }
  __builtin_unreachable();
}

// What a caller's cache holds in place of bf16 rows. With float16 rows, the queries are float16
// too. The numbers are the C interface's.
enum class ForeignCache : int32_t { kNone = 0, kF16 = 2, kFlashMla = 7 };

// As StoreRow would store the row's exact values, with one difference. An fp8 row's scale is the
// source's times a power of two, so that its codes are moved and not rounded a second time.
void StoreForeignRow(KvFormat format, uint8_t* to_data, uint8_t* to_scales, ForeignFormat from,
                     const uint8_t* data, const uint8_t* scales);

}  // namespace mla
