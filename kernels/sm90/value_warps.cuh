// The value warps accumulate the output as V^T * P, and store it when a split ends.
#pragma once

#include "kernels/sm90/output.cuh"
#include "kernels/sm90/widen.cuh"

namespace mla::sm90 {

// A warp holds 64 columns of every query's output, as four matrix instructions' results.
template <KvFormat kFormat, int kQueries>
class ValueWarp {
 public:
  using Shared = SharedState<kFormat, kQueries>;

  __device__ ValueWarp(const AttendArgs& args, Shared& shared, Lane lane)
      : args_(args), shared_(shared), lane_(lane) {}

  __device__ void Run(Split split) {
    for (;; split = args_.splits[split.next]) {
#pragma unroll
      for (int i = 0; i < 4 * kSums; ++i) sums_[i / kSums][i % kSums] = 0;
      for (int left = split.row_end - split.row_begin; left > 0; left -= kTileRows) AddTile();
      StoreResult(split);
      if (split.next == kNoSplit) return;
    }
  }

 private:
  using Codec = Widen<kFormat>;
  static constexpr int kSums = kQueries / 2;

  __device__ int QueryOf(int sum) const { return sum / 4 * 8 + 2 * lane_.c() + sum % 2; }

  // Widens 16 rows while the tensor cores multiply the 16 before.
  __device__ void AddTile() {
    const uint32_t values = SharedAddress(shared_.tiles[stage_.slot].rows) +
                            Tile<kFormat>::MatrixOffset(0, lane_.index) +
                            lane_.warp * Codec::kLoads * 32;
    const uint32_t weights = SharedAddress(shared_.weights[note_.slot]);
    shared_.tile_ring.WaitFilled(stage_);
    // Steps loaded before their turn, where registers allow.
    constexpr int kAhead = kFormat == KvFormat::kBf16 || kQueries == 64 ? 0 : 1;
    uint32_t raw[kSlabSteps][Codec::kLoads][4];
    uint4 scales[kSlabSteps] = {};
#pragma unroll
    for (int step = -kAhead; step < kSlabSteps; ++step) {
      if (const int next = step + kAhead; next < kSlabSteps) {
#pragma unroll
        for (int i = 0; i < Codec::kLoads; ++i) {
          LoadMatricesTransposed(raw[next][i],
                                 values + Tile<kFormat>::MatrixOffset(16 * next, 0) + i * 32);
        }
        if constexpr (kFormat == KvFormat::kMxfp4) {
          scales[next] = shared_.scales[stage_.slot].values[lane_.warp][next][lane_.c()];
        }
      }
      if (step < 0) continue;
      Operands a;
      Codec::Values(a, raw[step], scales[step]);
      Pin(a);
      if (step == 0) AwaitWeights();
      MmaFence();
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        Mma<Operand::kBf16>(sums_[i], a[i], SlabDescriptor(weights, step), true);
      }
      MmaCommit();
      // The tile is all in registers, and the weights prove that the score warps are done with it.
      if (step == kSlabSteps - 1) shared_.tile_ring.MarkDrained(stage_);
      MmaWait<1>();
    }
    MmaWait<0>();
    Pin(sums_);
    shared_.note_ring.MarkDrained(note_);
    stage_.Advance();
    note_.Advance();
  }

  __device__ void AwaitWeights() {
    shared_.note_ring.WaitFilled(note_);
    const Note<kQueries>& note = shared_.notes[note_.slot];
    if (note.rescaled != 0) {
#pragma unroll
      for (int sum = 0; sum < kSums; ++sum) {
        const float rescale = note.rescale[QueryOf(sum)];
#pragma unroll
        for (int i = 0; i < 4; ++i) sums_[i][sum] *= rescale;
      }
    }
    Pin(sums_);
  }

  __device__ void StoreResult(const Split& split) {
    shared_.note_ring.WaitFilled(note_);
    const Note<kQueries>& note = shared_.notes[note_.slot];
    const auto total_of = [&](int query) {
      return note.totals[0][query] + note.totals[1][query] + note.totals[2][query] +
             note.totals[3][query];
    };
#pragma unroll
    for (int own = 0; own < kQueries / 4; ++own) {
      const int sum = own / 2 * 4 + own % 2;
      const int query = QueryOf(sum);
      const float total = total_of(query);
      const float factor = Codec::kOutputFactor * Reciprocal(total);
      const auto result = [&](int i, int h) {
        return total == 0 ? 0.0f : sums_[i][sum + 2 * h] * factor;
      };
      if (query >= split.query_count) continue;
#pragma unroll
      for (int span = 0; span < kWarpColumns / kSpanColumns; ++span) {
        StoreSpan(split, query, lane_.warp * kWarpColumns + span * kSpanColumns,
                  {result(2 * span, 0), result(2 * span, 1), result(2 * span + 1, 0),
                   result(2 * span + 1, 1)});
      }
    }
    if (const int query = lane_.warp * kWarpThreads + lane_.index; query < split.query_count) {
      const float lse = note.reference[query] + __log2f(total_of(query));
      if (split.partial == kUnsplit) {
        args_.lse[split.query_begin + query] = lse * kLn2;
      } else {
        args_.partial_lse[split.partial + query] = lse;
      }
    }
    shared_.note_ring.MarkDrained(note_);
    note_.Advance();
  }

  __device__ void StoreSpan(const Split& split, int query, int column, float4 values) const {
    if (split.partial == kUnsplit) {
      StoreOutput<kFormat>(
          args_.output + int64_t{split.query_begin + query} * kLatentValues + column, lane_.g(),
          values);
    } else {
      float* span = args_.partial_output + int64_t{split.partial + query} * kLatentValues + column;
      reinterpret_cast<float4*>(span)[lane_.g()] = values;
    }
  }

  const AttendArgs& args_;
  Shared& shared_;
  const Lane lane_;
  RingCursor<Shared::kStages> stage_;
  RingCursor<Shared::kNotes> note_;
  float sums_[4][kSums];
};

}  // namespace mla::sm90
