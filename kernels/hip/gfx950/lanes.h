// Small things built from the primitives.
#pragma once

#include "kernels/hip/gfx950/wave.h"
#include "kernels/rows/codec.h"

namespace mla::gfx950 {

inline constexpr float kLog2OfE = 1.44269504088896340736f;
inline constexpr float kLogOf2 = 0.69314718055994530942f;
inline constexpr float kMinusInfinity = -FloatOf(kInfinityBits);
// A running maximum starts here and not at minus infinity, so that differences are never NaN.
inline constexpr float kLowest = -0x1.fffffep127f;

template <int kValue>
struct Constant {
  static constexpr int value = kValue;
};

// Calls body(Constant<i>) for i in [0, kCount), for loops whose index is a template argument.
template <int kCount, typename Body>
MLA_DEVICE void Repeat(Body body) {
  if constexpr (kCount > 0) {
    Repeat<kCount - 1>(body);
    body(Constant<kCount - 1>());
  }
}

// Calls use(i, read(i)) for i in [0, kCount), with the reads kDepth ahead. Left alone, the compiler
// puts each LDS read just before its use, and a SIMD has too few waves to hide that wait.
template <int kCount, int kDepth, typename Read, typename Use>
MLA_DEVICE void Pipeline(Read read, Use use) {
  Array<decltype(read(0)), kCount> items;
  MLA_UNROLL
  for (int i = 0; i < kCount + kDepth; ++i) {
    if (i < kCount) items[i] = read(i);
    if (i < kDepth) continue;
    KeepOrder();
    use(i - kDepth, items[i - kDepth]);
  }
}

template <typename T>
constexpr T Lesser(T a, T b) {
  return a < b ? a : b;
}

template <typename T>
constexpr T Greater(T a, T b) {
  return a > b ? a : b;
}

MLA_DEVICE int Lane() { return ThreadIndex() & (kLanes - 1); }
MLA_DEVICE int LaneRow() { return ThreadIndex() & 15; }
MLA_DEVICE int Quarter() { return Lane() >> 4; }

template <int kCount>
MLA_DEVICE Regs<2 * kCount> Join(Regs<kCount> low, Regs<kCount> high) {
  return __builtin_bit_cast(Regs<2 * kCount>, (Array<Regs<kCount>, 2>{low, high}));
}

// The low (0) or high (1) half of `regs`.
template <int kCount>
MLA_DEVICE Regs<kCount / 2> Half(Regs<kCount> regs, int half) {
  return __builtin_bit_cast(Array<Regs<kCount / 2>, 2>, regs)[half];
}

template <int kCount>
MLA_DEVICE Floats<2 * kCount> Bf16ToFloats(Regs<kCount> pairs) {
  Floats<2 * kCount> values;
  MLA_UNROLL
  for (int i = 0; i < kCount; ++i) {
    values[2 * i] = FloatOf(pairs[i] << 16);
    values[2 * i + 1] = FloatOf(pairs[i] & 0xffff0000);
  }
  return values;
}

MLA_DEVICE uint32_t FloatsToFp8(Floats<4> values) {
  return PackFp8<true>(values[2], values[3], PackFp8<false>(values[0], values[1], 0));
}

MLA_DEVICE Regs<2> FloatsToBf16(Floats<4> values) {
  return {PackBf16(values[0], values[1]), PackBf16(values[2], values[3])};
}

MLA_DEVICE float Abs(float value) { return __builtin_fabsf(value); }

// The value of the lane whose index differs by the bits of `mask`.
template <typename T>
MLA_DEVICE T FromPartner(T value, int mask) {
  return __builtin_bit_cast(T, Shuffle(__builtin_bit_cast(uint32_t, value), 4 * (Lane() ^ mask)));
}

// Combines the four quarters' values of each row; all four get the same result.
template <typename T, typename Combine>
MLA_DEVICE T AcrossQuarters(T value, Combine combine) {
  uint32_t bits = __builtin_bit_cast(uint32_t, value);
  auto pair = __builtin_bit_cast(Array<T, 2>, Swap<16>(bits, bits));
  bits = __builtin_bit_cast(uint32_t, combine(pair[0], pair[1]));
  pair = __builtin_bit_cast(Array<T, 2>, Swap<32>(bits, bits));
  return combine(pair[0], pair[1]);
}

}  // namespace mla::gfx950
