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
inline constexpr int kOctets = kLatentValues / kOctetValues;
inline constexpr int kWarpOctets = 8;

// One thread's values of a result. Eight octets share a value warp's 64 columns; which are whose
// follows from how ldmatrix deals out the format's elements, and only StoreOutput needs to know.
struct Octet {
  float values[kOctetValues];
};

// One thread's part of a query's answer, which is `octet` times `factor`.
struct Result {
  Octet octet;
  float factor;  // Zero for a query that sees no row. Its octet may then hold others' NaN.
  float lse;     // Base 2.
};

template <KvFormat kFormat>
__device__ inline void StoreOutput(const AttendArgs& args, int64_t query, uint32_t index,
                                   const Result& result) {
  const auto& [octet, factor, lse] = result;
  uint16_t* columns = args.output + query * kLatentValues + index / kWarpOctets * 64;
  const uint32_t lane = index % kWarpOctets;
  uint32_t pairs[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    pairs[i] =
        factor == 0 ? 0 : PackBf16(octet.values[2 * i] * factor, octet.values[2 * i + 1] * factor);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if constexpr (kFormat == KvFormat::kBf16) {
      columns[16 * i + lane] = pairs[i];
      columns[16 * i + 8 + lane] = pairs[i] >> 16;
    } else if constexpr (kFormat == KvFormat::kFp8) {
      reinterpret_cast<uint32_t*>(columns)[8 * i + lane] = pairs[i];
    } else if (i % 2 == 0) {
      reinterpret_cast<uint2*>(columns)[4 * i + lane] = {pairs[i], pairs[i + 1]};
    }
  }
  if (index == 0) args.lse[query] = lse * kLn2;
}

// Partials are f16 fractions of the largest of a warp's columns: half the traffic of floats, with
// an eighth of the error of the output's own rounding.
struct PackedOctet {
  uint4 fractions;
  float2 lse_and_scale;
};

// Called by a whole value warp.
__device__ inline PackedOctet Pack(const Result& result) {
  const auto& [octet, factor, lse] = result;
  float largest = 0x1p-126f;
#pragma unroll
  for (const float value : octet.values) largest = fmaxf(largest, fabsf(value));
#pragma unroll
  for (int step = 4; step < kWarpThreads; step *= 2) {
    largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, step));
  }
  largest = fminf(largest, 0x1p126f);  // Its reciprocal must not flush to zero.
  const float inverse = Reciprocal(largest);
  const auto pair = [&](int i) {
    const float* values = result.octet.values + i;
    return result.factor == 0 ? 0 : PackF16(values[0] * inverse, values[1] * inverse);
  };
  return {{pair(0), pair(2), pair(4), pair(6)}, {lse, largest * factor}};
}

// The values over their scale.
__device__ inline Octet Fractions(const PackedOctet& packed) {
  const uint4 pairs = packed.fractions;
  return {{LowF16(pairs.x), HighF16(pairs.x), LowF16(pairs.y), HighF16(pairs.y), LowF16(pairs.z),
           HighF16(pairs.z), LowF16(pairs.w), HighF16(pairs.w)}};
}

class Partial {
 public:
  __device__ void Store(uint32_t index, const PackedOctet& packed) {
    fractions_[index] = packed.fractions;
    if (index % kWarpOctets == 0) lse_and_scale_[index / kWarpOctets] = packed.lse_and_scale;
  }

  __device__ PackedOctet Load(uint32_t index) const {
    return {__ldcg(&fractions_[index]), __ldcg(&lse_and_scale_[index / kWarpOctets])};
  }

 private:
  uint4 fractions_[kOctets];
  float2 lse_and_scale_[2 * kOctets / kWarpOctets];  // Padded to a whole line.
};
static_assert(sizeof(Partial) <= kLatentValues * sizeof(float));

__device__ inline Partial* PartialsOf(const AttendArgs& args) {
  return reinterpret_cast<Partial*>(args.partial_output);
}

}  // namespace mla::sm90
