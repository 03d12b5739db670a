// Rows in other engines' formats, which the host converts to the cache's.
#pragma once

#include <cstdint>

#include "kernels/rows/format.h"

namespace mla {

// The numbers are the wire contract's.
enum class ForeignFormat : int32_t { kFnuz = 6, kFlashMla = 7 };

constexpr int DataBytes(ForeignFormat format) {
  return format == ForeignFormat::kFnuz ? kRowValues : 656;
}
constexpr int ScaleBytes(ForeignFormat format) { return format == ForeignFormat::kFnuz ? 4 : 0; }

// As StoreRow would store the row's exact values, with one difference. An fp8 row's scale is the
// source's times a power of two, so that its codes are moved and not rounded a second time.
void StoreForeignRow(KvFormat format, uint8_t* to_data, uint8_t* to_scales, ForeignFormat from,
                     const uint8_t* data, const uint8_t* scales);

}  // namespace mla
