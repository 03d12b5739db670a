// How a query's result leaves the registers: as its output, or as a partial for the reduce.
#pragma once

#include <stdint.h>

#include "kernels/args.h"
#include "kernels/cuda/sm90/ptx.cuh"

namespace mla::sm90 {

inline constexpr float kLog2E = 1.4426950408889634f;
inline constexpr float kLn2 = 0.6931471805599453f;
// Stands in for minus infinity as a running maximum, so that differences are never NaN.
inline constexpr float kLowestScore = -3.4028234e38f;

inline constexpr int kOctetValues = 8;
inline constexpr int kWarpOctets = 8;

// One thread's values of a result. Eight octets share 64 columns, and take turns at them in *runs*.
struct Octet {
  float values[kOctetValues];
};

// One thread's part of a query's answer, which is `octet` times `factor`.
struct Result {
  Octet octet;
  float factor;   // Zero for a query that sees no row. Its octet may then hold others' NaN.
  float largest;  // The base-2 score whose weight is 1.
  float total;    // Of the weights.
};

__device__ inline float LogSumExp(float largest, float total) {
  return (largest + Log2(total)) * kLn2;
}

// The length of a narrow kernel's runs, which follows from how ldmatrix deals out the format's
// elements. The wide kernel's octets are one run.
constexpr int RunValues(KvFormat format) {
  switch (format) {
    case KvFormat::kBf16:
      return 1;
    case KvFormat::kFp8:
    case KvFormat::kFlashMla:
      return 2;
    case KvFormat::kMxfp4:
      return 4;
  }
  __builtin_unreachable();
}

// Elements that one instruction stores.
template <typename T, int kCount>
struct alignas(kCount * sizeof(T)) Vector {
  T items[kCount];
};

// Stores octet `index` of a query's output, which has `kWidth` columns.
template <int kWidth, OutputType kType, int kRun>
__device__ inline void StoreOutput(const AttendArgs& args, int64_t query, uint32_t index,
                                   const Result& result) {
  const int64_t first = query * kWidth + index / kWarpOctets * 64;
  const uint32_t lane = index % kWarpOctets;
  const auto& [octet, factor, largest, total] = result;
  if constexpr (kType == OutputType::kF32) {
    constexpr int kPiece = kRun < 4 ? kRun : 4;
    float* columns = static_cast<float*>(args.output) + first + lane * kRun;
#pragma unroll
    for (int i = 0; i < kOctetValues; i += kPiece) {
      Vector<float, kPiece> piece;
#pragma unroll
      for (int j = 0; j < kPiece; ++j)
        piece.items[j] = factor == 0 ? 0 : octet.values[i + j] * factor;
      *reinterpret_cast<decltype(piece)*>(columns + i / kRun * kRun * kWarpOctets + i % kRun) =
          piece;
    }
  } else {
    static_assert(kType == OutputType::kBf16);
    uint16_t* columns = static_cast<uint16_t*>(args.output) + first;
    uint32_t pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      pairs[i] = factor == 0
                     ? 0
                     : PackBf16(octet.values[2 * i] * factor, octet.values[2 * i + 1] * factor);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (kRun == 1) {
        columns[16 * i + lane] = pairs[i];
        columns[16 * i + 8 + lane] = pairs[i] >> 16;
      } else if constexpr (kRun == 2) {
        reinterpret_cast<uint32_t*>(columns)[8 * i + lane] = pairs[i];
      } else if (kRun == 4 && i % 2 == 0) {
        reinterpret_cast<uint2*>(columns)[4 * i + lane] = {pairs[i], pairs[i + 1]};
      } else if (kRun == 8 && i == 0) {
        reinterpret_cast<uint4*>(columns)[lane] = {pairs[0], pairs[1], pairs[2], pairs[3]};
      }
    }
  }
  if (index == 0) args.lse[query] = StoredLse(args, LogSumExp(largest, total));
}

// Partials are f16 multiples of a power of two, the *scale*, which 64 columns share: half the
// traffic of floats, with an eighth of the error of a bf16 output's own rounding.
//
// The reduce has no register for a third float, so the scale's exponent takes the place of the
// total's last eight bits. That leaves the total 32 times as precise as the values.
struct PackedOctet {
  uint4 fractions;
  float2 header;

  __device__ float largest() const { return header.x; }
  __device__ float total() const { return __uint_as_float(__float_as_uint(header.y) & ~0xffu); }
  __device__ float scale() const {
    return __uint_as_float((__float_as_uint(header.y) & 0xff) << 23);
  }
};

// How to pack a Result's values, given the largest magnitude among those that share the scale.
struct Packing {
  __device__ Packing(float peak, float result_factor, float largest, float total) {
    // The limits keep the scale and its inverse normal.
    const float magnitude = fminf(fmaxf(peak, 0x1p-126f), 0x1p126f) * result_factor;
    const uint32_t exponent = min(max(__float_as_uint(magnitude) >> 23, 1u), 253u);
    factor = result_factor * __uint_as_float((254 - exponent) << 23);
    header = {largest, __uint_as_float((__float_as_uint(total) & ~0xffu) | exponent)};
  }

  float factor;  // From a value to its fraction. Zero if the Result's is.
  float2 header;
};

// Called by a whole value warp of a narrow kernel.
__device__ inline PackedOctet Pack(const Result& result) {
  float peak = 0;
#pragma unroll
  for (const float value : result.octet.values) peak = fmaxf(peak, fabsf(value));
#pragma unroll
  for (int step = 4; step < kWarpThreads; step *= 2) {
    peak = fmaxf(peak, __shfl_xor_sync(kAllLanes, peak, step));
  }
  const Packing packing(peak, result.factor, result.largest, result.total);
  const auto pair = [&](int i) {
    const float* values = result.octet.values + i;
    return result.factor == 0 ? 0 : PackF16(values[0] * packing.factor, values[1] * packing.factor);
  };
  return {{pair(0), pair(2), pair(4), pair(6)}, packing.header};
}

// The values over their scale.
__device__ inline Octet Fractions(const PackedOctet& packed) {
  const uint4 pairs = packed.fractions;
  return {{LowF16(pairs.x), HighF16(pairs.x), LowF16(pairs.y), HighF16(pairs.y), LowF16(pairs.z),
           HighF16(pairs.z), LowF16(pairs.w), HighF16(pairs.w)}};
}

template <int kWidth>
struct Partial {
  static constexpr int kOctets = kWidth / kOctetValues;

  __device__ void Store(uint32_t index, const PackedOctet& packed) {
    fractions[index] = packed.fractions;
    if (index % kWarpOctets == 0) headers[index / kWarpOctets] = packed.header;
  }

  __device__ PackedOctet Load(uint32_t index) const {
    return {__ldcg(&fractions[index]), __ldcg(&headers[index / kWarpOctets])};
  }

  uint4 fractions[kOctets];
  float2 headers[2 * kOctets / kWarpOctets];  // Padded to a whole line.
};

template <int kWidth>
__device__ inline Partial<kWidth>* PartialsOf(const AttendArgs& args) {
  static_assert(sizeof(Partial<kWidth>) <= PartialFloats({kWidth, kWidth}) * sizeof(float));
  return reinterpret_cast<Partial<kWidth>*>(args.plan.scratch);
}

// This block's carry, which has a float for each column of each query of its group.
template <int kWidth>
__device__ inline float* CarryOf(const AttendArgs& args) {
  constexpr int64_t kFloats = PartialFloats({kWidth, kWidth});
  return args.plan.scratch + FirstCarry(args.plan, blockIdx.x) * kFloats;
}

}  // namespace mla::sm90
