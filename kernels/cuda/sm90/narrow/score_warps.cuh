// The score warps complete a tile's scores and turn them into bf16 weights.
//
// Weights are relative to a *reference* score for each query, which trails the true maximum by at
// most kHeadroom. So nearly every tile skips the search for the maximum and the rescaling.
#pragma once

#include "kernels/cuda/sm90/narrow/key_product.cuh"

namespace mla::sm90::narrow {

template <typename V>
class ScoreWarp {
 public:
  __device__ ScoreWarp(const AttendArgs& args, SharedState<V>& shared, Lane lane)
      : args_(args), shared_(shared), lane_(lane), product_(args, shared, lane) {}

  __device__ void Run(Split split) {
    for (;; split = args_.plan.splits[split.next]) {
      LoadQueries(split);
#pragma unroll
      for (int i = 0; i < kOwnQueries; ++i) {
        reference_[i] = kLowestScore;
        total_[i] = 0;
      }
      for (int row = split.row_begin; row < split.row_end; row += kTileRows) {
        WeighTile(row, row == split.row_begin);
      }
      FinishSplit();
      if (split.next == kNoSplit) return;
    }
  }

 private:
  using Product = KeyProduct<V, V::kKeyWarpSlabs, V::kKeySlabs>;
  using Scores = typename Product::Scores;
  static constexpr bool kMultiplies = V::kScoreWarpSlabs > 0;
  static constexpr bool kFp8 = V::kFormat == KvFormat::kFp8;
  static constexpr int kOwnQueries = V::kQueries / 4;
  static constexpr int kScores = 2 * kOwnQueries;
  static constexpr float kHeadroom = 8;
  using Weights = uint32_t[kTerms][kScores / 8][4];

  __device__ uint32_t Position(int own_row) const {
    return 16 * lane_.warp + lane_.g() + 8 * own_row;
  }

  // Every warp has left the last split's final barrier, so none still reads its queries.
  __device__ void LoadQueries(const Split& split) {
    lane_.Forget();
    const uint32_t query = split.query_begin + min(lane_.index, split.query_count - 1);
    const Sight sight = Sight::Of(args_, split, query);
    if constexpr (kMultiplies) product_.LoadQueries(split);
    if (lane_.thread() < V::kQueries) shared_.sights[lane_.index] = sight;
    unmasked_end_ = __reduce_min_sync(kAllLanes, sight.FirstUnseen());
    BarrierSync(kScoreBarrier, kWarpgroupThreads);
  }

  __device__ void WeighTile(int first_row, bool first_tile) {
    shared_.tile_ring.WaitFilled(stage_);
    Scores scores;
    if constexpr (kMultiplies) product_.Multiply(scores, stage_.buffer);
    lane_.Forget();
    if constexpr (V::kHasKeyWarps) AddShare(scores);
    float row_scale[2] = {1, 1};
    if constexpr (kFp8) ScaleRows(scores, row_scale);
    if (unmasked_end_ - first_row < kTileRows) Mask(scores, first_row);

    const bool raise = first_tile || BarrierAny(kScoreBarrier, kWarpgroupThreads, AnyAbove(scores));
    if (raise) RaiseReferences(scores, first_tile);
    Weights weights;
    Exponentiate(weights, scores, row_scale);
    // Until then the value warps are still reading this buffer's last weights.
    shared_.note_ring.WaitDrained(note_);
    if (lane_.thread() == 0) shared_.notes[note_.buffer].rescaled = raise && !first_tile;
    StoreWeights(weights);
    shared_.note_ring.MarkFilled(note_);
    note_.Advance();
    stage_.Advance();
  }

  __device__ void AddShare(Scores& scores) {
    shared_.share_ring.WaitFilled(share_);
#pragma unroll
    for (int i = 0; i < kScores; i += 4) {
      const float4 share = shared_.shares[share_.buffer][i / 4][lane_.thread()];
      const float four[] = {share.x, share.y, share.z, share.w};
#pragma unroll
      for (int j = 0; j < 4; ++j) scores[i + j] = kMultiplies ? scores[i + j] + four[j] : four[j];
    }
    shared_.share_ring.MarkDrained(share_);
    share_.Advance();
  }

  __device__ void ScaleRows(Scores& scores, float (&row_scale)[2]) const {
#pragma unroll
    for (int h = 0; h < 2; ++h)
      row_scale[h] = shared_.scales[stage_.buffer].by_position[Position(h)];
#pragma unroll
    for (int i = 0; i < kScores; ++i) scores[i] = __fmul_rn(scores[i], row_scale[OwnRow(i)]);
  }

  __device__ void Mask(Scores& scores, int first_row) const {
    const uint64_t of_lane = shared_.sights[lane_.index % V::kQueries].Tile(first_row);
#pragma unroll
    for (int i = 0; i < kScores; ++i) {
      const uint64_t seen = __shfl_sync(kAllLanes, of_lane, QueryOf(lane_, OwnQuery(i)));
      if ((seen >> Tile<V::kRows>::RowAt(Position(OwnRow(i))) & 1) == 0) scores[i] = -INFINITY;
    }
  }

  __device__ static float OwnMax(const Scores& scores, int own) {
    const int i = own / 2 * 4 + own % 2;
    return fmaxf(scores[i], scores[i + 2]);
  }

  __device__ bool AnyAbove(const Scores& scores) const {
    bool above = false;
#pragma unroll
    for (int own = 0; own < kOwnQueries; ++own) {
      above |= OwnMax(scores, own) - reference_[own] > kHeadroom;
    }
    return above;
  }

  // Moves every reference up to its query's true maximum.
  __device__ void RaiseReferences(const Scores& scores, bool first_tile) {
#pragma unroll
    for (int own = 0; own < kOwnQueries; ++own) {
      float largest = OwnMax(scores, own);
#pragma unroll
      for (int step = 4; step < kWarpThreads; step *= 2) {
        largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, step));
      }
      if (lane_.g() == 0) shared_.by_warp[lane_.warp][QueryOf(lane_, own)] = largest;
    }
    BarrierSync(kScoreBarrier, kWarpgroupThreads);
    float rescale[kOwnQueries];
#pragma unroll
    for (int own = 0; own < kOwnQueries; ++own) {
      float largest = reference_[own];
#pragma unroll
      for (int warp = 0; warp < kGroupWarps; ++warp) {
        largest = fmaxf(largest, shared_.by_warp[warp][QueryOf(lane_, own)]);
      }
      rescale[own] = Exp2(reference_[own] - largest);
      reference_[own] = largest;
      total_[own] *= rescale[own];
    }
    if (first_tile) return;
    shared_.note_ring.WaitDrained(note_);
    if (lane_.warp == 0 && lane_.g() == 0) {
#pragma unroll
      for (int own = 0; own < kOwnQueries; ++own) {
        shared_.notes[note_.buffer].factor[QueryOf(lane_, own)] = rescale[own];
      }
    }
  }

  // An fp8 row's scale goes into its weights, so that its values need none.
  __device__ void Exponentiate(Weights& weights, const Scores& scores,
                               const float (&row_scale)[2]) {
#pragma unroll
    for (int i = 0; i < kScores; i += 2) {
      float pair[2];
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        pair[e] = Exp2(scores[i + e] - reference_[OwnQuery(i + e)]);
        total_[OwnQuery(i + e)] += pair[e];
        if constexpr (kFp8) pair[e] *= row_scale[OwnRow(i)] * Widen<V::kFormat>::kWeightFactor;
      }
#pragma unroll
      for (int term = 0; term < kTerms; ++term) {
        const uint32_t rounded = PackBf16(pair[0], pair[1]);
        weights[term][i / 8][i / 2 % 4] = rounded;
        pair[0] -= LowBf16(rounded);
        pair[1] -= HighBf16(rounded);
      }
    }
  }

  __device__ void StoreWeights(const Weights& weights) const {
    const uint32_t offset =
        SlabOffset(lane_.index / 16 * 8 + lane_.index % 8, 2 * lane_.warp + lane_.index / 8 % 2);
#pragma unroll
    for (int term = 0; term < kTerms; ++term) {
      const uint32_t to = SharedAddress(shared_.weights[note_.buffer][term]) + offset;
#pragma unroll
      for (int i = 0; i < kScores / 8; ++i) {
        StoreMatricesTransposed(to + 16 * i * kSlabLineBytes, weights[term][i]);
      }
    }
    FenceAsyncProxy();
  }

  __device__ void FinishSplit() {
    lane_.Forget();
#pragma unroll
    for (float& total : total_) {
#pragma unroll
      for (int step = 4; step < kWarpThreads; step *= 2) {
        total += __shfl_xor_sync(kAllLanes, total, step);
      }
    }
    BarrierSync(kScoreBarrier, kWarpgroupThreads);  // Until then others may still read maxima.
    shared_.note_ring.WaitDrained(note_);
    Note<V::kQueries>& note = shared_.notes[note_.buffer];
    if (lane_.g() == 0) {
#pragma unroll
      for (int own = 0; own < kOwnQueries; ++own) {
        shared_.by_warp[lane_.warp][QueryOf(lane_, own)] = total_[own];
        if (lane_.warp == 0) note.largest[QueryOf(lane_, own)] = reference_[own];
      }
    }
    BarrierSync(kScoreBarrier, kWarpgroupThreads);
    if (const uint32_t query = lane_.thread(); query < V::kQueries) {
      const auto& totals = shared_.by_warp;
      const float total = totals[0][query] + totals[1][query] + totals[2][query] + totals[3][query];
      note.factor[query] = total == 0 ? 0 : Widen<V::kFormat>::kOutputFactor * Reciprocal(total);
      note.total[query] = total;
    }
    shared_.note_ring.MarkFilled(note_);
    note_.Advance();
  }

  const AttendArgs& args_;
  SharedState<V>& shared_;
  Lane lane_;
  Product product_;
  RingCursor<V::kStages> stage_;
  RingCursor<SharedState<V>::kShares> share_;
  RingCursor<V::kNotes> note_;
  int unmasked_end_ = 0;  // All of the split's queries see the rows before it.
  float reference_[kOwnQueries];
  float total_[kOwnQueries];  // Over this thread's rows alone.
};

}  // namespace mla::sm90::narrow
