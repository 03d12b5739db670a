// Scores index keys as fast as memory gives them. A block is one warpgroup, and serves one token.
//
// Keys are the matrix instruction's rows, widened to f16 in registers, and heads are its columns,
// so a quad adds up a key's heads. The fp8 instruction would need no widening, but it takes no bf16
// query and keeps only 14 bits of its sums.
//
// A step is 128 keys: 16.5 KiB, which take an SM about 1,300 clocks to receive. At 64 heads they
// need 512 clocks of the tensor cores and about 300 instructions of each warp. A warp overlaps
// nothing but its loads; the SM's other blocks fill the gaps. A block has 35 KiB of shared memory.
#include "kernels/cuda/sm90/index/launch.h"
#include "kernels/cuda/sm90/index/query.cuh"

namespace mla::sm90::indexer {
namespace {

constexpr int kResidentBlocks = 4;  // On each SM. With 3 or 5, 64 x 32,768 was slower on an H100.

template <int kHeads>
struct SharedState {
  Query<kHeads> query;
  KeyQueue::Stage stages[kGroupWarps];
};

using KeyOperand = uint32_t[kLaneWords][4];

// The keys of the quad's lanes `2 * pair` and the next become its rows g and g + 8.
__device__ inline void Widen(KeyOperand& keys, const KeyQueue& queue, int pair) {
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    uint32_t codes[kLaneWords];
    queue.Read(codes, 2 * pair + h);
#pragma unroll
    for (int i = 0; i < kLaneWords; ++i) Fp8ToF16(keys[i][h], keys[i][h + 2], codes[i]);
  }
}

template <int kHeads>
__device__ inline void StartDots(float (&dots)[kHeads / 2], KeyOperand& keys,
                                 const Query<kHeads>& query) {
  Pin(keys);
  MmaFence();
#pragma unroll
  for (int i = 0; i < kLaneWords; ++i)
    Mma<Operand::kF16>(dots, keys[i], query.Descriptor(i), i > 0);
  MmaCommit();
}

// Keeps NaN.
__device__ inline float PositivePart(float value) {
  asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(value));
  return value;
}

// Of two lanes `distance` apart, the lower gets the sum of their `first`s, and the higher that of
// their `second`s. Every key's heads are thus added in the same order.
__device__ inline float SumAcross(float first, float second, Lane lane, int distance) {
  const bool higher = (lane.index & distance) != 0;
  return (higher ? second : first) + __shfl_xor_sync(kAllLanes, higher ? first : second, distance);
}

// An even lane gets half of row g's heads, and an odd one half of row g + 8's.
template <int kCount>
__device__ inline float SumHeads(const float (&dots)[2 * kCount], const float (&weights)[kCount],
                                 Lane lane) {
  float sums[2] = {};
#pragma unroll
  for (int i = 0; i < 2 * kCount; ++i) {
    sums[i / 2 % 2] = fmaf(weights[i / 4 * 2 + i % 2], PositivePart(dots[i]), sums[i / 2 % 2]);
  }
  return SumAcross(sums[0], sums[1], lane, 1);
}

template <int kHeads>
__global__ __launch_bounds__(kWarpgroupThreads, kResidentBlocks) void ScoreKeys(
    const __grid_constant__ ChooseRowsArgs args) {
  __shared__ SharedState<kHeads> shared;
  const Lane lane = OwnLane();
  WaitForPrimary();
  StartDependents();
  const Share share = FindShare(args, lane);
  if (share.steps == 0) return;

  const uint64_t hidden = args.hidden == nullptr ? 0 : args.hidden[share.token];
  uint32_t* const ranks = portable::RanksOf(args, share.token);
  KeyQueue queue(args, share, lane, shared.stages[lane.warp]);
  // The query is asked for first, or it would wait behind every block's keys.
  shared.query.Load(args, share.token, lane, [&] { queue.Fetch(0); });
  float weights[kHeads / 4];
#pragma unroll
  for (int i = 0; i < kHeads / 4; ++i) {
    weights[i] = shared.query.weights[i / 2 * 8 + 2 * lane.c() + i % 2];
  }

  float dots[kHeads / 2] = {};
  for (uint32_t step = 0; step < share.steps; ++step) {
    const float scale = queue.Await();
    float sums[2];
#pragma unroll
    for (int pair = 0; pair < 2; ++pair) {
      KeyOperand keys;
      Widen(keys, queue, pair);
      if (pair == 1) queue.Fetch(step + 1);
      StartDots(dots, keys, shared.query);
      MmaWait<0>();
      Pin(dots);
      sums[pair] = SumHeads(dots, weights, lane);
    }
    uint32_t rank = portable::RankOf(SumAcross(sums[0], sums[1], lane, 2) * scale);
    const int32_t row = queue.RowOf(step);
    if (row >= share.visible || portable::IsHidden(hidden, share.visible, row)) {
      rank = portable::kAbsentRank;
    }
    if (row < RankRoom(share.visible)) ranks[row] = rank;
  }
}

}  // namespace

cudaError_t LaunchScores(cudaStream_t stream, const ChooseRowsArgs& args, int multiprocessors) {
  const auto kernel = args.heads <= 16   ? ScoreKeys<16>
                      : args.heads <= 32 ? ScoreKeys<32>
                                         : ScoreKeys<kMaxIndexHeads>;
  cudaLaunchAttribute dependent = {cudaLaunchAttributeProgrammaticStreamSerialization};
  dependent.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {ShareGrid(args, kResidentBlocks * multiprocessors),
                                     dim3(kWarpgroupThreads),
                                     0,
                                     stream,
                                     &dependent,
                                     1};
  return cudaLaunchKernelEx(&config, kernel, args);
}

}  // namespace mla::sm90::indexer
