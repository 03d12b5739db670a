// What both of the indexer's kernels ask of a warp.
#pragma once

#include "kernels/cuda/sm90/lane.cuh"

namespace mla::sm90::indexer {

__device__ inline Lane OwnLane() {
  return {Uniform(threadIdx.x / kWarpThreads), threadIdx.x % kWarpThreads};
}

// The sum over this lane and the lower ones.
__device__ inline uint32_t RunningSum(uint32_t value, Lane lane) {
#pragma unroll
  for (uint32_t distance = 1; distance < kWarpThreads; distance *= 2) {
    const uint32_t lower = __shfl_up_sync(kAllLanes, value, distance);
    if (lane.index >= distance) value += lower;
  }
  return value;
}

// The lowest lane that passes true, or -1.
__device__ inline int FirstLane(bool vote) { return __ffs(__ballot_sync(kAllLanes, vote)) - 1; }

}  // namespace mla::sm90::indexer
