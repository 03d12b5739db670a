// Merges split groups' partials into their outputs.
//
// The partials are in L2, so the time is latency. The blocks start while attention still runs, find
// their work and fetch their instructions. Then every thread issues all its loads at once.
#include <utility>

#include "kernels/cuda/sm90/launch.h"
#include "kernels/cuda/sm90/output.cuh"
#include "kernels/rows/shapes.h"

namespace mla::sm90 {
namespace {

constexpr int kMaxSharerBits = 4;  // With more, a warp would read half sectors.
// Fill a thread's registers, and cover 16 queries of every worker in one go.
constexpr int kLoads = 9;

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

  // Its largest score must not be above the reference.
  __device__ void Add(const PackedOctet& partial) {
    const float weight = Exp2(partial.largest() - reference) * partial.total();
    const float factor = weight * partial.scale();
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
    blend.reference = fmaxf(blend.reference, one.largest());
  }
#pragma unroll
  for (const PackedOctet& one : partials) blend.Add(one);
  return blend;
}

// How a merge is dealt out in *tasks*, each for a warp whose lanes make up to `kLoads` loads. With
// few splits a lane takes the same octet of several queries; with many, lanes share an octet.
template <int kWidth>
struct Division {
  __device__ explicit Division(const Merge& merge) {
    const int splits = merge.split_count;
    queries = splits <= 2 ? kLoads / 2 : splits <= 4 ? kLoads / 4 : 1;
    while (splits > kLoads << sharer_bits && sharer_bits < kMaxSharerBits) ++sharer_bits;
    tasks = (merge.query_count + queries - 1) >> (__ffs(queries) - 1);
    tasks *= Partial<kWidth>::kOctets / kWarpThreads << sharer_bits;
  }

  int queries;
  int sharer_bits = 0;
  int tasks;
};

struct Task {
  Merge merge;
  int index;  // Among the merge's tasks.
};

// Called by a whole warp, for a task that exists.
template <int kWidth>
__device__ Task FindTask(const AttendArgs& args, int index, int lane) {
  for (int first = 0;; first += kWarpThreads) {
    const Merge own =
        first + lane < args.plan.merge_count ? args.plan.merges[first + lane] : Merge{};
    const int tasks = Division<kWidth>(own).tasks;
    int end = tasks;
#pragma unroll
    for (int step = 1; step < kWarpThreads; step *= 2) {
      const int before = __shfl_up_sync(kAllLanes, end, step);
      if (lane >= step) end += before;
    }
    if (const uint32_t later = __ballot_sync(kAllLanes, index < end); later != 0) {
      const auto take = [&](int value) { return __shfl_sync(kAllLanes, value, __ffs(later) - 1); };
      return {{take(own.query_begin), take(own.query_count), take(own.partial_begin),
               take(own.split_count)},
              index - take(end - tasks)};
    }
    index -= __shfl_sync(kAllLanes, end, kWarpThreads - 1);
  }
}

// Gives all the lanes that share an octet the sum of their blends.
__device__ void Pool(Blend& blend, int sharer_bits) {
  const int first_step = kWarpThreads >> sharer_bits;
  float largest = blend.reference;
#pragma unroll 1
  for (int step = first_step; step < kWarpThreads; step *= 2) {
    largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, step));
  }
  blend.Raise(largest);
#pragma unroll 1
  for (int step = first_step; step < kWarpThreads; step *= 2) {
    blend.total += __shfl_xor_sync(kAllLanes, blend.total, step);
#pragma unroll
    for (float& value : blend.sum.values) value += __shfl_xor_sync(kAllLanes, value, step);
  }
}

// Tasks [begin, end) of one merge.
struct Run {
  Merge merge;
  int begin;
  int end;
  bool rehearse;  // First goes through a task without touching memory, to fetch the instructions.
};

template <int kWidth, OutputType kType, int kRun, int kQueries, int kBatch>
__device__ void DoTasks(const AttendArgs& args, const Run& run, int sharer_bits, int lane) {
  constexpr int kOctets = Partial<kWidth>::kOctets;
  const Merge& merge = run.merge;
  const int lane_bits = 5 - sharer_bits;  // Of the lanes that have an octet each.
  const int sharer = lane >> lane_bits;
  const int stride = merge.query_count << sharer_bits;
  const int count = (merge.split_count - sharer + (1 << sharer_bits) - 1) >> sharer_bits;
#pragma unroll 1
  for (int task = run.begin - (run.rehearse ? 1 : 0); task < run.end; ++task) {
    const bool live = task >= run.begin;
    const uint32_t place = (task << lane_bits) + lane - (sharer << lane_bits);
    const int query = place / kOctets * kQueries;
    const uint32_t octet = place % kOctets;
    const int queries = live ? merge.query_count - query : 0;
    const Partial<kWidth>* first =
        PartialsOf<kWidth>(args) + merge.partial_begin + sharer * merge.query_count + query;
    if (live) WaitForPrimary();
    PackedOctet partials[kQueries][kBatch];
#pragma unroll
    for (int i = 0; i < kQueries; ++i) {
      const Partial<kWidth>* next = first + i;
#pragma unroll
      for (int split = 0; split < kBatch; ++split, next += stride) {
        partials[i][split] =
            i < queries && split < count ? next->Load(octet) : PackedOctet{{}, {-INFINITY, 0}};
      }
    }
    Blend blends[kQueries];
#pragma unroll
    for (int i = 0; i < kQueries; ++i) blends[i] = BlendOf(partials[i]);
    if constexpr (kQueries == 1) {
#pragma unroll 1
      for (int split = kBatch; live && split < count; ++split) {
        const PackedOctet one = first[int64_t{split} * stride].Load(octet);
        blends[0].Raise(one.largest());
        blends[0].Add(one);
      }
      Pool(blends[0], sharer_bits);
    }
#pragma unroll
    for (int i = 0; i < kQueries; ++i) {
      if (i >= queries || sharer > 0) continue;
      const Blend& blend = blends[i];
      StoreOutput<kWidth, kType, kRun>(args, merge.query_begin + query + i, octet,
                                       {blend.sum, blend.total == 0 ? 0 : Reciprocal(blend.total),
                                        blend.reference, blend.total});
    }
  }
}

template <int kWidth, OutputType kType, int kRun>
__global__ __maxnreg__(kReduceRegisters) void Reduce(const __grid_constant__ AttendArgs args) {
  const int lane = threadIdx.x % kWarpThreads;
  int tasks = 0;
  for (int i = lane; i < args.plan.merge_count; i += kWarpThreads) {
    tasks += Division<kWidth>(args.plan.merges[i]).tasks;
  }
  tasks = __reduce_add_sync(kAllLanes, tasks);
  // Each warp takes a run of tasks, and neighbouring runs go to different SMs.
  const int warps = gridDim.x * (blockDim.x / kWarpThreads);
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpThreads, 0) * gridDim.x + blockIdx.x;
  const int each = (tasks + warps - 1) / warps;
  const int end = min(tasks, (warp + 1) * each);
  for (int index = warp * each; index < end;) {
    const Task task = FindTask<kWidth>(args, index, lane);
    const Division<kWidth> division(task.merge);
    const Run run = {task.merge, task.index, min(division.tasks, task.index + end - index),
                     index == warp * each};
    if (division.queries == 1) {
      DoTasks<kWidth, kType, kRun, 1, kLoads>(args, run, division.sharer_bits, lane);
    } else if (division.queries == kLoads / 2) {
      DoTasks<kWidth, kType, kRun, kLoads / 2, 2>(args, run, 0, lane);
    } else {
      DoTasks<kWidth, kType, kRun, kLoads / 4, 4>(args, run, 0, lane);
    }
    index += run.end - run.begin;
  }
  // Even with no task, or later work could overtake attention.
  if (blockIdx.x == 0) WaitForPrimary();
}

template <int kWidth, OutputType kType>
auto KernelFor(int run) {
  return run == 1   ? Reduce<kWidth, kType, 1>
         : run == 2 ? Reduce<kWidth, kType, 2>
         : run == 4 ? Reduce<kWidth, kType, 4>
                    : Reduce<kWidth, kType, kOctetValues>;
}

// Small blocks start beside a narrow kernel that has room for them, and suit a few partials each.
// A large one leaves no room for a second, so they cannot crowd onto the SMs that attention frees
// first. Nor are there so many that one must wait for the last SM. Measured on Hopper cards.
std::pair<int, int> BlocksAndThreads(const AttendArgs& args, bool after_wide, int multiprocessors) {
  const PlanCounts& plan = args.plan;
  if (!after_wide && narrow::LeavesRoomForReduce(args.cache.layout, plan.group_queries) &&
      plan.partial_count <= 3 * multiprocessors * plan.group_queries) {
    return {multiprocessors, kSmallReduceThreads};
  }
  const int idle = multiprocessors - plan.worker_count;
  if (2 * idle >= multiprocessors) return {idle, 896};
  return {multiprocessors - multiprocessors / 8, 608};
}

}  // namespace

cudaError_t LaunchReduce(cudaStream_t stream, const AttendArgs& args, bool after_wide,
                         int multiprocessors) {
  const int run = after_wide ? kOctetValues : RunValues(args.cache.layout.format);
  const auto kernel = WithShape(args.cache.layout, [&]<RowShape kShape>() {
    switch (args.output_type) {
      case OutputType::kBf16:
        return KernelFor<kShape.value_width, OutputType::kBf16>(run);
      case OutputType::kF32:
        return KernelFor<kShape.value_width, OutputType::kF32>(run);
    }
    __builtin_unreachable();
  });
  cudaLaunchAttribute dependent = {cudaLaunchAttributeProgrammaticStreamSerialization};
  dependent.val.programmaticStreamSerializationAllowed = 1;
  const auto [blocks, threads] = BlocksAndThreads(args, after_wide, multiprocessors);
  const cudaLaunchConfig_t config = {dim3(blocks), dim3(threads), 0, stream, &dependent, 1};
  return LaunchKernel(config, kernel, args);
}

}  // namespace mla::sm90
