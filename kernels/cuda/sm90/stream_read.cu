// Only reads memory: the floor that the benchmark compares attention with.
#include "kernels/cuda/sm90/launch.h"

namespace mla::sm90 {
namespace {

constexpr int kThreads = 256;
constexpr int kLoads = 4;  // In flight for each thread.

// Gives the loads a use that the compiler cannot rule out.
__device__ uint32_t sink;

__global__ __launch_bounds__(kThreads) void StreamRead(const uint4* from, size_t count) {
  uint32_t folded = 0;
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    const size_t index = (size_t{blockIdx.x} * kLoads + i) * kThreads + threadIdx.x;
    const uint4 words = index < count ? __ldcs(from + index) : uint4{};
    folded ^= words.x ^ words.y ^ words.z ^ words.w;
  }
  if (folded == 0x9e3779b9) sink = folded;
}

}  // namespace

cudaError_t LaunchStreamRead(cudaStream_t stream, const void* from, size_t bytes) {
  const size_t count = bytes / sizeof(uint4);
  const cudaLaunchConfig_t config = {dim3(count / (kLoads * kThreads) + 1), dim3(kThreads), 0,
                                     stream};
  return cudaLaunchKernelEx(&config, StreamRead, static_cast<const uint4*>(from), count);
}

}  // namespace mla::sm90
