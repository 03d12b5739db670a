// The key warps multiply the first columns of each tile for the score warps, so that all the warps
// have about as much to widen.
#pragma once

#include "kernels/cuda/sm90/narrow/key_product.cuh"

namespace mla::sm90::narrow {

template <typename V>
class KeyWarp {
 public:
  __device__ KeyWarp(const AttendArgs& args, SharedState<V>& shared, Lane lane)
      : args_(args), shared_(shared), lane_(lane), product_(args, shared, lane) {}

  __device__ void Run(Split split) {
    for (;; split = args_.plan.splits[split.next]) {
      product_.LoadQueries(split);
      BarrierSync(kKeyBarrier, kWarpgroupThreads);
      for (int left = split.row_end - split.row_begin; left > 0; left -= kTileRows) SendShare();
      if (split.next == kNoSplit) return;
      BarrierSync(kKeyBarrier, kWarpgroupThreads);  // Until then others still read the queries.
    }
  }

 private:
  using Product = KeyProduct<V, 0, V::kKeyWarpSlabs>;

  __device__ void SendShare() {
    shared_.tile_ring.WaitFilled(stage_);
    typename Product::Scores scores;
    product_.Multiply(scores, stage_.buffer);
    stage_.Advance();
    shared_.share_ring.WaitDrained(share_);
#pragma unroll
    for (int i = 0; i < V::kQueries / 2; i += 4) {
      shared_.shares[share_.buffer][i / 4][lane_.thread()] = {scores[i], scores[i + 1],
                                                              scores[i + 2], scores[i + 3]};
    }
    shared_.share_ring.MarkFilled(share_);
    share_.Advance();
  }

  const AttendArgs& args_;
  SharedState<V>& shared_;
  const Lane lane_;
  Product product_;
  RingCursor<V::kStages> stage_;
  RingCursor<SharedState<V>::kShares> share_;
};

}  // namespace mla::sm90::narrow
