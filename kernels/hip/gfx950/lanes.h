// Small things built from the primitives.
#pragma once

#include "kernels/hip/gfx950/wave.h"
#include "kernels/portable/block.h"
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

// A *pipeline* calls use(i, widen(i, read(i))) for i in [0, kCount), with the reads kDepth ahead
// and the widening kLead. Left alone, the compiler puts each just before its use, and a SIMD has no
// other wave to hide that wait. It is started apart, so that other work can go between.
template <int kDepth, typename Read>
MLA_DEVICE auto StartPipeline(Read read) {
  Array<decltype(read(0)), kDepth> first;
  MLA_UNROLL
  for (int i = 0; i < kDepth; ++i) first[i] = read(i);
  KeepOrder();
  return first;
}

template <int kCount, int kLead, typename Item, int kDepth, typename Read, typename Widen,
          typename Use>
MLA_DEVICE void RunPipeline(Array<Item, kDepth> first, Read read, Widen widen, Use use) {
  Array<Item, kCount> items;
  Array<decltype(widen(0, first[0])), kCount> operands;
  MLA_UNROLL
  for (int i = 0; i < kDepth; ++i) items[i] = first[i];
  MLA_UNROLL
  for (int i = 0; i < kLead; ++i) operands[i] = widen(i, items[i]);
  KeepOrder();
  MLA_UNROLL
  for (int i = 0; i < kCount; ++i) {
    if (i + kDepth < kCount) items[i + kDepth] = read(i + kDepth);
    if (i + kLead < kCount) operands[i + kLead] = widen(i + kLead, items[i + kLead]);
    use(i, operands[i]);
  }
}

// Deals kCount tasks evenly to kTurns turns, and calls task(i) for those of `turn`.
template <int kCount, int kTurns, typename Task>
MLA_DEVICE void Share(int turn, Task task) {
  MLA_UNROLL
  for (int i = 0; i < kCount; ++i) {
    if ((2 * i + 1) * kTurns / portable::Max(2 * kCount, 1) == turn) task(i);
  }
}

MLA_DEVICE int Lane() { return ThreadIndex() & (kLanes - 1); }

// The lane's place in a matrix instruction. What derives from one is computed no sooner than it was
// made, so each part of a kernel makes its own, and holds no register during the others.
struct Place {
  MLA_DEVICE Place() : lane(Opaque(ThreadIndex()) & (kLanes - 1)), r(lane & 15), g(lane >> 4) {}

  int lane;
  int r;
  int g;
};

template <typename T, int kCount>
MLA_DEVICE Array<T, 2 * kCount> Join(Array<T, kCount> low, Array<T, kCount> high) {
  using Both = Array<T, 2 * kCount>;
  return __builtin_bit_cast(Both, (Array<Array<T, kCount>, 2>{low, high}));
}

// The low (0) or high (1) half of `items`.
template <typename T, int kCount>
MLA_DEVICE Array<T, kCount / 2> Half(Array<T, kCount> items, int half) {
  using Halves = Array<Array<T, kCount / 2>, 2>;
  return __builtin_bit_cast(Halves, items)[half];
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

MLA_DEVICE Quad ToQuad(Floats<4> values) { return __builtin_bit_cast(Quad, values); }
MLA_DEVICE Floats<4> ToFloats(Quad values) { return __builtin_bit_cast(Floats<4>, values); }

MLA_DEVICE uint32_t FloatsToFp8(Floats<4> values) {
  return PackFp8<true>(values[2], values[3],
                       PackFp8<false>(values[0], values[1], BitsOf(values[0])));
}

MLA_DEVICE Regs<2> FloatsToBf16(Floats<4> values) {
  return {PackBf16(values[0], values[1]), PackBf16(values[2], values[3])};
}

// Adds the magnitudes of each row of an A operand to its sum, which lies as in a product.
MLA_DEVICE Floats<4> AddF16Sizes(Regs<4> values, Floats<4> sizes) {
  const auto ones = static_cast<uint32_t>(Opaque(0x3c003c00));
  MLA_UNROLL
  for (int i = 0; i < 4; ++i) values[i] &= 0x7fff7fff;
  return MfmaF16(values, {ones, ones, ones, ones}, sizes);
}

MLA_DEVICE uint32_t Reversed(uint32_t bits) {
  bits = __builtin_bswap32(bits);
  bits = (bits & 0x0f0f0f0f) << 4 | (bits >> 4 & 0x0f0f0f0f);
  bits = (bits & 0x33333333) << 2 | (bits >> 2 & 0x33333333);
  return (bits & 0x55555555) << 1 | (bits >> 1 & 0x55555555);
}

MLA_DEVICE bool Seldom(bool value) { return __builtin_expect(value, false); }
MLA_DEVICE float Fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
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
