// How a value warp's sums leave its registers: as outputs, or as partials for the reduce.
#pragma once

#include "kernels/cuda/sm90/output.cuh"
#include "kernels/cuda/sm90/wide/shared_state.cuh"

namespace mla::sm90::wide {

// Sum i of a thread belongs to its query g + 8 * QueryHalf(i).
constexpr int QueryHalf(int i) { return i / 2 % 2; }

// Writes half of the columns of a warp's 16 queries. 16-bit values pass through the warp's own
// lines of the slabs at `staging`, so that memory gets whole lines.
template <typename V>
class ResultWriter {
 public:
  using Sums = float[V::kHalfColumns / 2];

  __device__ ResultWriter(const AttendArgs& args, const Note& note, uint32_t staging, int half,
                          Lane lane)
      : args_(args),
        note_(note),
        staging_(staging + lane.warp * kWarpLines * kSlabLineBytes),
        half_(half),
        lane_(lane) {}

  __device__ void Write(const Sums& sums, const Split& split) const {
    const int first = lane_.warp * kWarpLines;
    const int count = split.query_count - first;
    if (split.partial != kUnsplit) {
      return WritePartials(sums, PartialsOf<kWidth>(args_) + split.partial + first, count);
    }
    const int64_t query = split.query_begin + first;
    if (const int h = lane_.c(); half_ == 0 && h < 2 && OwnQuery(h) < count) {
      args_.lse[query + OwnQuery(h)] =
          StoredLse(args_, LogSumExp(note_.largest[lane_.g()][h], note_.total[lane_.g()][h]));
    }
    const float factors[2] = {note_.factor[lane_.g()][0], note_.factor[lane_.g()][1]};
    switch (args_.output_type) {
      case OutputType::kBf16:
        Stage<PackBf16>(sums, factors);
        return Send(static_cast<uint16_t*>(args_.output) + query * kWidth, 2 * kWidth, count);
      case OutputType::kF32:
        return WriteFloats(sums, factors, static_cast<float*>(args_.output) + query * kWidth,
                           count);
    }
  }

 private:
  static constexpr int kWidth = V::kRows.value_width;
  static constexpr int kSums = V::kHalfColumns / 2;
  static constexpr int kSlabs = SharedState<V>::kHalfSlabs;

  __device__ int OwnQuery(int h) const { return lane_.g() + 8 * h; }

  __device__ void WriteFloats(const Sums& sums, const float (&factors)[2], float* first,
                              int count) const {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      if (OwnQuery(h) >= count) continue;
      float* own = first + OwnQuery(h) * kWidth + half_ * V::kHalfColumns + 2 * lane_.c();
#pragma unroll
      for (int i = 0; i < kSums / 4; ++i) {
        const float* pair = sums + 4 * i + 2 * h;
        *reinterpret_cast<float2*>(own + 8 * i) =
            factors[h] == 0 ? float2{} : float2{pair[0] * factors[h], pair[1] * factors[h]};
      }
    }
  }

  __device__ void WritePartials(const Sums& sums, Partial<kWidth>* first, int count) const {
    float factors[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      float peak = 0;
#pragma unroll
      for (int i = 2 * h; i < kSums; i += 4)
        peak = fmaxf(peak, fmaxf(fabsf(sums[i]), fabsf(sums[i + 1])));
      const int g = lane_.g();
      const Packing packing(QuadMax(peak), note_.factor[g][h], note_.largest[g][h],
                            note_.total[g][h]);
      factors[h] = packing.factor;
      if (OwnQuery(h) < count && lane_.c() < kSlabs) {
        first[OwnQuery(h)].headers[half_ * kSlabs + lane_.c()] = packing.header;
      }
    }
    Stage<PackF16>(sums, factors);
    Send(first->fractions, sizeof(*first), count);
  }

  template <uint32_t (&kPack)(float, float)>
  __device__ void Stage(const Sums& sums, const float (&factors)[2]) const {
#pragma unroll
    for (int step = 0; step < kSums / 8; ++step) {
      uint32_t pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float factor = factors[i % 2];
        const float* pair = sums + 8 * step + 2 * i;
        pairs[i] = factor == 0 ? 0 : kPack(pair[0] * factor, pair[1] * factor);
      }
      StoreMatrices(
          staging_ + step / kSlabSteps * kSlabBytes + StepOffset(lane_.index, step % kSlabSteps),
          pairs);
    }
    __syncwarp();
  }

  // Queries' 16-bit values are `stride` bytes apart.
  __device__ void Send(void* first, int stride, int count) const {
    const uint32_t chunk = lane_.index % kLineChunks;
#pragma unroll
    for (int pass = 0; pass < 4; ++pass) {
      const int line = 4 * pass + lane_.index / kLineChunks;
      uint8_t* to = static_cast<uint8_t*>(first) + line * stride + half_ * 2 * V::kHalfColumns;
      uint4 chunks[kSlabs];
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        chunks[slab] = LoadChunk(staging_ + slab * kSlabBytes + SlabOffset(line, chunk));
      }
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        if (line < count) reinterpret_cast<uint4*>(to)[slab * kLineChunks + chunk] = chunks[slab];
      }
    }
  }

  const AttendArgs& args_;
  const Note& note_;
  const uint32_t staging_;
  const int half_;
  const Lane lane_;
};

}  // namespace mla::sm90::wide
