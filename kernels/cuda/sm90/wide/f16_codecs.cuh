// Turns 16 stored values into f16, without rounding. Times their row's scale, they are its values.
#pragma once

#include <stdint.h>

#include "kernels/cuda/sm90/ptx.cuh"
#include "kernels/rows/codec.h"

namespace mla::sm90::wide {

template <KvFormat kFormat>
struct F16Codec;

// Rows that are f16 already.
template <>
struct F16Codec<KvFormat::kBf16> {
  // A row whose values are all below this is unusually small.
  static constexpr float kSmall = 0x1p-6f;
};

template <>
struct F16Codec<KvFormat::kFp8> {
  using Codes = uint4;
  static constexpr float kSmall = 1;

  __device__ static uint4 Widen(Codes codes, int chunk, uint32_t /*exponent*/) {
    uint4 pairs;
    Fp8ToF16(pairs.x, pairs.y, chunk == 0 ? codes.x : codes.z);
    Fp8ToF16(pairs.z, pairs.w, chunk == 0 ? codes.y : codes.w);
    return pairs;
  }
};

// A row's scale is its largest group's over 2^13, which puts that group at the top of f16's range.
// An fp4 value has one bit of mantissa, so its f16 is one byte and then a zero byte. A byte permute
// looks up four of those at once, in a table that has the group's exponent built in.
template <>
struct F16Codec<KvFormat::kMxfp4> {
  using Codes = uint2;
  static constexpr float kSmall = 8;

  __device__ static float RowScale(int largest_scale) {
    return largest_scale == kE8m0Nan ? NAN : __int_as_float(max(largest_scale - 13, 0) << 23);
  }

  // The f16 exponent of the group's code for 0.5. A group 2^27 below the largest gets 0.
  __device__ static uint32_t Exponent(int scale, int largest_scale) {
    return max(scale - largest_scale + 27, 0);
  }

  __device__ static uint4 Widen(Codes codes, int chunk, uint32_t exponent) {
    const uint32_t up_to_1_5 = exponent == 0 ? 0 : exponent * 0x04040400 + 0x06040000;
    const uint32_t from_2 = exponent == 0 ? 0 : exponent * 0x04040404 + 0x0e0c0a08;
    const uint32_t nibbles = chunk == 0 ? codes.x : codes.y;
    const auto bytes = [&](int shift, uint32_t signs) {
      return SelectBits(0x80808080, Permute(nibbles << 4, nibbles, signs),
                        Permute(up_to_1_5, from_2, (nibbles & 0x77777777) >> shift));
    };
    const uint32_t first = bytes(0, 0x5140);
    const uint32_t second = bytes(16, 0x7362);
    return {Permute(first, 0, 0x1404), Permute(first, 0, 0x3424), Permute(second, 0, 0x1404),
            Permute(second, 0, 0x3424)};
  }
};

}  // namespace mla::sm90::wide
