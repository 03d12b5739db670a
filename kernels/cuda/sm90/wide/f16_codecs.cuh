// Turns 16 bytes of codes into chunks of f16, without rounding. Times their row's scale, they are
// its values.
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
  static constexpr int kChunks = 2;
  static constexpr float kSmall = 1;

  __device__ static uint4 Widen(uint4 codes, int chunk) {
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
  static constexpr int kChunks = 4;  // One group.
  static constexpr float kSmall = 8;

  __device__ static float RowScale(int largest_scale) {
    return largest_scale == kE8m0Nan ? NAN : __int_as_float(max(largest_scale - 13, 0) << 23);
  }

  // How far the group's code for 0.5 is above f16's least normal exponent. A group 2^27 below the
  // largest gets -1, and vanishes.
  __device__ static int Exponent(int scale, int largest_scale) {
    return max(scale + (26 - largest_scale), -1);
  }

  __device__ static uint4 Widen(uint4 codes, int chunk, int exponent) {
    const uint32_t up_to_1_5 = exponent * 0x04040400u + 0x0a080400;
    const uint32_t from_2 = exponent * 0x04040404u + 0x12100e0c;
    const uint32_t words[] = {codes.x, codes.y, codes.z, codes.w};
    const uint32_t nibbles = words[chunk];
    const uint32_t magnitudes = nibbles & 0x77777777 & ~(exponent >> 31);
    const auto bytes = [&](int shift, uint32_t signs) {
      return SelectBits(0x80808080, Permute(nibbles << 4, nibbles, signs),
                        Permute(up_to_1_5, from_2, magnitudes >> shift));
    };
    const uint32_t first = bytes(0, 0x5140);
    const uint32_t second = bytes(16, 0x7362);
    return {Permute(first, 0, 0x1404), Permute(first, 0, 0x3424), Permute(second, 0, 0x1404),
            Permute(second, 0, 0x3424)};
  }
};

// Eight f16 times the low or the high half of `factors`.
__device__ inline uint4 TimesHalf(uint4 pairs, uint32_t factors, bool high) {
  const auto times = [&](uint32_t pair) { return MultiplyF16(pair, BothHalves(factors, high)); };
  return {times(pairs.x), times(pairs.y), times(pairs.z), times(pairs.w)};
}

// A row is stored in *units* of a 64th of its largest scale's power of two. That leaves the largest
// codes room for a factor below 2, and those of a group 2^21 smaller keep all their bits.
template <>
struct F16Codec<KvFormat::kFlashMla> {
  static constexpr int kChunks = 2;
  static constexpr float kSmall = 64;

  // That of a row whose scale is OfRow.
  __device__ static float Unit(float row_scale) {
    return __uint_as_float(__float_as_uint(row_scale) & 0xff800000);
  }

  class RowScales {
   public:
    __device__ explicit RowScales(uint4 bits)
        : bits_(bits),
          largest_(max(max(max(bits.x & kMagnitude, bits.y & kMagnitude),
                           max(bits.z & kMagnitude, bits.w & kMagnitude)),
                       kLeastScale)) {}

    // Whether any is no power of two.
    __device__ bool uneven() const {
      return ((bits_.x | bits_.y | bits_.z | bits_.w) & kMantissa) != 0;
    }

    // The unit, times LargestMantissa.
    __device__ float OfRow() const { return __uint_as_float(largest_ - (6 << 23)); }

    // The signs and powers of two of a half's two scales, in units, as f16.
    __device__ uint32_t Powers(int half) const {
      const auto power = [&](uint32_t bits) {
        return __uint_as_float(bits & ~kMantissa) * __uint_as_float(PerUnit());
      };
      return PackF16(power(half == 0 ? bits_.x : bits_.z), power(half == 0 ? bits_.y : bits_.w));
    }

    // Eight rotary values, in units.
    __device__ uint4 Rotary(uint4 pairs) const {
      const auto times = [&](uint32_t pair) { return MultiplyBf16ByHalf(pair, PerUnit(), true); };
      return {times(pairs.x), times(pairs.y), times(pairs.z), times(pairs.w)};
    }

    // From 1 to 2. The rotary values count as a fifth group, which has 1.
    __device__ float Mantissa(int group) const {
      return MantissaOf(group == 0   ? bits_.x
                        : group == 1 ? bits_.y
                        : group == 2 ? bits_.z
                        : group == 3 ? bits_.w
                                     : 0);
    }
    __device__ float LargestMantissa() const { return MantissaOf(largest_); }

   private:
    static constexpr uint32_t kMagnitude = 0x7fffffff;
    static constexpr uint32_t kMantissa = 0x7fffff;
    // Under a smaller one, rotary values in units could overflow the scores.
    static constexpr uint32_t kLeastScale = (127 - 54) << 23;

    __device__ static float MantissaOf(uint32_t bits) {
      return __uint_as_float((bits & kMantissa) | 127 << 23);
    }
    __device__ uint32_t PerUnit() const { return ((2 * 127u + 6) << 23) - (largest_ & ~kMantissa); }

    uint4 bits_;
    uint32_t largest_;
  };
};

}  // namespace mla::sm90::wide
