// Rows that no cache of ours holds: gfx942's fp8, which the host converts, and float16, which
// attention reads where it lies.
#pragma once

#include <cstdint>

#include "kernels/rows/format.h"

namespace mla {

// What a caller's cache holds in place of bf16 rows. With float16 rows, the queries are float16
// too. The numbers are the C interface's.
enum class ForeignCache : int32_t { kNone = 0, kF16 = 2 };

// StoreRow for a row of the default shape in E4M3 FNUZ, which has the sizes of DType::kFp8.
void StoreFnuzRow(KvFormat format, uint8_t* to_data, uint8_t* to_scales, const uint8_t* data,
                  const uint8_t* scales);

}  // namespace mla
