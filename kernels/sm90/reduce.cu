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

template <int kCount>
__device__ Blend BlendOf(const PackedOctet (&partials)[kCount]) {
  Blend blend;
#pragma unroll
  for (const PackedOctet& one : partials) {
    blend.reference = fmaxf(blend.reference, one.lse_and_scale.x);
  }
#pragma unroll
  for (const PackedOctet& one : partials) blend.Add(one);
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

// Block (merge, run of its queries' octets). `kSharers` lanes share the splits of the same octet of
// `kQueries` queries, and each loads `kBatch` splits at once.
template <KvFormat kFormat, int kSharers, int kQueries, int kBatch>
__global__ __maxnreg__(kRegisters) void Reduce(const __grid_constant__ AttendArgs args) {
  constexpr uint32_t kWarpShare = kWarpThreads / kSharers;
  const Merge merge = args.merges[blockIdx.x];
  const uint32_t warp = (blockIdx.y * kThreads + threadIdx.x) / kWarpThreads;
  const int query = warp * kWarpShare / kOctets * kQueries;
  const uint32_t octet = warp * kWarpShare % kOctets + threadIdx.x % kWarpShare;
  const int sharer = threadIdx.x % kWarpThreads / kWarpShare;
  // Some block must wait even if every merge is empty, or later work could overtake attention.
  if (query >= merge.query_count && blockIdx.x > 0) return;
  const Partial* first =
      PartialsOf(args) + merge.partial_begin + sharer * merge.query_count + query;
  const int stride = kSharers * merge.query_count;
  const int count = (merge.split_count - sharer + kSharers - 1) / kSharers;
  const int queries = min(merge.query_count - query, kQueries);
  const auto store = [&](int i, const Blend& blend) {
    StoreOutput<kFormat>(args, merge.query_begin + query + i, octet,
                         {blend.sum, blend.total == 0 ? 0 : Reciprocal(blend.total),
                          blend.reference + Log2(blend.total)});
  };

  // More splits than the launch was tuned for go one at a time.
  if (merge.split_count > kSharers * kBatch) {
    WaitForPrimary();
#pragma unroll 1
    for (int i = 0; i < queries; ++i) {
      Blend blend;
#pragma unroll 1
      for (int split = 0; split < count; ++split) {
        const PackedOctet one = first[i + split * stride].Load(octet);
        blend.Raise(one.lse_and_scale.x);
        blend.Add(one);
      }
      Pool<kSharers>(blend);
      if (sharer == 0) store(i, blend);
    }
    return;
  }

  // The first round touches no memory. It fetches the instructions while attention still runs.
#pragma unroll 1
  for (int round = 0; round < 2; ++round) {
    if (round == 1) WaitForPrimary();
    const int live = round * queries;
    asm volatile("" : "+l"(first));  // Or every address is worked out before the loop, and spills.
    PackedOctet partials[kQueries][kBatch];
#pragma unroll
    for (int i = 0; i < kQueries; ++i) {
      const Partial* next = first + i;
#pragma unroll
      for (int split = 0; split < kBatch; ++split, next += stride) {
        partials[i][split] =
            i < live && split < count ? next->Load(octet) : PackedOctet{{}, {-INFINITY, 0}};
      }
    }
    Blend blends[kQueries];
#pragma unroll
    for (int i = 0; i < kQueries; ++i) Pool<kSharers>(blends[i] = BlendOf(partials[i]));
#pragma unroll
    for (int i = 0; i < kQueries; ++i) {
      if (i < live && sharer == 0) store(i, blends[i]);
    }
  }
}

template <KvFormat kFormat, int kSharers, int kQueries, int kBatch>
cudaError_t Launch(cudaStream_t stream, const AttendArgs& args) {
  cudaLaunchAttribute dependent = {cudaLaunchAttributeProgrammaticStreamSerialization};
  dependent.val.programmaticStreamSerializationAllowed = 1;
  const int queries = std::min(args.group_queries, args.max_queries);
  const int threads = (queries + kQueries - 1) / kQueries * kOctets * kSharers;
  const dim3 grid(args.merge_count, (threads + kThreads - 1) / kThreads);
  const cudaLaunchConfig_t config = {grid, dim3(kThreads), 0, stream, &dependent, 1};
  return cudaLaunchKernelEx(&config, Reduce<kFormat, kSharers, kQueries, kBatch>, args);
}

// Gives each thread up to nine loads, which fit its registers and make about one block a worker.
template <KvFormat kFormat>
cudaError_t Launch(cudaStream_t stream, const AttendArgs& args) {
  const int splits = args.max_split_count;
  if (splits <= 2) return Launch<kFormat, 1, 4, 2>(stream, args);
  if (splits <= 4) return Launch<kFormat, 1, 2, 4>(stream, args);
  if (splits <= 9) return Launch<kFormat, 1, 1, 9>(stream, args);
  if (splits <= 16) return Launch<kFormat, 4, 1, 4>(stream, args);
  if (splits <= 36) return Launch<kFormat, 4, 1, 9>(stream, args);
  return Launch<kFormat, 16, 1, 9>(stream, args);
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
