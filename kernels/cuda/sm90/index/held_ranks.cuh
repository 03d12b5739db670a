// A block's part of a token's ranks, a *round* of which it holds in its registers.
#pragma once

#include "kernels/cuda/sm90/index/warp.cuh"
#include "kernels/portable/ranks.h"

namespace mla::sm90::indexer {

inline constexpr int kListThreads = 1024;
inline constexpr int kListWarps = kListThreads / kWarpThreads;
inline constexpr int kChunkRanks = kChunkBytes / sizeof(uint32_t);
inline constexpr int kThreadChunks = 8;
inline constexpr int kRoundChunks = kListThreads * kThreadChunks;

// A part of one round is read from memory only once.
class HeldRanks {
 public:
  using Chunk = portable::Vector<uint32_t, kChunkRanks>;

  // `rows` is empty, or begins with a chunk.
  __device__ HeldRanks(const uint32_t* ranks, portable::RowRange rows)
      : from_(reinterpret_cast<const Chunk*>(ranks + rows.begin)),
        chunks_(portable::DivideUp(rows.end - rows.begin, kChunkRanks)) {
    Load(0);
  }

  __device__ int rounds() const { return portable::DivideUp(chunks_, kRoundChunks); }
  __device__ int ChunksOf(int round) const {
    return min(chunks_ - round * kRoundChunks, kRoundChunks);
  }

  // Calls `visit(index in the round, chunk)` for this thread's chunks.
  template <typename Visit>
  __device__ void ForRound(int round, const Visit& visit) {
    if (rounds() > 1 && round != round_) Load(round);
#pragma unroll
    for (int i = 0; i < kThreadChunks; ++i) {
      const int index = i * kListThreads + threadIdx.x;
      if (index >= ChunksOf(round)) break;
      visit(index, held_[i]);
    }
  }

  // Calls `visit(chunk)` for this thread's chunks of all rounds, from the one that it holds.
  template <typename Visit>
  __device__ void ForAll(const Visit& visit) {
    const int first = round_;
    for (int i = first; i < first + rounds(); ++i) {
      ForRound(i < rounds() ? i : i - rounds(), [&](int, const Chunk& chunk) { visit(chunk); });
    }
  }

 private:
  __device__ void Load(int round) {
    round_ = round;
#pragma unroll
    for (int i = 0; i < kThreadChunks; ++i) {
      const int index = i * kListThreads + threadIdx.x;
      if (index < ChunksOf(round)) held_[i] = from_[round * kRoundChunks + index];
    }
  }

  const Chunk* const from_;
  const int chunks_;
  int round_;
  Chunk held_[kThreadChunks];
};

}  // namespace mla::sm90::indexer
