// Split-KV attention for more than 32 queries an item: one persistent block an SM, 64 queries a
// block.
//
//   4 score warps       scores[64 queries, 64 rows] = Q * K^T, then base-2 softmax weights
//   2 x 4 value warps   output[64 queries, half the columns] += weights * V; they also load the
//   rows
//
// Queries lie on the 64-row side of wgmma, and stay in the score warps' registers. Rows are the B
// operand of both products, straight from shared memory. A query's softmax is one quad's affair.
//
// In 16 bits a tile needs 2,176 cycles of the tensor cores, and the card then runs into its power
// limit. While the tensor cores work, other instructions issue at less than half their usual rate.
// So the design spends as few of them, and as few bytes of shared memory, as it can.
#include <vector>

#include "kernels/cuda/sm90/launch.h"
#include "kernels/cuda/sm90/wide/score_warps.cuh"
#include "kernels/cuda/sm90/wide/value_warps.cuh"
#include "kernels/rows/shapes.h"

namespace mla::sm90::wide {
namespace {

template <typename V>
__global__ __maxnreg__(kLaunchRegisters) void Attention(const __grid_constant__ AttendArgs args,
                                                        const __grid_constant__ CUtensorMap rows) {
  static_assert(sizeof(SharedState<V>) <= kMaxSharedBytes);
  extern __shared__ __align__(kSlabAlignment) uint8_t memory[];
  auto& shared = *reinterpret_cast<SharedState<V>*>(memory);

  StartDependents();
  if (blockIdx.x >= args.plan.worker_count) return;  // It only completes a cluster.
  const bool idle = args.plan.splits[blockIdx.x].idle();
  const uint32_t warp = Uniform(threadIdx.x / kWarpThreads);
  const uint32_t warpgroup = warp / kGroupWarps;
  // Through a shuffle, or the compiler reads the slow special register again at every use.
  const Lane lane = {warp % kGroupWarps, __shfl_xor_sync(kAllLanes, threadIdx.x % kWarpThreads, 0)};
  if (lane.index == 0) {
    // Barriers are slow to set up, so the warps share the job.
    if (warp < V::kHalves) shared.filled[warp].Init(kWarpgroupThreads);
    if (warpgroup == 1 && lane.warp >= 2)
      shared.note_read[lane.warp % 2].Init(2 * kWarpgroupThreads);
    if (warpgroup == 2) shared.weighed[lane.warp / 2][lane.warp % 2].Init(kWarpgroupThreads);
    if (V::kWidens && warpgroup < 2) shared.staged[warpgroup][lane.warp].Init(kWarpThreads);
    if (V::kPairs && warp < V::kHalves) shared.other_is_ready[warp].Init(1);
    FenceAsyncProxy();
  }
  if (V::kScaled && !V::kCodes && threadIdx.x < kScaleBuffers * kTileRows) {
    shared.row_scales[threadIdx.x / kTileRows][threadIdx.x % kTileRows] = 1;
  }
  if (V::kPairs && ClusterBlocks() == 2) {
    ClusterSync();
  } else {
    __syncthreads();
  }
  if (Uniform(idle)) return;

  if (warpgroup == 2) {
    ChangeRegisters<kLaunchRegisters, kScoreRegisters>();
    ScoreWarp<V>(args, shared, lane).Run();
  } else {
    ChangeRegisters<kLaunchRegisters, kValueRegisters>();
    ValueWarp<V>(args, rows, shared, warpgroup, lane).Run();
  }
}

struct Kernel {
  RowLayout rows;
  Arithmetic arithmetic;
  void (*entry)(AttendArgs, CUtensorMap);
  size_t shared_bytes;
  Box box;
  bool pairs;
};

template <RowLayout kRows, Arithmetic kArithmetic>
constexpr Kernel KernelOf() {
  using V = Variant<kRows, kArithmetic>;
  return {kRows, kArithmetic, Attention<V>, sizeof(SharedState<V>), V::kBox, V::kPairs};
}

template <RowShape kShape>
void AddKernels(std::vector<Kernel>& kernels) {
  constexpr RowLayout kBf16 = PackedLayout(KvFormat::kBf16, kShape);
  constexpr RowLayout kFp8 = PackedLayout(KvFormat::kFp8, kShape);
  kernels.insert(kernels.end(),
                 {KernelOf<kBf16, Arithmetic::kTwoBf16>(), KernelOf<kBf16, Arithmetic::kBf16>(),
                  KernelOf<kBf16, Arithmetic::kF16>(), KernelOf<kFp8, Arithmetic::kF16>(),
                  KernelOf<PackedLayout(KvFormat::kMxfp4, kShape), Arithmetic::kF16>()});
  if constexpr (WideArithmetic(kFp8, Precision::kFp8) == Arithmetic::kFp8) {
    kernels.push_back(KernelOf<kFp8, Arithmetic::kFp8>());
  }
}

const std::vector<Kernel> kKernels = [] {
  std::vector<Kernel> kernels = {KernelOf<kFlashMlaRows, Arithmetic::kF16>()};
  for (const RowShape shape : kRowShapes) {
    WithShape(shape, [&]<RowShape kShape>() { AddKernels<kShape>(kernels); });
  }
  return kernels;
}();

cudaError_t Launch(cudaStream_t stream, const AttendArgs& args, const Kernel& kernel) {
  CUtensorMap rows = {};
  if (args.cache.rows != nullptr) {  // A batch of empty items may have no cache at all.
    if (const cudaError_t error = DescribeRows(rows, args.cache, kernel.box); error != cudaSuccess)
      return error;
  }
  const bool pairs = kernel.pairs && args.plan.max_queries > kWideQueries;
  const int blocks = args.plan.worker_count + (pairs ? args.plan.worker_count % 2 : 0);
  cudaLaunchAttribute cluster = {cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {2, 1, 1};
  const cudaLaunchConfig_t config = {
      dim3(blocks),   dim3(3 * kWarpgroupThreads), kernel.shared_bytes, stream, &cluster,
      pairs ? 1u : 0u};
  return LaunchKernel(config, kernel.entry, args, rows);
}

}  // namespace

cudaError_t PrepareAttention() {
  for (const Kernel& kernel : kKernels) {
    const cudaError_t error = cudaFuncSetAttribute(
        kernel.entry, cudaFuncAttributeMaxDynamicSharedMemorySize, kernel.shared_bytes);
    if (error != cudaSuccess) return error;
  }
  return cudaSuccess;
}

cudaError_t LaunchAttention(cudaStream_t stream, const AttendArgs& args, Arithmetic arithmetic) {
  for (const Kernel& kernel : kKernels) {
    if (kernel.rows.SameRows(args.cache.layout) && kernel.arithmetic == arithmetic) {
      return Launch(stream, args, kernel);
    }
  }
  return cudaErrorInvalidValue;
}

}  // namespace mla::sm90::wide
