// Rows in other engines' formats, which the host converts to the cache's.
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

// As StoreRow would store the row's exact values, with one difference. An fp8 row's scale is the
// source's times a power of two, so that its codes are moved and not rounded a second time.
void StoreForeignRow(KvFormat format, uint8_t* to_data, uint8_t* to_scales, ForeignFormat from,
                     const uint8_t* data, const uint8_t* scales);

}  // namespace mla
