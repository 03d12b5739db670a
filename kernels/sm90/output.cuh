// The order of an output's columns in the value warps' registers, which partials keep.
//
// Eight lanes share each *span* of 32 columns, four values a lane. A partial stores those four
// together; which columns they are follows from how ldmatrix deals out the format's elements.
#pragma once

#include <stdint.h>

#include "kernels/format.h"
#include "kernels/sm90/ptx.cuh"

namespace mla::sm90 {

inline constexpr int kSpanColumns = 32;
inline constexpr int kSpanLanes = 8;
inline constexpr float kLog2E = 1.4426950408889634f;
inline constexpr float kLn2 = 0.6931471805599453f;
// Stands in for minus infinity as a running maximum, so that differences are never NaN.
inline constexpr float kLowestScore = -3.4028234e38f;

// Rounds the values of the span's lane `lane` and stores them in their true columns.
template <KvFormat kFormat>
__device__ inline void StoreOutput(uint16_t* span, int lane, float4 values) {
  const uint32_t first = PackBf16(values.x, values.y);
  const uint32_t second = PackBf16(values.z, values.w);
  if constexpr (kFormat == KvFormat::kBf16) {
    span[lane] = first;
    span[lane + 8] = first >> 16;
    span[lane + 16] = second;
    span[lane + 24] = second >> 16;
  } else if constexpr (kFormat == KvFormat::kFp8) {
    reinterpret_cast<uint32_t*>(span)[lane] = first;
    reinterpret_cast<uint32_t*>(span)[lane + 8] = second;
  } else {
    reinterpret_cast<uint2*>(span)[lane] = {first, second};
  }
}

}  // namespace mla::sm90
