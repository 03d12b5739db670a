// Turns stored rows into 16-bit matrix operands, in registers and without rounding.
//
// Where there is no conversion instruction, a code's exponent and mantissa bits are moved to the
// bottom of a bf16's exponent field. That gives its value, subnormals included, times a fixed power
// of two, which the softmax and the epilogue take out again.
#pragma once

#include <stdint.h>

#include "kernels/cuda/sm90/narrow/shared_state.cuh"

namespace mla::sm90::narrow {

// One MmaFence's worth of A operands.
using Operands = uint32_t[4][4];

template <KvFormat kFormat>
struct Widen;

template <>
struct Widen<KvFormat::kBf16> {
  static constexpr Operand kKeyOperand = Operand::kBf16;
  static constexpr float kScoreFactor = 1;
  static constexpr float kOutputFactor = 1;
  static constexpr int kLoads = 4;  // Of four matrices, for 64 columns of 16 rows.

  __device__ static void Values(Operands& a, const uint32_t (&raw)[kLoads][4], uint4 /*scales*/) {
#pragma unroll
    for (int i = 0; i < 16; ++i) a[i / 4][i % 4] = raw[i / 4][i % 4];
  }

  // Stores columns 8 * piece onwards of a query's slab line, in the order that Keys gives them.
  __device__ static void StoreQuery(uint8_t* slab, int line, int piece, uint4 pairs) {
    *reinterpret_cast<uint4*>(slab + SlabOffset(line, piece)) = pairs;
  }
};

// Keys go to f16, by the one conversion that the hardware has; it also keeps NaN. Values go to bf16
// so that the weights can have its range, which a sink needs. Their NaN is lost, but has already
// reached the score.
template <>
struct Widen<KvFormat::kFp8> {
  static constexpr Operand kKeyOperand = Operand::kF16;
  static constexpr float kScoreFactor = 1;
  // Values come out times 2^-120, and the weights carry the row's scale times kWeightFactor.
  static constexpr float kWeightFactor = 0x1p72f;
  static constexpr float kOutputFactor = 0x1p48f;
  static constexpr int kLoads = 2;

  __device__ static void Keys(Operands& a, const uint32_t (&raw)[kLoads][4], uint2 /*scales*/) {
#pragma unroll
    for (int step = 0; step < 4; ++step) {
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        Fp8ToF16(a[step][h], a[step][h + 2], raw[step / 2][step % 2 * 2 + h]);
      }
    }
  }

  __device__ static void Values(Operands& a, const uint32_t (&raw)[kLoads][4], uint4 /*scales*/) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      // Each code is sign-extended to 16 bits, so that the shift leaves its sign at the top.
      const uint32_t codes = raw[i / 4][i % 4];
      a[i / 2][i % 2 * 2] = (Permute(codes, 0, 0xa280) << 4) & 0x87f087f0;
      a[i / 2][i % 2 * 2 + 1] = (Permute(codes, 0, 0xb391) << 4) & 0x87f087f0;
    }
  }

  __device__ static void StoreQuery(uint8_t* slab, int line, int piece, uint4 pairs) {
    uint8_t* half = slab + piece % 2 * 8;
    *reinterpret_cast<uint2*>(half + SlabOffset(line, piece & ~1)) = {pairs.x, pairs.z};
    *reinterpret_cast<uint2*>(half + SlabOffset(line, piece | 1)) = {pairs.y, pairs.w};
  }
};

template <>
struct Widen<KvFormat::kMxfp4> {
  static constexpr Operand kKeyOperand = Operand::kBf16;
  // Codes come out times 2^-126, and scales times 2^80.
  static constexpr float kScoreFactor = 0x1p46f;
  static constexpr float kOutputFactor = 0x1p46f;
  static constexpr int kLoads = 1;

  // Two E8M0 codes, one in each half, to two bf16 factors. From 2^48 on they are not finite.
  __device__ static uint32_t Scales(uint32_t codes) {
    return __vminu2((codes + 0x00500050) << 7, 0x7fc07fc0);
  }

  // pairs[i] holds nibbles i and i + 4.
  __device__ static void Nibbles(uint32_t (&pairs)[4], uint32_t codes) {
    // Each of these has two nibbles' signs and magnitudes in place, four bits apart.
    const uint32_t upper = SelectBits(0x88008800, codes, codes >> 6);
    const uint32_t lower = SelectBits(0x88008800, codes << 8, codes << 2);
    constexpr uint32_t kFields = 0x81c081c0;
    pairs[0] = (lower << 4) & kFields;
    pairs[1] = lower & kFields;
    pairs[2] = (upper << 4) & kFields;
    pairs[3] = upper & kFields;
  }

  // `scales` holds the two groups' factors for the lane's first row, then for its second.
  __device__ static void Keys(Operands& a, const uint32_t (&raw)[kLoads][4], uint2 scales) {
#pragma unroll
    for (int matrix = 0; matrix < 4; ++matrix) {
      const int group = matrix / 2;
      const int h = matrix % 2;
      uint32_t pairs[4];
      Nibbles(pairs, raw[0][matrix]);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        a[2 * group + i / 2][h + i % 2 * 2] =
            MultiplyBf16ByHalf(pairs[i], h == 0 ? scales.x : scales.y, group == 1);
      }
    }
  }

  __device__ static void Values(Operands& a, const uint32_t (&raw)[kLoads][4], uint4 scales) {
    // The loader pairs the two groups of one set of positions.
    const uint32_t factors[4] = {scales.x, scales.z, scales.y, scales.w};
#pragma unroll
    for (int matrix = 0; matrix < 4; ++matrix) {
      uint32_t pairs[4];
      Nibbles(pairs, raw[0][matrix]);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        a[matrix / 2 * 2 + i / 2][matrix % 2 * 2 + i % 2] = MultiplyBf16(pairs[i], factors[matrix]);
      }
    }
  }

  __device__ static void StoreQuery(uint8_t* slab, int line, int piece, uint4 pairs) {
    const uint32_t words[4] = {Permute(pairs.x, pairs.z, 0x5410), Permute(pairs.x, pairs.z, 0x7632),
                               Permute(pairs.y, pairs.w, 0x5410),
                               Permute(pairs.y, pairs.w, 0x7632)};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      *reinterpret_cast<uint32_t*>(slab + SlabOffset(line, (piece & 4) + i) + piece % 4 * 4) =
          words[i];
    }
  }
};

}  // namespace mla::sm90::narrow
