// A thread's place in a kernel whose warpgroups have different roles.
#pragma once

#include <stdint.h>

#include "kernels/cuda/sm90/ptx.cuh"

namespace mla::sm90 {

inline constexpr int kGroupWarps = kWarpgroupThreads / kWarpThreads;

struct Lane {
  uint32_t warp;  // Within its role.
  uint32_t index;

  // These keep the compiler from working out addresses that depend on the lane any earlier than
  // this. Those of code that runs once a split would otherwise take the inner loop's registers.
  // Forget frees the index's own register too, but then waits for a slow special register.
  __device__ void Hide() { asm volatile("" : "+r"(index)); }
  __device__ void Forget() { asm volatile("mov.u32 %0, %%laneid;" : "=r"(index)); }

  __device__ uint32_t thread() const { return warp * kWarpThreads + index; }
  // In a matrix operand, the four lanes of *quad* g share rows g and g + 8, and c counts them.
  __device__ uint32_t g() const { return index / 4; }
  __device__ uint32_t c() const { return index % 4; }
};

// The shuffle tells the compiler that the whole warp has the same value.
template <typename T>
__device__ inline T Uniform(T value) {
  return __shfl_sync(kAllLanes, value, 0);
}

__device__ inline float QuadMax(float value) {
  value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, 1));
  return fmaxf(value, __shfl_xor_sync(kAllLanes, value, 2));
}

__device__ inline float QuadSum(float value) {
  value += __shfl_xor_sync(kAllLanes, value, 1);
  return value + __shfl_xor_sync(kAllLanes, value, 2);
}

}  // namespace mla::sm90
