// The score warps multiply each tile by the queries, and hand its weights to the value warps.
#pragma once

#include "kernels/cuda/sm90/sight.cuh"
#include "kernels/cuda/sm90/wide/queries.cuh"
#include "kernels/cuda/sm90/wide/softmax.cuh"

namespace mla::sm90::wide {

template <typename V>
class ScoreWarp {
 public:
  __device__ ScoreWarp(const AttendArgs& args, SharedState<V>& shared, Lane lane)
      : args_(args), shared_(shared), lane_(lane), queries_(shared, lane) {}

  __device__ void Run() {
    for (int index = blockIdx.x; index != kNoSplit; turn_.Advance()) {
      const Split& split = args_.plan.splits[index];
      index = Uniform(split.next);
      WeighSplit(split);
      SendNote(turn_.side());
    }
  }

 private:
  __device__ Note& note() const { return shared_.notes[turn_.side()][lane_.warp]; }
  __device__ void AwaitHalf(int half) const {
    shared_.Filled(turn_, half).Wait(turn_.half(half).parity);
  }
  __device__ bool HasFirstHalf(Turn<V> turn) const {
    return __all_sync(kAllLanes, shared_.Filled(turn, 0).IsOver(turn.half(0).parity));
  }

  // Until then the value warps are still reading this side's last note and weights.
  __device__ void AwaitSide() const {
    if constexpr (V::kLoadsAhead) shared_.note_read[turn_.side()].Wait(turn_.side_parity() ^ 1);
  }

  __device__ void SendNote(int side) const {
    FenceAsyncProxy();
    for (Mbarrier& weighed : shared_.weighed[side]) weighed.Arrive();
  }

  // All blocks tend to want their next queries at the same moment, so they ask L2 for them early.
  __device__ void PrefetchQueries(int index) const {
    if (index == kNoSplit || lane_.thread() != 0) return;
    const Split& split = args_.plan.splits[index];
    PrefetchToL2(args_.query + int64_t{split.query_begin} * V::kRows.key_width,
                 split.query_count * V::kRows.query_bytes(), CachePolicy(/*read_once=*/false));
  }

  // The launch's index of this thread's query g + 8h.
  __device__ uint32_t Query(const Split& split, int h) const {
    const int line = lane_.warp * kWarpLines + lane_.g() + 8 * h;
    return split.query_begin + min(line, split.query_count - 1);
  }

  __device__ Sight SightOf(const Split& split, int h) const {
    return Sight::Of(args_, split, Query(split, h));
  }

  // Stops in the split's last turn, with its note written but not sent.
  __device__ void WeighSplit(const Split& split) {
    float factors[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      factors[h] = args_.softmax_scale * kLog2E;
      if (args_.query_scales != nullptr) factors[h] *= __ldg(args_.query_scales + Query(split, h));
    }
    const int rows = Uniform(split.row_end - split.row_begin);
    const int unseen = min(SightOf(split, 0).FirstUnseen(), SightOf(split, 1).FirstUnseen());
    const int unmasked_rows = __reduce_min_sync(kAllLanes, unseen - split.row_begin);
    AwaitHalf(0);
    AwaitHalf(1);
    queries_.Take(turn_, factors);
    AwaitSide();
    if (rows > 0) SendNote(turn_.side());

    PrefetchQueries(split.next);
    Softmax<V> softmax(shared_, lane_, factors);
    Turn<V> next = turn_;
    next.Advance();
    bool arrived = false;  // Its first half is known to be there.
    for (int done = 0; done < rows; done += kTileRows) {
      turn_ = next;
      Scores scores;
      typename Softmax<V>::Scales scales;
      uint32_t weights;
      float largest_scale;
      // The tensor cores run short of work between these scores and the next. So all that can be
      // done is done before the wait.
      const auto finish = [&] {
        scales = softmax.LoadScales(shared_.RowScales(turn_), lane_);
        AwaitSide();
        if (lane_.index == 0) note().rescaled = false;
        weights = softmax.WeightsAddress(turn_);
        largest_scale = scales.Largest();
        next.Advance();
        arrived = !V::kWidens && HasFirstHalf(next);
        MmaWait<0>();
        Pin(scores);
      };
      // Each path has its own wait, or the compiler serialises the products of both.
      if (AwaitUnevenTile()) {
        MultiplyInGroups(scores, /*holding=*/done > 0);
        finish();
      } else {
        Multiply(scores, /*holding=*/done > 0, arrived);
        finish();
      }
      const bool masked = unmasked_rows - done < kTileRows;
      if (Seldom(done == 0 || masked ||
                 !softmax.WeighQuickly(scores, scales, largest_scale, weights))) {
        const auto seen = [&](int h) { return SightOf(split, h).Tile(split.row_begin + done); };
        softmax.WeighCarefully(scores, turn_, masked, seen, note());
        if (lane_.index == 0) note().rescaled = done > 0;
      }
    }
    softmax.Finish(note());
  }

  // Awaits the first half of a tile that is widened, and tells whether it needs GroupFactors.
  __device__ bool AwaitUnevenTile() const {
    if (V::kWidens) AwaitHalf(0);
    if constexpr (V::kGrouped) return shared_.groups.factors[turn_.side()].Needed(0);
    return false;
  }

  // The last tile's weights are held back until these scores are under way. That leaves the tensor
  // cores some of its values to multiply during this tile's softmax.
  __device__ void Multiply(Scores& scores, bool holding, bool arrived) {
    const int last_side = turn_.side() ^ 1;
    if (!V::kWidens && Seldom(!arrived)) {
      // Where memory is the limit, the weights go at once: they will free a buffer for it.
      const bool late = !HasFirstHalf(turn_);
      if (holding && late) SendNote(last_side);
      holding = holding && !late;
      AwaitHalf(0);
    }
    MmaFence();
#pragma unroll
    for (int step = 0; step <= V::kKeySteps; ++step) {
      if (step == V::SendStep(0)) FenceAsyncProxy();  // For the weights.
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (step == V::SendStep(half) && holding) shared_.weighed[last_side][half].Arrive();
      }
      if (step == V::kHalfSteps) {
        AwaitHalf(1);
        MmaFence();
      }
      if (step < V::kKeySteps) queries_.Multiply(scores, turn_, step);
    }
    MmaCommit();
  }

  __device__ void MultiplyInGroups(Scores& scores, bool holding) {
    constexpr int kGroupSteps = kFlashMlaGroupValues / V::kStepValues;
    if constexpr (V::kGrouped) {
      if (holding) SendNote(turn_.side() ^ 1);
      const GroupFactors& factors = shared_.groups.factors[turn_.side()];
#pragma unroll
      for (int group = 0; group <= kFlashMlaGroups; ++group) {
        if (group * kGroupSteps == V::kHalfSteps) AwaitHalf(1);
        MmaFence();
#pragma unroll
        for (int step = group * kGroupSteps; step < (group + 1) * kGroupSteps; ++step) {
          if (step < V::kKeySteps) queries_.Multiply(scores, turn_, step);
        }
        MmaCommit();
        if (group == kFlashMlaGroups) break;  // The rotary values.
        const auto by_row = Softmax<V>::LoadScales(factors.after_keys[group], lane_);
        MmaWait<0>();
        Pin(scores);
#pragma unroll
        for (int i = 0; i < kTileRows / 2; ++i) scores[i] *= by_row.of(i);
        Pin(scores);
      }
    }
  }

  const AttendArgs& args_;
  SharedState<V>& shared_;
  const Lane lane_;
  Queries<V> queries_;
  Turn<V> turn_;
};

}  // namespace mla::sm90::wide
