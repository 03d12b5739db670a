// Which rows a block scores. Only the device knows the lengths, so each warp works that out.
//
// Each row of the grid serves a *team* of tokens, and gives each token blocks in proportion to its
// length. A token's blocks take its *steps* in turn. So all tokens pass through their rows at one
// pace, and those of one sequence find each other's keys in L2.
#pragma once

#include "kernels/cuda/sm90/index/warp.cuh"
#include "kernels/portable/ranks.h"

namespace mla::sm90::indexer {

inline constexpr int kStepRows = kWarpgroupThreads;
inline constexpr int kTeamTokens = 256;

struct Share {
  int32_t token;
  int32_t visible;
  int32_t first_row;  // Of the first step.
  int32_t row_pitch;  // From one step to the next.
  int32_t steps;      // 0 for a block that has no work.
};

// Rounding up can cost a block for each token, so FindShare needs more blocks than tokens.
inline dim3 ShareGrid(const ChooseRowsArgs& args, int resident_blocks) {
  const int64_t tokens = portable::Min(args.tokens, kTeamTokens);
  const int64_t most = tokens * (portable::DivideUp(args.max_visible, kStepRows) + 1);
  return dim3(portable::Min(most, portable::Max<int64_t>(resident_blocks, 2 * tokens)),
              portable::DivideUp(args.tokens, kTeamTokens));
}

__device__ inline Share FindShare(const ChooseRowsArgs& args, Lane lane) {
  using portable::DivideUp;
  constexpr int kLaneTokens = kTeamTokens / kWarpThreads;
  const int32_t first = blockIdx.y * kTeamTokens;
  const int32_t tokens = min(args.tokens - first, kTeamTokens);
  uint32_t rows[kLaneTokens];
  uint32_t steps = 0;  // At most 2^31 in a team.
#pragma unroll
  for (int i = 0; i < kLaneTokens; ++i) {
    const int32_t member = i * kWarpThreads + lane.index;
    const int32_t visible = member < tokens ? args.visible[first + member] : 0;
    rows[i] = portable::IsRanked(args, visible) ? visible : 0;
    steps += DivideUp<uint32_t>(rows[i], kStepRows);
  }
  const uint32_t quota = max(DivideUp(__reduce_add_sync(kAllLanes, steps), gridDim.x - tokens), 1u);

  uint32_t block = blockIdx.x;  // Counted from the first that no earlier token has taken.
#pragma unroll
  for (int i = 0; i < kLaneTokens; ++i) {
    if (i * kWarpThreads >= tokens) break;
    const uint32_t blocks = DivideUp(DivideUp<uint32_t>(rows[i], kStepRows), quota);
    const uint32_t end = RunningSum(blocks, lane);
    if (const int owner = FirstLane(block < end); owner >= 0) {
      const int32_t visible = __shfl_sync(kAllLanes, rows[i], owner);
      const int32_t first_row = __shfl_sync(kAllLanes, block - (end - blocks), owner) * kStepRows;
      const int32_t pitch = __shfl_sync(kAllLanes, blocks, owner) * kStepRows;
      return {first + i * kWarpThreads + owner, visible, first_row, pitch,
              DivideUp(visible - first_row, pitch)};
    }
    block -= __shfl_sync(kAllLanes, end, kWarpThreads - 1);
  }
  return {};
}

}  // namespace mla::sm90::indexer
