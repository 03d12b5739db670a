// The sm90 kernels, as the host sees them. Each launch returns without waiting.
#pragma once

#include <cuda_runtime_api.h>

#include <initializer_list>
#include <span>

#include "kernels/args.h"
#include "kernels/cuda/sm90/kernel_choice.h"

namespace mla::sm90 {

inline constexpr size_t kMaxParameters = 2;
inline constexpr size_t kMaxParameterBytes = 256;
cudaError_t LaunchOrHold(const cudaLaunchConfig_t& config, const void* kernel,
                         std::initializer_list<std::span<const std::byte>> parameters);

// As cudaLaunchKernelEx with at most one attribute, but a Bundler can take the launch.
template <typename... Parameters>
cudaError_t LaunchKernel(const cudaLaunchConfig_t& config, void (*kernel)(Parameters...),
                         const Parameters&... parameters) {
  static_assert(sizeof...(Parameters) <= kMaxParameters);
  static_assert(((sizeof(Parameters) <= kMaxParameterBytes) && ...));
  return LaunchOrHold(config, reinterpret_cast<const void*>(kernel),
                      {std::as_bytes(std::span(&parameters, 1))...});
}

// A layout as a type: nvcc cannot launch a kernel whose own template argument is a struct's value.
template <RowLayout kLayout>
struct Rows {
  static constexpr RowLayout kRows = kLayout;
};

inline constexpr int kReduceRegisters = 72;
inline constexpr int kSmallReduceThreads = 128;

// PrepareAttention loads the kernels and grants them their shared memory: once, before any launch.
namespace narrow {
cudaError_t PrepareAttention();
cudaError_t LaunchAttention(cudaStream_t stream, const AttendArgs& args, int multiprocessors);

// Whether a small block of the reduce fits on an SM beside this kernel's.
constexpr bool LeavesRoomForReduce(const RowLayout& rows, int queries) {
  return queries == 16 || rows.format == KvFormat::kBf16 || rows.value_width == 256;
}
}  // namespace narrow

namespace wide {
cudaError_t PrepareAttention();
// A bf16 layout with kF16 stands for rows and queries that are f16. That one runs any kernel's
// plan.
cudaError_t LaunchAttention(cudaStream_t stream, const AttendArgs& args, Arithmetic arithmetic);
}  // namespace wide

// Must directly follow LaunchAttention, whose tail it overlaps.
cudaError_t LaunchReduce(cudaStream_t stream, const AttendArgs& args, bool after_wide,
                         int multiprocessors);

cudaError_t LaunchUpdateTable(cudaStream_t stream, const UpdateTableArgs& args);
cudaError_t LaunchCopyPages(cudaStream_t stream, const CopyPagesArgs& args);
cudaError_t LaunchWriteRows(cudaStream_t stream, const TransferArgs& args);
cudaError_t LaunchReadRows(cudaStream_t stream, const TransferArgs& args);
cudaError_t LaunchLocateRows(cudaStream_t stream, const LocateRowsArgs& args);

cudaError_t LaunchPinnedCopies(cudaStream_t stream, const PinnedCopy* copies, int count);

cudaError_t LaunchStreamRead(cudaStream_t stream, const void* from, size_t bytes);

}  // namespace mla::sm90
