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

// One thread's values of a result. Eight octets share a value warp's 64 columns; which are whose
// follows from how ldmatrix deals out the format's elements, and only StoreOutput needs to know.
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

// How many of an octet's values in a row are neighbouring columns.
constexpr int RunValues(KvFormat format) {
  switch (format) {
    case KvFormat::kBf16:
      return 1;
    case KvFormat::kFp8:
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

// Stores octet `index` of a query's output. A value warp's eight octets take turns, a run each.
template <RowLayout kRows, OutputType kType>
__device__ inline void StoreOutput(const AttendArgs& args, int64_t query, uint32_t index,
                                   const Result& result) {
  constexpr int kRun = RunValues(kRows.format);
  const int64_t first = query * kRows.value_width + index / kWarpOctets * 64;
  const uint32_t lane = index % kWarpOctets;
  const auto& [octet, factor, largest, total] = result;
  if constexpr (kType == OutputType::kF32) {
    auto* runs = reinterpret_cast<Vector<float, kRun>*>(static_cast<float*>(args.output) + first);
#pragma unroll
    for (int i = 0; i < kOctetValues / kRun; ++i) {
      Vector<float, kRun> run;
#pragma unroll
      for (int j = 0; j < kRun; ++j)
        run.items[j] = factor == 0 ? 0 : octet.values[i * kRun + j] * factor;
      runs[kWarpOctets * i + lane] = run;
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
      } else if (i % 2 == 0) {
        reinterpret_cast<uint2*>(columns)[4 * i + lane] = {pairs[i], pairs[i + 1]};
      }
    }
  }
  if (index == 0) args.lse[query] = (largest + Log2(total)) * kLn2;
}

// Partials are f16 multiples of a power of two, the *scale*, which a warp's columns share: half the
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

// `peak` is the largest magnitude among the octets that share the scale.
__device__ inline PackedOctet Pack(const Result& result, float peak) {
  // The limits keep the scale and its inverse normal.
  const float magnitude = fminf(fmaxf(peak, 0x1p-126f), 0x1p126f) * result.factor;
  const uint32_t exponent = min(max(__float_as_uint(magnitude) >> 23, 1u), 253u);
  const float factor = result.factor * __uint_as_float((254 - exponent) << 23);
  const auto pair = [&](int i) {
    const float* values = result.octet.values + i;
    return result.factor == 0 ? 0 : PackF16(values[0] * factor, values[1] * factor);
  };
  return {{pair(0), pair(2), pair(4), pair(6)},
          {result.largest, __uint_as_float((__float_as_uint(result.total) & ~0xffu) | exponent)}};
}

// Called by a whole value warp.
__device__ inline PackedOctet Pack(const Result& result) {
  float peak = 0;
#pragma unroll
  for (const float value : result.octet.values) peak = fmaxf(peak, fabsf(value));
#pragma unroll
  for (int step = 4; step < kWarpThreads; step *= 2) {
    peak = fmaxf(peak, __shfl_xor_sync(kAllLanes, peak, step));
  }
  return Pack(result, peak);
}

// The values over their scale.
__device__ inline Octet Fractions(const PackedOctet& packed) {
  const uint4 pairs = packed.fractions;
  return {{LowF16(pairs.x), HighF16(pairs.x), LowF16(pairs.y), HighF16(pairs.y), LowF16(pairs.z),
           HighF16(pairs.z), LowF16(pairs.w), HighF16(pairs.w)}};
}

template <RowLayout kRows>
class Partial {
 public:
  static constexpr int kOctets = kRows.value_width / kOctetValues;

  __device__ void Store(uint32_t index, const PackedOctet& packed) {
    fractions_[index] = packed.fractions;
    if (index % kWarpOctets == 0) headers_[index / kWarpOctets] = packed.header;
  }

  __device__ PackedOctet Load(uint32_t index) const {
    return {__ldcg(&fractions_[index]), __ldcg(&headers_[index / kWarpOctets])};
  }

 private:
  uint4 fractions_[kOctets];
  float2 headers_[2 * kOctets / kWarpOctets];  // Padded to a whole line.
};

template <RowLayout kRows>
__device__ inline Partial<kRows>* PartialsOf(const AttendArgs& args) {
  static_assert(sizeof(Partial<kRows>) <= PartialFloats(kRows) * sizeof(float));
  return reinterpret_cast<Partial<kRows>*>(args.plan.scratch);
}

// This block's carry, which has a float for each column of each query of its group.
template <RowLayout kRows>
__device__ inline float* CarryOf(const AttendArgs& args) {
  constexpr int64_t kFloats = PartialFloats(kRows);
  return args.plan.scratch + FirstCarry(args.plan, blockIdx.x) * kFloats;
}

}  // namespace mla::sm90
