// The attention kernel's shared memory.
#pragma once

#include <stdint.h>

#include "kernels/args.h"
#include "kernels/cuda/sm90/ring.cuh"
#include "kernels/cuda/sm90/tile.cuh"
#include "kernels/cuda/sm90/variant.cuh"

namespace mla::sm90 {

// Ids of named barriers; 0 is __syncthreads.
inline constexpr int kScoreBarrier = 1;
inline constexpr int kKeyBarrier = 2;
inline constexpr int kFirstLoadBarrier = 3;  // One for each team of load warps.
inline constexpr int kPaceBarrier = 7;       // One for each load warp.

// The scales of a tile's rows, in the form that their readers multiply by.
template <KvFormat kFormat, int kKeyWidth>
struct TileScales;

template <int kKeyWidth>
struct TileScales<KvFormat::kBf16, kKeyWidth> {};

template <int kKeyWidth>
struct TileScales<KvFormat::kFp8, kKeyWidth> {
  float by_position[kTileRows];
};

template <int kKeyWidth>
struct TileScales<KvFormat::kMxfp4, kKeyWidth> {
  uint4 keys[kTileRows][(kKeyWidth / kMxGroupValues + 7) / 8];  // bf16 [position][group]
  uint4 values[kValueWarps][kSlabSteps][4];  // [warp][step][lane % 4]: one factor for each of the
                                             // four matrices that the lane loads in that step.
};

// What the score warps tell the value warps beside a tile's weights. After a split's last tile
// comes one more note, with no weights, that completes its results.
template <int kQueries>
struct alignas(16) Note {
  float factor[kQueries];   // Multiplies the output so far: if `rescaled`, and in the last note.
  float largest[kQueries];  // This and the next are in the last note alone.
  float total[kQueries];
  int32_t rescaled;
};

template <typename V>
struct SharedState {
  static constexpr int kSlabBytes = V::kQueries * kSlabLineBytes;
  // The wide bf16 kernel has no room for the weights' second terms. They take the place of their
  // tile's rotary columns, which only the scores need.
  static constexpr bool kTermInTile = V::kBf16 && V::kWide && V::kTerms == 2;
  static constexpr int kQuerySlabs = V::kRoundsQuery ? (V::kKeySlabs + 1) / 2 : V::kKeySlabs;
  static constexpr int kShares = 2;

  // bf16 [query][position]
  __device__ uint32_t WeightSlab(int note, int stage, int term) {
    return SharedAddress(kTermInTile && term == 1 ? tiles[stage].slabs[V::kKeySlabs - 1]
                                                  : weights[note][term]);
  }

  alignas(kSlabAlignment) uint8_t query[kQuerySlabs][kSlabBytes];  // [query][column]
  alignas(kSlabAlignment) uint8_t weights[V::kNotes][kTermInTile ? 1 : V::kTerms][kSlabBytes];
  Tile<V::kRows> tiles[V::kStages];
  TileScales<V::kFormat, V::kKeyWidth> scales[V::kStages];
  // The key warps' share of a tile's scores, thread by thread.
  float4 shares[kShares][V::kQueries / 8][V::kHasKeyWarps ? kWarpgroupThreads : 1];
  Note<V::kQueries> notes[V::kNotes];

  // From a dot product to a base-2 score: the key warps', then the score warps'.
  alignas(16) float score_factor[2][V::kQueries];

  // Private to the score warps.
  alignas(16) int32_t row_limit[V::kQueries];
  alignas(16) float by_warp[kGroupWarps][V::kQueries];  // Maxima or totals, on their way together.

  Ring<V::kStages> tile_ring;  // Load warps fill; value warps, the last readers, drain.
  Ring<V::kStages> step_rings[kSlabSteps];  // Drained as the values of 16 positions are read.
  Ring<kShares> share_ring;                 // Key warps fill; score warps drain.
  Ring<V::kNotes> note_ring;                // Score warps fill; value warps drain.
};

// A thread's place in its role.
struct Lane {
  uint32_t warp;
  uint32_t index;

  // Keeps the compiler from working out addresses that depend on the lane any earlier than this.
  // Those of code that runs once a split would otherwise take the inner loop's registers.
  __device__ void Forget() { asm volatile("mov.u32 %0, %%laneid;" : "=r"(index)); }

  __device__ uint32_t thread() const { return warp * kWarpThreads + index; }
  __device__ uint32_t g() const { return index / 4; }
  __device__ uint32_t c() const { return index % 4; }
};

}  // namespace mla::sm90
