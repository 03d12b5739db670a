// Merges split groups' partials into their outputs.
//
// The partials are in L2, so the time is latency: the launch overlaps the attention kernel, and
// every thread issues all its loads at once. The more splits there are, the more threads share each
// column.
#include <algorithm>

#include "kernels/sm90/launch.h"
#include "kernels/sm90/output.cuh"

namespace mla::sm90 {
namespace {

constexpr int kThreads = 128;
constexpr int kQuads = kLatentValues / 4;  // A thread takes four of a partial's values.
constexpr int kBatch = 9;                  // Splits that a thread loads at once.
constexpr int kMaxSharers = kThreads / kSpanLanes;

// A weighted sum of partials, with weights relative to 2^reference.
struct Blend {
  float reference = kLowestScore;
  float total = 0;
  float4 values = {};

  __device__ void Raise(float to) {
    to = fmaxf(to, reference);
    const float factor = Exp2(reference - to);
    reference = to;
    total *= factor;
    values = {values.x * factor, values.y * factor, values.z * factor, values.w * factor};
  }

  // `lse` must not be above the reference.
  __device__ void Add(float lse, float weight, float4 more) {
    const float factor = Exp2(lse - reference);
    total += factor * weight;
    values = {values.x + factor * more.x, values.y + factor * more.y, values.z + factor * more.z,
              values.w + factor * more.w};
  }
};

// Block (merge, query, slice of the columns). `kSharers` threads share each quad's splits.
template <KvFormat kFormat, int kSharers>
__global__ __launch_bounds__(kThreads) void Reduce(const __grid_constant__ AttendArgs args) {
  constexpr int kBlockQuads = kThreads / kSharers;
  const Merge merge = args.merges[blockIdx.x];
  const int query = blockIdx.y;
  const int quad = blockIdx.z * kBlockQuads + threadIdx.x % kBlockQuads;
  const int sharer = threadIdx.x / kBlockQuads;
  // Some block must wait even if every merge is empty, or later work could overtake attention.
  if (query >= merge.query_count && blockIdx.x > 0) return;
  WaitForPrimary();
  if (query >= merge.query_count) return;

  Blend blend;
  for (int first = sharer; first < merge.split_count; first += kBatch * kSharers) {
    float lse[kBatch];
    float4 values[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int split = first + i * kSharers;
      const int64_t partial = merge.partial_begin + split * merge.query_count + query;
      const auto* from = reinterpret_cast<const float4*>(args.partial_output);
      const bool present = split < merge.split_count;
      lse[i] = present ? __ldcg(args.partial_lse + partial) : -INFINITY;
      values[i] = present ? __ldcg(from + partial * kQuads + quad) : float4{};
    }
    float largest = kLowestScore;
#pragma unroll
    for (const float one : lse) largest = fmaxf(largest, one);
    blend.Raise(largest);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) blend.Add(lse[i], 1, values[i]);
  }

  if constexpr (kSharers > 1) {
    __shared__ float2 weights[kThreads];
    __shared__ float4 values[kThreads];
    weights[threadIdx.x] = {blend.reference, blend.total};
    values[threadIdx.x] = blend.values;
    __syncthreads();
    if (sharer > 0) return;
    float largest = kLowestScore;
#pragma unroll
    for (int i = 1; i < kSharers; ++i) largest = fmaxf(largest, weights[i * kBlockQuads].x);
    blend.Raise(largest);
#pragma unroll
    for (int i = 1; i < kSharers; ++i) {
      const int other = i * kBlockQuads + threadIdx.x;
      blend.Add(weights[other].x, weights[other].y, values[other]);
    }
  }

  const int64_t to = merge.query_begin + query;
  const float factor = blend.total == 0 ? 0 : Reciprocal(blend.total);
  StoreOutput<kFormat>(args.output + to * kLatentValues + quad / kSpanLanes * kSpanColumns,
                       quad % kSpanLanes,
                       {blend.values.x * factor, blend.values.y * factor, blend.values.z * factor,
                        blend.values.w * factor});
  if (quad == 0) args.lse[to] = (blend.reference + __log2f(blend.total)) * kLn2;
}

template <KvFormat kFormat, int kSharers = 1>
cudaError_t Launch(cudaStream_t stream, const AttendArgs& args) {
  if constexpr (kSharers < kMaxSharers) {
    if (args.max_split_count > kBatch * kSharers)
      return Launch<kFormat, 4 * kSharers>(stream, args);
  }
  cudaLaunchAttribute dependent = {cudaLaunchAttributeProgrammaticStreamSerialization};
  dependent.val.programmaticStreamSerializationAllowed = 1;
  const dim3 grid(args.merge_count, std::min(args.group_queries, args.max_queries),
                  kQuads * kSharers / kThreads);
  const cudaLaunchConfig_t config = {grid, dim3(kThreads), 0, stream, &dependent, 1};
  return cudaLaunchKernelEx(&config, Reduce<kFormat, kSharers>, args);
}

}  // namespace

cudaError_t LaunchReduce(cudaStream_t stream, const AttendArgs& args) {
  switch (args.cache.format) {
    case KvFormat::kBf16:
      return Launch<KvFormat::kBf16>(stream, args);
    case KvFormat::kFp8:
      return Launch<KvFormat::kFp8>(stream, args);
    default:
      return Launch<KvFormat::kMxfp4>(stream, args);
  }
}

}  // namespace mla::sm90
