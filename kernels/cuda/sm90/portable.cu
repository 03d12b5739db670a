// Runs the kernels of kernels/portable.
#include "kernels/cuda/sm90/launch.h"
#include "kernels/cuda/sm90/portable.h"
#include "kernels/cuda/sm90/ptx.cuh"
#include "kernels/portable/catalog.h"

namespace mla::sm90 {
namespace {

template <int kThreads>
struct Block {
  __device__ static int index() { return blockIdx.x; }
  __device__ static int thread() { return threadIdx.x; }
  __device__ static int threads() { return kThreads; }
  __device__ static void Meet() { __syncthreads(); }
};

// The planners are short, and may follow one another. So each is launched while the kernel before
// it ends, and then waits for that.
template <typename Kernel>
constexpr bool kStartsEarly =
    std::is_same_v<Kernel, portable::PlanStep> || std::is_same_v<Kernel, portable::DealInvariant> ||
    std::is_same_v<Kernel, portable::CompactLists>;

// With two blocks on each SM, those that plan 256 items all start at once.
template <typename Kernel>
__global__ __launch_bounds__(Kernel::kThreads,
                             2) void Portable(const __grid_constant__ typename Kernel::Args args) {
  __shared__ typename Kernel::Notes notes;
  if constexpr (kStartsEarly<Kernel>) WaitForPrimary();
  if constexpr (std::is_same_v<Kernel, portable::CompactLists>) StartDependents();
  Kernel::Run(Block<Kernel::kThreads>(), args, notes);
}

struct Launch {
  cudaStream_t stream;
  int blocks;
  const void* args;

  template <typename Kernel>
  cudaError_t operator()() const {
    cudaLaunchAttribute early = {cudaLaunchAttributeProgrammaticStreamSerialization};
    early.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config = {dim3(blocks), dim3(Kernel::kThreads), 0, stream,
                                       &early,       kStartsEarly<Kernel>};
    return LaunchKernel(config, Portable<Kernel>, *static_cast<const typename Kernel::Args*>(args));
  }
};

}  // namespace

cudaError_t LaunchPortable(cudaStream_t stream, PortableKernel kernel, int blocks,
                           const void* args) {
  return portable::WithKernel(kernel, Launch{stream, blocks, args});
}

}  // namespace mla::sm90
