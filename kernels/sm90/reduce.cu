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
constexpr int kRegisters = 72;  // What the attention kernels for 16 queries leave free.

// A weighted sum of partials, with weights relative to 2^reference.
struct Blend {
  float reference = kLowestScore;
  float total = 0;
  Octet sum = {};

  __device__ void Raise(float to) {
    to = fmaxf(to, reference);
    const float factor = Exp2(reference - to);
    reference = to;
    total *= factor;
#pragma unroll
    for (float& value : sum.values) value *= factor;
  }

  // Its log-sum-exp must not be above the reference.
  __device__ void Add(const PackedOctet& partial) {
    const float weight = Exp2(partial.lse_and_scale.x - reference);
    const float factor = weight * partial.lse_and_scale.y;
    const Octet fractions = Fractions(partial);
    total += weight;
#pragma unroll
    for (int i = 0; i < kOctetValues; ++i) sum.values[i] += factor * fractions.values[i];
  }
};

// Blends `count` partials that lie `stride` apart: the first `kBatch` at once, then any more.
template <int kBatch>
__device__ Blend Gather(const Partial* next, int stride, int count, uint32_t octet) {
  PackedOctet batch[kBatch];
#pragma unroll
  for (int i = 0; i < kBatch; ++i, next += stride) {
    batch[i] = i < count ? next->Load(octet) : PackedOctet{{}, {-INFINITY, 0}};
  }
  Blend blend;
#pragma unroll
  for (const PackedOctet& one : batch)
    blend.reference = fmaxf(blend.reference, one.lse_and_scale.x);
#pragma unroll
  for (const PackedOctet& one : batch) blend.Add(one);
#pragma unroll 1
  for (int i = kBatch; i < count; ++i, next += stride) {
    const PackedOctet one = next->Load(octet);
    blend.Raise(one.lse_and_scale.x);
    blend.Add(one);
  }
  return blend;
}

// Gives all `kSharers` lanes that share an octet the sum of their blends.
template <int kSharers>
__device__ void Pool(Blend& blend) {
  constexpr int kFirstStep = kWarpThreads / kSharers;
  float largest = blend.reference;
#pragma unroll
  for (int step = kFirstStep; step < kWarpThreads; step *= 2) {
    largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, step));
  }
  if (kSharers > 1) blend.Raise(largest);
#pragma unroll
  for (int step = kFirstStep; step < kWarpThreads; step *= 2) {
    blend.total += __shfl_xor_sync(kAllLanes, blend.total, step);
#pragma unroll
    for (float& value : blend.sum.values) value += __shfl_xor_sync(kAllLanes, value, step);
  }
}

// Block (merge, run of its queries' octets). `kSharers` lanes share each octet's splits.
template <KvFormat kFormat, int kSharers, int kBatch>
__global__ __maxnreg__(kRegisters) void Reduce(const __grid_constant__ AttendArgs args) {
  constexpr uint32_t kWarpShare = kWarpThreads / kSharers;
  const Merge merge = args.merges[blockIdx.x];
  const uint32_t warp = (blockIdx.y * kThreads + threadIdx.x) / kWarpThreads;
  const int query = warp * kWarpShare / kOctets;
  const uint32_t octet = warp * kWarpShare % kOctets + threadIdx.x % kWarpShare;
  const int sharer = threadIdx.x % kWarpThreads / kWarpShare;
  // Some block must wait even if every merge is empty, or later work could overtake attention.
  const bool idle = query >= merge.query_count;
  if (idle && blockIdx.x > 0) return;
  const Partial* first =
      PartialsOf(args) + merge.partial_begin + sharer * merge.query_count + query;
  const int count = (merge.split_count - sharer + kSharers - 1) / kSharers;

  // The first round touches no memory. It fetches the instructions while attention still runs.
#pragma unroll 1
  for (int round = 0; round < 2; ++round) {
    if (round == 1) WaitForPrimary();
    const bool live = round == 1 && !idle;
    asm volatile("" : "+l"(first));  // Or every address is worked out before the loop, and spills.
    Blend blend = Gather<kBatch>(first, kSharers * merge.query_count, live ? count : 0, octet);
    Pool<kSharers>(blend);
    if (live && sharer == 0) {
      StoreOutput<kFormat>(args, merge.query_begin + query, octet,
                           {blend.sum, blend.total == 0 ? 0 : Reciprocal(blend.total),
                            blend.reference + Log2(blend.total)});
    }
  }
}

template <KvFormat kFormat, int kSharers, int kBatch>
cudaError_t Launch(cudaStream_t stream, const AttendArgs& args) {
  cudaLaunchAttribute dependent = {cudaLaunchAttributeProgrammaticStreamSerialization};
  dependent.val.programmaticStreamSerializationAllowed = 1;
  const int threads = std::min(args.group_queries, args.max_queries) * kOctets * kSharers;
  const dim3 grid(args.merge_count, (threads + kThreads - 1) / kThreads);
  const cudaLaunchConfig_t config = {grid, dim3(kThreads), 0, stream, &dependent, 1};
  return cudaLaunchKernelEx(&config, Reduce<kFormat, kSharers, kBatch>, args);
}

template <KvFormat kFormat>
cudaError_t Launch(cudaStream_t stream, const AttendArgs& args) {
  const int splits = args.max_split_count;
  if (splits <= 3) return Launch<kFormat, 1, 3>(stream, args);
  if (splits <= 9) return Launch<kFormat, 1, 9>(stream, args);
  if (splits <= 36) return Launch<kFormat, 4, 9>(stream, args);
  return Launch<kFormat, 16, 9>(stream, args);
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
