// Finds the rank of the last row to keep, a digit at a time, in a cluster whose blocks each have a
// part of the ranks.
//
// A block counts its ranks that share the digits so far into *bins*, the highest digit first, and
// adds those up in 32 *groups*. Then one warp of each block reads all blocks' groups, and the bins
// of one group. So little crosses the cluster, and that also tells where each block's rows go.
#pragma once

#include "kernels/cuda/sm90/index/held_ranks.cuh"

namespace mla::sm90::indexer {

inline constexpr int kMaxClusterBlocks = 8;

// ClusterSync, for writes to the block's own shared memory alone. That needs no fence over the GPU.
__device__ inline void ShareWithCluster() {
#if CUDART_VERSION >= 12080
  asm volatile(
      "fence.release.sync_restrict::shared::cta.cluster;\n"
      "barrier.cluster.arrive.relaxed;\n"
      "barrier.cluster.wait;" ::
          : "memory");
#else
  ClusterSync();
#endif
}

// A block keeps all of its rows above `rank`, and the first `ties` of those at it.
struct Cut {
  uint32_t rank;
  int32_t ties;
  int32_t earlier;  // How many the cluster's earlier blocks keep.
};

// Lives in shared memory.
class CutFinder {
 public:
  // For the whole block, with a barrier before Find.
  __device__ void Clear() {
    for (auto& bins : bins_) bins[threadIdx.x] = {};
  }

  // For the whole cluster, which has more than `top_k` ranks. Other blocks may still be reading
  // this one's bins when it returns.
  __device__ Cut Find(HeldRanks& ranks, int32_t top_k, Lane lane) {
    Range range = {.top = ~0u, .wanted = static_cast<uint32_t>(top_k)};
#pragma unroll 1
    for (int digit = 0; digit < kDigits; ++digit) {
      Count(ranks, digit, range.top, lane);
      ShareWithCluster();  // Every block's counts are complete.
      if (lane.warp == 0) Narrow(range, digit, lane);
      __syncthreads();
      range = range_;
      // All are wanted, whatever their other digits. Some rank is lower, so this does not wrap.
      if (range.wanted == range.inside.all) {
        return {range.top - (1u << Shift(digit)), 0,
                static_cast<int32_t>(range.earlier + range.inside.earlier)};
      }
    }
    const uint32_t ties = range.top == portable::kAbsentRank ? 0 : range.wanted;
    const uint32_t earlier_ties = min(ties, range.inside.earlier);
    return {range.top, static_cast<int32_t>(ties - earlier_ties),
            static_cast<int32_t>(range.earlier + earlier_ties)};
  }

 private:
  static constexpr int kDigitBits = 11;
  static constexpr int kDigits = 3;
  static_assert(2 * kListThreads == 1 << kDigitBits && kListWarps == kWarpThreads);

  // The bits below a digit.
  static constexpr int Shift(int digit) { return portable::Max(32 - (digit + 1) * kDigitBits, 0); }

  // Ranks in the whole cluster, and in the blocks before this one.
  struct Tally {
    uint32_t all;
    uint32_t earlier;
  };

  // The ranks that share the digits so far.
  struct Range {
    uint32_t top;  // The highest that they can be.
    uint32_t wanted;
    uint32_t earlier;  // Ranks above `top` in the blocks before this one.
    Tally inside;
  };

  __device__ void Count(HeldRanks& ranks, int digit, uint32_t top, Lane lane) {
    auto* const bins = reinterpret_cast<uint32_t*>(bins_[digit]);
    const uint32_t deepest = digit == 0 ? ~0u : (1u << Shift(digit - 1)) - 1;
    ranks.ForAll([&](const HeldRanks::Chunk& chunk) {
      uint32_t least = ~0u;
#pragma unroll
      for (const uint32_t rank : chunk.values) least = min(least, top - rank);
      if (least > deepest) return;
#pragma unroll
      for (const uint32_t rank : chunk.values) {
        atomicAdd(&bins[min((top - rank) >> Shift(digit), 1u << kDigitBits)], 1);
      }
    });
    __syncthreads();
    const uint2 pair = bins_[digit][threadIdx.x];
    const uint32_t sum = __reduce_add_sync(kAllLanes, pair.x + pair.y);
    if (lane.index == 0) groups_[digit][lane.warp] = sum;
  }

  // Adds up some counts and their twins in the other blocks.
  template <int kCount>
  static __device__ void Gather(Tally (&tallies)[kCount], const uint32_t* counts) {
    using Counts = portable::Vector<uint32_t, kCount>;
#pragma unroll 4
    for (uint32_t block = 0; block < kMaxClusterBlocks; ++block) {
      Counts twins = {};
      if (block < ClusterBlocks()) {
        twins = *static_cast<const Counts*>(__cluster_map_shared_rank(counts, block));
      }
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        tallies[i].all += twins.values[i];
        if (block < __clusterRelativeBlockRank()) tallies[i].earlier += twins.values[i];
      }
    }
  }

  // Of the lanes' tallies, finds the one that has the last wanted rank, and passes those before it.
  static __device__ int Enter(Range& range, Tally own, Lane lane) {
    const uint32_t end = RunningSum(own.all, lane);
    const int found = FirstLane(end >= range.wanted);
    range.wanted -= __shfl_sync(kAllLanes, end - own.all, found);
    range.earlier += __reduce_add_sync(kAllLanes, lane.index < found ? own.earlier : 0);
    return found;
  }

  // For one warp. Leaves the next range in `range_`.
  __device__ void Narrow(Range range, int digit, Lane lane) {
    Tally group[1] = {};
    Gather(group, &groups_[digit][lane.index]);
    const int pair = Enter(range, group[0], lane) * kWarpThreads + lane.index;
    Tally bins[2] = {};
    Gather(bins, &bins_[digit][pair].x);
    const auto [first, second] = bins;
    const Tally both = {first.all + second.all, first.earlier + second.earlier};
    if (Enter(range, both, lane) != lane.index) return;
    const bool in_second = range.wanted > first.all;
    const Tally passed = in_second ? first : Tally{};
    range_ = {range.top - (static_cast<uint32_t>(2 * pair + in_second) << Shift(digit)),
              range.wanted - passed.all, range.earlier + passed.earlier,
              in_second ? second : first};
  }

  uint2 bins_[kDigits][kListThreads + 1];  // The last takes the ranks outside the range.
  uint32_t groups_[kDigits][kListWarps];
  Range range_;
};

}  // namespace mla::sm90::indexer
