// Split-KV attention for sm90: one persistent block an SM, whose warps form a pipeline.
//
//   4 load warps    tile of 64 rows: memory -> ring in shared memory, by bulk copy
//   4 score warps   scores[64 rows, N queries] = K * Q^T, then base-2 softmax weights in bf16
//   8 value warps   output[512, N queries] += V^T * weights
//
// Rows lie on the long side of wgmma and queries on the short one, so N can be 16, 32 or 64 with
// nothing padded. Rows are its A operand: they pass through registers, where they are widened.
// The roles meet only at the rings, so the next split's rows and queries arrive while the last
// one's output is stored.
//
// A row comes from memory once and from shared memory twice. At N = 16 it needs 8.5 cycles of an
// SM's tensor cores, while memory delivers one in 84 (bf16), 42 (fp8) or 22 (MXFP4): memory is the
// limit, except that MXFP4 is bound by the 3.75 instructions that widen each pair of values.
#include "kernels/sm90/launch.h"
#include "kernels/sm90/load_warps.cuh"
#include "kernels/sm90/score_warps.cuh"
#include "kernels/sm90/value_warps.cuh"

namespace mla::sm90 {
namespace {

constexpr int kThreads = (kLoadWarps + kScoreWarps + kValueWarps) * kWarpThreads;
constexpr size_t kMaxSharedBytes = 227 * 1024;

// The narrow kernel leaves registers free, so that the reduce's blocks can already be resident.
constexpr int Registers(int queries) { return queries == 16 ? 96 : 128; }

template <KvFormat kFormat, int kQueries>
__global__ __maxnreg__(Registers(kQueries)) void Attention(
    const __grid_constant__ AttendArgs args) {
  using Shared = SharedState<kFormat, kQueries>;
  static_assert(sizeof(Shared) <= kMaxSharedBytes);
  extern __shared__ __align__(kSlabAlignment) uint8_t memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);

  const Split first = args.splits[blockIdx.x];
  if (threadIdx.x == 0) {
    shared.tile_ring.Init(1, kValueWarps);
    shared.note_ring.Init(kScoreWarps, kValueWarps);
    FenceAsyncProxy();
  }
  __syncthreads();
  StartDependents();

  // The shuffle tells the compiler that the whole warp takes the same branch.
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpThreads, 0);
  const int index = threadIdx.x % kWarpThreads;
  // At N = 64 the output alone fills 128 registers of each value thread.
  constexpr bool kRebalance = kQueries == 64;
  if (warp < kLoadWarps) {
    if constexpr (kRebalance) ShrinkRegisters<40>();
    LoadWarp<kFormat, kQueries>(args, shared, {warp, index}).Run(first);
  } else if (warp < kLoadWarps + kScoreWarps) {
    if constexpr (kRebalance) ShrinkRegisters<120>();
    ScoreWarp<kFormat, kQueries>(args, shared, {warp - kLoadWarps, index}).Run(first);
  } else {
    if constexpr (kRebalance) GrowRegisters<176>();
    ValueWarp<kFormat, kQueries>(args, shared, {warp - kLoadWarps - kScoreWarps, index}).Run(first);
  }
}

struct Variant {
  KvFormat format;
  int queries;
  void (*kernel)(AttendArgs);
  int shared_bytes;
};

template <KvFormat kFormat, int kQueries>
constexpr Variant kVariant = {kFormat, kQueries, Attention<kFormat, kQueries>,
                              sizeof(SharedState<kFormat, kQueries>)};

const Variant kVariants[] = {
    kVariant<KvFormat::kBf16, 16>,  kVariant<KvFormat::kBf16, 32>,  kVariant<KvFormat::kBf16, 64>,
    kVariant<KvFormat::kFp8, 16>,   kVariant<KvFormat::kFp8, 32>,   kVariant<KvFormat::kFp8, 64>,
    kVariant<KvFormat::kMxfp4, 16>, kVariant<KvFormat::kMxfp4, 32>, kVariant<KvFormat::kMxfp4, 64>,
};

}  // namespace

cudaError_t PrepareAttention() {
  for (const Variant& variant : kVariants) {
    const cudaError_t error = cudaFuncSetAttribute(
        variant.kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, variant.shared_bytes);
    if (error != cudaSuccess) return error;
  }
  return cudaSuccess;
}

cudaError_t LaunchAttention(cudaStream_t stream, const AttendArgs& args) {
  for (const Variant& variant : kVariants) {
    if (variant.format != args.cache.format || variant.queries != args.group_queries) continue;
    const cudaLaunchConfig_t config = {dim3(args.worker_count), dim3(kThreads),
                                       static_cast<size_t>(variant.shared_bytes), stream};
    return cudaLaunchKernelEx(&config, variant.kernel, args);
  }
  return cudaErrorInvalidValue;
}

}  // namespace mla::sm90
