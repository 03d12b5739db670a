// Copies between pinned host memory and the device, with the SMs' own loads and stores.
//
// One launch moves many ranges, and the stream never has to hand over to a copy engine and back.
// The ranges travel in the launch's parameters, so a short copy is one round trip over the bus.
#include <algorithm>

#include "kernels/cuda/sm90/launch.h"

namespace mla::sm90 {
namespace {

constexpr int kThreads = 256;
// 256 KiB in flight, which is more than PCIe 5 moves in a round trip.
constexpr size_t kMaxBlocks = 64;

template <int kCount>
struct Copies {
  PinnedCopy list[kCount];
};

// Block (part, copy).
template <int kCount>
__global__ __launch_bounds__(kThreads) void Copy(const __grid_constant__ Copies<kCount> copies) {
  const PinnedCopy& copy = copies.list[blockIdx.y];
  const size_t count = copy.bytes / sizeof(uint4);
  for (size_t i = blockIdx.x * kThreads + threadIdx.x; i < count; i += gridDim.x * kThreads) {
    reinterpret_cast<uint4*>(copy.to)[i] = reinterpret_cast<const uint4*>(copy.from)[i];
  }
}

template <int kCount>
cudaError_t Launch(cudaStream_t stream, const PinnedCopy* copies, int count) {
  Copies<kCount> parameters = {};
  size_t longest = 1;
  for (int i = 0; i < count; ++i) {
    parameters.list[i] = copies[i];
    longest = std::max(longest, copies[i].bytes);
  }
  const size_t blocks = std::min(kMaxBlocks, (longest - 1) / (kThreads * sizeof(uint4)) + 1);
  const cudaLaunchConfig_t config = {dim3(blocks, count), dim3(kThreads), 0, stream};
  return cudaLaunchKernelEx(&config, Copy<kCount>, parameters);
}

}  // namespace

cudaError_t LaunchPinnedCopies(cudaStream_t stream, const PinnedCopy* copies, int count) {
  constexpr int kFew = 8;
  constexpr int kMany = 128;
  if (count <= kFew) return Launch<kFew>(stream, copies, count);
  for (int first = 0; first < count; first += kMany) {
    const cudaError_t error = Launch<kMany>(stream, copies + first, std::min(kMany, count - first));
    if (error != cudaSuccess) return error;
  }
  return cudaSuccess;
}

}  // namespace mla::sm90
