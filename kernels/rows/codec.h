// Scalar conversions and scale rules. Every backend's row writer is built from these, which is why
// all of them store the same bytes. Compiles as host code and as device code.
#pragma once

#include <stdint.h>

#include "kernels/rows/format.h"

namespace mla {

constexpr uint32_t BitsOf(float value) { return __builtin_bit_cast(uint32_t, value); }
constexpr float FloatOf(uint32_t bits) { return __builtin_bit_cast(float, bits); }

inline constexpr uint32_t kInfinityBits = 0x7f800000;
inline constexpr uint32_t kNanBits = 0x7fc00000;
inline constexpr float kFp8Max = 448.0f;
inline constexpr uint8_t kFp8Nan = 0x7f;
inline constexpr uint8_t kE8m0Nan = 0xff;

// Orders as the magnitudes do; infinity and NaN come last, from kInfinityBits on.
constexpr uint32_t MagnitudeBits(float value) { return BitsOf(value) & 0x7fffffff; }

constexpr float Bf16ToFloat(uint16_t code) { return FloatOf(uint32_t{code} << 16); }

// To nearest even. Every NaN becomes 0x7fc0.
constexpr uint16_t FloatToBf16(float value) {
  const uint32_t bits = BitsOf(value);
  const uint32_t rounded = bits + 0x7fff + ((bits >> 16) & 1);
  return static_cast<uint16_t>((MagnitudeBits(value) > kInfinityBits ? kNanBits : rounded) >> 16);
}

// The finite magnitude `code` of a small float format with the given mantissa width and bias.
template <int kMantissaBits, int kBias>
constexpr float WidenMagnitude(uint32_t code) {
  constexpr float kSubnormalStep = FloatOf(uint32_t{128 - kBias - kMantissaBits} << 23);
  return code < (1u << kMantissaBits)
             ? static_cast<float>(code) * kSubnormalStep
             : FloatOf((code << (23 - kMantissaBits)) + (uint32_t{127 - kBias} << 23));
}

// The inverse, to nearest even, saturating at `kMaxCode`.
template <int kMantissaBits, int kBias, uint32_t kMaxCode>
constexpr uint32_t NarrowMagnitude(uint32_t bits) {
  constexpr int kDropped = 23 - kMantissaBits;
  if (bits < (uint32_t{128 - kBias} << 23)) {
    // A float whose last place is the format's subnormal step: adding it does the rounding.
    constexpr uint32_t kAnchor = uint32_t{128 - kBias + kDropped} << 23;
    return BitsOf(FloatOf(bits) + FloatOf(kAnchor)) - kAnchor;
  }
  const uint32_t rounded = bits + ((1u << (kDropped - 1)) - 1) + ((bits >> kDropped) & 1);
  const uint32_t code = (rounded >> kDropped) - (uint32_t{127 - kBias} << kMantissaBits);
  return code < kMaxCode ? code : kMaxCode;
}

constexpr float F16ToFloat(uint16_t code) {
  const uint32_t magnitude = code & 0x7fffu;
  const uint32_t bits = magnitude >= 0x7c00 ? kInfinityBits | (magnitude << 13)
                                            : BitsOf(WidenMagnitude<10, 15>(magnitude));
  return FloatOf(bits | (uint32_t{code} & 0x8000) << 16);
}

constexpr float Fp8ToFloat(uint8_t code) {
  const uint32_t magnitude = code & 0x7fu;
  const uint32_t bits = magnitude == kFp8Nan ? kNanBits : BitsOf(WidenMagnitude<3, 7>(magnitude));
  return FloatOf(bits | (uint32_t{code} & 0x80) << 24);
}

// Finite values saturate at 448. E4M3 has no infinity, so that becomes NaN.
constexpr uint8_t FloatToFp8(float value) {
  const uint32_t magnitude = MagnitudeBits(value);
  if (magnitude >= kInfinityBits) return kFp8Nan;
  return static_cast<uint8_t>(NarrowMagnitude<3, 7, 0x7e>(magnitude) | (BitsOf(value) >> 31) << 7);
}

// Reads the low four bits of `code`.
constexpr float Fp4ToFloat(uint32_t code) {
  return FloatOf(BitsOf(WidenMagnitude<1, 1>(code & 7)) | (code & 8) << 28);
}

// Saturates at 6. `value` must be finite.
constexpr uint8_t FloatToFp4(float value) {
  return static_cast<uint8_t>(NarrowMagnitude<1, 1, 7>(MagnitudeBits(value)) | (BitsOf(value) >> 31)
                                                                                   << 3);
}

constexpr float E8m0ToFloat(uint8_t code) {
  return FloatOf(code == kE8m0Nan ? kNanBits : code == 0 ? 0x00400000 : uint32_t{code} << 23);
}

// What one value contributes to the `largest` of Fp8Scale: infinities and NaNs are left out.
constexpr uint32_t FiniteMagnitudeBits(float value) {
  return MagnitudeBits(value) < kInfinityBits ? MagnitudeBits(value) : 0;
}

// The scale of an fp8 row whose FiniteMagnitudeBits peak at `largest`. Never below 2^-126.
constexpr float Fp8Scale(uint32_t largest) {
  const float scale = FloatOf(largest) / kFp8Max;
  return scale > 0x1p-126f ? scale : 0x1p-126f;
}

// The same for values that were fp8 codes under `source_scale`, if that is a normal number. It is
// the least power of two times that scale under which nothing clips, so that the codes are moved
// and not rounded a second time.
constexpr float Fp8Scale(uint32_t largest, float source_scale) {
  constexpr uint32_t kMantissa = 0x7fffff;
  const float least = Fp8Scale(largest);
  if (FiniteMagnitudeBits(source_scale) <= kMantissa) return least;
  const float scale = FloatOf((BitsOf(least) & ~kMantissa) | (BitsOf(source_scale) & kMantissa));
  // `least` has been rounded twice, so a code of 448 may seem to need a little more than its own.
  constexpr float kSlack = 1 + 0x1p-20f;
  if (scale * kSlack < least) return 2 * scale;
  return scale / 2 * kSlack >= least ? scale / 2 : scale;
}

// The `source_scale` for a group of a FlashMLA row. New codes get a power of two: FlashMLA rounds
// any other scale, and our sm90 kernel takes longer over it.
constexpr float GroupSourceScale(float source_scale) {
  return source_scale == 0 ? 1 : source_scale;
}

constexpr uint8_t QuantiseFp8(float value, float scale) { return FloatToFp8(value / scale); }

// The scale of an MXFP4 group whose MagnitudeBits peak at `largest`: floor(log2) - 2, and one more
// from a significand of 1.75. E2M1 has no NaN, so a non-finite value makes the whole group NaN.
constexpr uint8_t MxScale(uint32_t largest) {
  if (largest >= kInfinityBits) return kE8m0Nan;
  const uint32_t exponent = (largest + 0x200000) >> 23;
  return static_cast<uint8_t>(exponent > 2 ? exponent - 2 : 0);
}

// `scale` comes from MxScale.
constexpr uint8_t QuantiseFp4(float value, uint8_t scale) {
  return scale == kE8m0Nan ? 0 : FloatToFp4(value * FloatOf((254u - scale) << 23));
}

// Little-endian loads with no alignment requirement.
constexpr uint16_t LoadU16(const uint8_t* bytes) {
  return static_cast<uint16_t>(bytes[0] | bytes[1] << 8);
}
constexpr float LoadF32(const uint8_t* bytes) {
  return FloatOf(LoadU16(bytes) | uint32_t{LoadU16(bytes + 2)} << 16);
}

// Value `column` of a row of any type, with its scale applied.
constexpr float RowValue(DType dtype, const uint8_t* data, const uint8_t* scales, int column) {
  switch (dtype) {
    case DType::kBf16:
      return Bf16ToFloat(LoadU16(data + 2 * column));
    case DType::kF16:
      return F16ToFloat(LoadU16(data + 2 * column));
    case DType::kF32:
      return LoadF32(data + 4 * column);
    case DType::kFp8:
      return Fp8ToFloat(data[column]) * LoadF32(scales);
    case DType::kMxfp4:
      return Fp4ToFloat(data[column / 2] >> (column % 2 * 4)) *
             E8m0ToFloat(scales[column / kMxGroupValues]);
    case DType::kFlashMla:
      if (column >= kFlashMlaCodes) {
        return Bf16ToFloat(LoadU16(data + kFlashMlaRotaryOffset + 2 * (column - kFlashMlaCodes)));
      }
      return Fp8ToFloat(data[column]) *
             LoadF32(data + kFlashMlaScalesOffset + 4 * (column / kFlashMlaGroupValues));
  }
  __builtin_unreachable();
}

// The largest finite magnitude among the four scales of a FlashMLA row.
constexpr float LargestGroupScale(const uint8_t* scales) {
  uint32_t largest = 0;
  for (int group = 0; group < kFlashMlaGroups; ++group) {
    const uint32_t own = FiniteMagnitudeBits(LoadF32(scales + 4 * group));
    largest = own > largest ? own : largest;
  }
  return FloatOf(largest);
}

// A row's `source_scale`, for Fp8Scale: 0 unless it has fp8 codes.
constexpr float SourceScale(DType dtype, const uint8_t* data, const uint8_t* scales) {
  if (dtype == DType::kFlashMla) return LargestGroupScale(data + kFlashMlaScalesOffset);
  return dtype == DType::kFp8 ? LoadF32(scales) : 0;
}

}  // namespace mla
