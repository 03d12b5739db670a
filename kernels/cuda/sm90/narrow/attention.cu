// Split-KV attention for up to 32 queries an item: one persistent block an SM, whose warps form a
// pipeline.
//
//   4 load warps    tile of 64 rows: memory -> ring in shared memory
//   4 key warps     the first columns' share of the scores (fp8 and MXFP4 only)
//   4 score warps   scores[64 rows, N queries] = K * Q^T, then base-2 softmax weights
//   8 value warps   output[columns, N queries] += V^T * weights; 4 of them for 256 columns
//
// Rows lie on the long side of wgmma and queries on the short one, so N can be 16 or 32 with
// nothing padded. Rows are its A operand, which may come from registers, where they are widened.
// The roles meet only at the rings, so the next split's rows and queries arrive while the last
// one's output is stored.
//
// A row comes from memory once and from shared memory twice. Memory delivers one to an SM in 84
// cycles (bf16), 42 (fp8) or 22 (MXFP4), and is the limit in the first two. MXFP4 takes about 42:
// matrix instructions this short are far from the tensor cores' rate, and each pair of values
// needs 3.75 instructions to widen. Widening once is no faster, through shared memory or by
// movmatrix and mma.sync.
#include <algorithm>
#include <vector>

#include "kernels/cuda/sm90/launch.h"
#include "kernels/cuda/sm90/narrow/key_warps.cuh"
#include "kernels/cuda/sm90/narrow/load_warps.cuh"
#include "kernels/cuda/sm90/narrow/score_warps.cuh"
#include "kernels/cuda/sm90/narrow/value_warps.cuh"
#include "kernels/rows/shapes.h"

namespace mla::sm90::narrow {
namespace {

// The reduce's blocks would crowd onto an idle SM, and then share its bandwidth. A spare block
// keeps them spread by staying until they are placed, which is sooner than any worker ends.
__device__ void HoldPlace() {
  constexpr uint64_t kHoldNs = 3500;  // Measured on an H100.
  for (const uint64_t start = Nanoseconds(); Nanoseconds() - start < kHoldNs;) __nanosleep(200);
}

template <typename V>
__global__ __maxnreg__(V::kLaunchRegisters) void Attention(
    const __grid_constant__ AttendArgs args) {
  static_assert(sizeof(SharedState<V>) <= kMaxSharedBytes);
  extern __shared__ __align__(kSlabAlignment) uint8_t memory[];
  // Through a shuffle, or the compiler works the address out again at every use.
  auto& shared =
      *static_cast<SharedState<V>*>(__cvta_shared_to_generic(Uniform(SharedAddress(memory))));

  StartDependents();
  if (blockIdx.x >= args.plan.worker_count) return HoldPlace();
  const uint32_t warp = Uniform(threadIdx.x / kWarpThreads);
  const Lane lane = {warp % kGroupWarps, threadIdx.x % kWarpThreads};
  if (lane.index == 0) {
    constexpr int kValueThreads = V::kValueWarps * kWarpThreads;
    constexpr int kShareWarp = V::kStages < 8 ? 8 : V::kStages;
    static_assert(kShareWarp + SharedState<V>::kShares + V::kNotes <= V::kWarpgroups * kGroupWarps);
    shared.tile_ring.Init(warp, LoadWarp<V>::kFillArrivals, kValueThreads);
    shared.share_ring.Init(warp - kShareWarp, kWarpgroupThreads, kWarpgroupThreads);
    shared.note_ring.Init(warp - kShareWarp - shared.kShares, kWarpgroupThreads, kValueThreads);
  }
  const Split first = args.plan.splits[blockIdx.x];
  // Idle workers come last in a plan. Where most are idle, they leave their SMs to other streams.
  if (first.idle() && args.plan.splits[args.plan.worker_count / 2].idle()) return;
  __syncthreads();
  if (warp == (2 + V::kValueGroups) * kGroupWarps - 1)
    LoadWarp<V>::Prefetch(args, first, lane.index);

  const uint32_t warpgroup = warp / kGroupWarps;
  if (warpgroup == 0) {
    ChangeRegisters<V::kLaunchRegisters, V::kLoadRegisters>();
    LoadWarp<V>(args, shared, lane).Run(first);
  } else if (warpgroup == 1) {
    ChangeRegisters<V::kLaunchRegisters, V::kScoreRegisters>();
    ScoreWarp<V>(args, shared, lane).Run(first);
  } else if (warpgroup < 2 + V::kValueGroups) {
    ChangeRegisters<V::kLaunchRegisters, V::kValueRegisters>();
    ValueWarp<V>(args, shared, {warp % V::kValueWarps, lane.index}).Run(first);
  } else if constexpr (V::kHasKeyWarps) {
    ChangeRegisters<V::kLaunchRegisters, V::kKeyRegisters>();
    KeyWarp<V>(args, shared, lane).Run(first);
  }
}

struct Kernel {
  RowLayout rows;
  int queries;
  void (*entry)(AttendArgs);
  int threads;
  size_t shared_bytes;
};

template <RowLayout kRows, int kQueries>
constexpr Kernel KernelOf() {
  using V = Variant<kRows, kQueries>;
  return {kRows, kQueries, Attention<V>, V::kWarpgroups * kWarpgroupThreads,
          sizeof(SharedState<V>)};
}

template <RowShape kShape, KvFormat... kFormats>
void AddKernels(std::vector<Kernel>& kernels) {
  kernels.insert(kernels.end(), {KernelOf<PackedLayout(kFormats, kShape), 16>()...,
                                 KernelOf<PackedLayout(kFormats, kShape), 32>()...});
}

const std::vector<Kernel> kKernels = [] {
  std::vector<Kernel> kernels;
  for (const RowShape shape : kRowShapes) {
    WithShape(shape, [&]<RowShape kShape>() {
      AddKernels<kShape, KvFormat::kBf16, KvFormat::kFp8, KvFormat::kMxfp4>(kernels);
    });
  }
  return kernels;
}();

}  // namespace

cudaError_t PrepareAttention() {
  for (const Kernel& kernel : kKernels) {
    const cudaError_t error = cudaFuncSetAttribute(
        kernel.entry, cudaFuncAttributeMaxDynamicSharedMemorySize, kernel.shared_bytes);
    if (error != cudaSuccess) return error;
  }
  return cudaSuccess;
}

cudaError_t LaunchAttention(cudaStream_t stream, const AttendArgs& args, int multiprocessors) {
  // Where many SMs are idle, holding them gains next to nothing, so other streams keep them.
  const bool holds = args.plan.merge_count > 0 && 4 * args.plan.worker_count >= 3 * multiprocessors;
  const int blocks = std::max(args.plan.worker_count, holds ? multiprocessors : 0);
  for (const Kernel& kernel : kKernels) {
    if (kernel.rows.SameRows(args.cache.layout) && kernel.queries == args.plan.group_queries) {
      const cudaLaunchConfig_t config = {dim3(blocks), dim3(kernel.threads), kernel.shared_bytes,
                                         stream};
      return LaunchKernel(config, kernel.entry, args);
    }
  }
  return cudaErrorInvalidValue;
}

}  // namespace mla::sm90::narrow
