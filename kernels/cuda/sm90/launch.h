// The sm90 kernels, as the host sees them. Each launch returns without waiting.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/args.h"

namespace mla::sm90 {

inline constexpr int kTileRows = 64;

// A layout as a type: nvcc cannot launch a kernel whose own template argument is a struct's value.
template <RowLayout kLayout>
struct Rows {
  static constexpr RowLayout kRows = kLayout;
};

// The narrowest attention kernel that serves `queries` queries in one pass, or else the widest.
constexpr int GroupQueries(int queries) { return queries <= 16 ? 16 : queries <= 32 ? 32 : 64; }

// The bf16 terms of each softmax weight. Dropping the second pays only in the widest kernel.
constexpr int WeightTerms(int group_queries, Precision precision) {
  return group_queries == 64 && AllowsRoundedQuery(precision) ? 1 : 2;
}

// Loads the attention kernels and grants them their shared memory. Once, before any launch.
cudaError_t PrepareAttention();

cudaError_t LaunchAttention(cudaStream_t stream, const AttendArgs& args, int multiprocessors);
// Must directly follow LaunchAttention, whose tail it overlaps.
cudaError_t LaunchReduce(cudaStream_t stream, const AttendArgs& args, int multiprocessors);

cudaError_t LaunchUpdateTable(cudaStream_t stream, const UpdateTableArgs& args);
cudaError_t LaunchCopyPages(cudaStream_t stream, const CopyPagesArgs& args);
cudaError_t LaunchWriteRows(cudaStream_t stream, const TransferArgs& args);
cudaError_t LaunchReadRows(cudaStream_t stream, const TransferArgs& args);
cudaError_t LaunchLocateRows(cudaStream_t stream, const LocateRowsArgs& args);

cudaError_t LaunchPinnedCopies(cudaStream_t stream, const PinnedCopy* copies, int count);

cudaError_t LaunchStreamRead(cudaStream_t stream, const void* from, size_t bytes);

}  // namespace mla::sm90
