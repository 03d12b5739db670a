// Turns each token's ranks into its lists. A cluster serves a token, and a block a part of its
// rows.
//
// Once the cut is known, a block *marks* the rows that are above it or at it. Each thread then
// takes the marks of 32 neighbouring rows, and a running sum tells it where they go. The ranks are
// passed over four times at most, whatever they hold.
#include "kernels/cuda/sm90/index/cut.cuh"
#include "kernels/cuda/sm90/index/launch.h"

namespace mla::sm90::indexer {
namespace {

struct SharedState {
  CutFinder finder;
  uint64_t marks[kListThreads];   // A byte for each chunk: four bits above, then four at the cut.
  uint32_t tallies[kListWarps];   // 16 bits above, then 16 at the cut.
  uint16_t kept[kMaxListedRows];  // Rows, from the round's first.
};

// Lists what makes the cut in one round in `shared.kept`, takes its ties from `cut`, and returns
// its length.
__device__ int32_t KeepRound(SharedState& shared, HeldRanks& ranks, int round, Cut& cut,
                             Lane lane) {
  constexpr uint64_t kLowBits = 0x0f0f0f0f0f0f0f0f;
  ranks.ForRound(round, [&](int index, const HeldRanks::Chunk& chunk) {
    uint32_t mark = 0;
#pragma unroll
    for (int i = 0; i < kChunkRanks; ++i) {
      if (chunk.values[i] > cut.rank) mark |= 1 << i;
      if (chunk.values[i] == cut.rank) mark |= 16 << i;
    }
    reinterpret_cast<uint8_t*>(shared.marks)[index] = mark;
  });
  __syncthreads();

  const int chunks = ranks.ChunksOf(round) - static_cast<int>(threadIdx.x) * kThreadChunks;
  const uint64_t marks =
      chunks <= 0 ? 0 : shared.marks[threadIdx.x] & ~0ull >> 8 * max(kThreadChunks - chunks, 0);
  const uint64_t above = marks & kLowBits;
  const uint64_t tied = marks >> 4 & kLowBits;
  const uint32_t own = __popcll(above) | __popcll(tied) << 16;
  const uint32_t end = RunningSum(own, lane);
  if (lane.index == kWarpThreads - 1) shared.tallies[lane.warp] = end;
  __syncthreads();

  const uint32_t tally = shared.tallies[lane.index];
  const uint32_t all = __reduce_add_sync(kAllLanes, tally);
  const uint32_t before =
      __reduce_add_sync(kAllLanes, lane.index < lane.warp ? tally : 0) + end - own;
  const auto kept = [&](uint32_t sum) -> int32_t {
    return (sum & 0xffff) + min(static_cast<int32_t>(sum >> 16), cut.ties);
  };
  int32_t at = kept(before);
  int32_t ties = cut.ties - static_cast<int32_t>(before >> 16);
  for (uint64_t left = ties > 0 ? above | tied : above; left != 0; left &= left - 1) {
    const int bit = __ffsll(left) - 1;
    if ((above >> bit & 1) != 0 || ties-- > 0) {
      shared.kept[at++] = (threadIdx.x * kThreadChunks + bit / 8) * kChunkRanks + bit % 8;
    }
  }
  __syncthreads();
  const int32_t count = kept(all);
  cut.ties = max(cut.ties - static_cast<int32_t>(all >> 16), 0);
  return count;
}

// For a token that keeps every row that it sees. Returns how many that is.
__device__ int32_t ListAll(const ChooseRowsArgs& args, int32_t token, RowMap map, int32_t visible) {
  uint64_t hidden = args.hidden == nullptr ? 0 : args.hidden[token];
  if (visible < 64) hidden &= (1ull << visible) - 1;
  for (int32_t row = threadIdx.x; row < visible; row += kListThreads) {
    if (portable::IsHidden(hidden, visible, row)) continue;
    const int32_t skipped = visible - row < 64 ? __popcll(hidden >> (visible - row)) : 0;
    portable::List(args, token, map, row - skipped, row);
  }
  return visible - __popcll(hidden);
}

__device__ void Pad(const ChooseRowsArgs& args, int32_t token, int32_t first, int32_t filler) {
  for (int32_t i = first + threadIdx.x; i < args.top_k; i += kListThreads) {
    portable::List(args, token, {}, i, filler);
  }
}

__global__ __launch_bounds__(kListThreads) void ListRows(
    const __grid_constant__ ChooseRowsArgs args) {
  __shared__ SharedState shared;
  const Lane lane = OwnLane();
  const int32_t token = __clusterIdx().x;
  const int32_t part = __clusterRelativeBlockRank();
  const int32_t parts = ClusterBlocks();
  shared.finder.Clear();
  __syncthreads();
  WaitForPrimary();
  const int32_t visible = args.visible[token];
  const RowMap map = args.maps[token];
  if (!portable::IsRanked(args, visible)) {
    if (part > 0) return;
    if (!portable::IsRightLength(args, visible)) return Pad(args, token, 0, kWrongRow);
    return Pad(args, token, ListAll(args, token, map, visible), kNoRow);
  }

  const portable::RowRange rows = portable::PartOf(visible, part, parts, kChunkRanks);
  HeldRanks ranks(portable::RanksOf(args, token), rows);
  Cut cut = shared.finder.Find(ranks, args.top_k, lane);
  __cluster_barrier_arrive_relaxed();
  int32_t listed = cut.earlier;
  for (int round = 0; round < ranks.rounds(); ++round) {
    const int32_t count = KeepRound(shared, ranks, round, cut, lane);
    const int32_t first_row = rows.begin + round * kRoundChunks * kChunkRanks;
    for (int32_t i = threadIdx.x; i < count; i += kListThreads) {
      portable::List(args, token, map, listed + i, first_row + shared.kept[i]);
    }
    listed += count;
  }
  if (part == parts - 1) Pad(args, token, listed, kNoRow);
  __cluster_barrier_wait();  // No block reads this one's bins any more.
}

// As many as run at once, unless the rows are too few to be worth it. A cluster lies in one GPC, so
// those of more than two leave SMs over: an H100's 132 do not hold 32 clusters of four.
int BlocksPerToken(const ChooseRowsArgs& args, int multiprocessors) {
  constexpr int kLeastRows = kListThreads * kChunkRanks;
  int blocks = kMaxClusterBlocks;
  for (; blocks > 1; blocks /= 2) {
    const int usable = blocks > 2 ? multiprocessors * 7 / 8 : multiprocessors;
    if (args.tokens <= usable / blocks && args.max_visible >= blocks * kLeastRows) break;
  }
  return blocks;
}

}  // namespace

cudaError_t LaunchLists(cudaStream_t stream, const ChooseRowsArgs& args, int multiprocessors) {
  const unsigned blocks = BlocksPerToken(args, multiprocessors);
  cudaLaunchAttribute attributes[] = {{cudaLaunchAttributeClusterDimension},
                                      {cudaLaunchAttributeProgrammaticStreamSerialization}};
  attributes[0].val.clusterDim = {blocks, 1, 1};
  attributes[1].val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {
      dim3(args.tokens * blocks), dim3(kListThreads), 0, stream, attributes, 2};
  return cudaLaunchKernelEx(&config, ListRows, args);
}

}  // namespace mla::sm90::indexer
