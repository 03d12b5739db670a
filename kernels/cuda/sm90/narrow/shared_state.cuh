// The narrow kernel's shared memory.
#pragma once

#include <stdint.h>

#include "kernels/args.h"
#include "kernels/cuda/sm90/narrow/tile.cuh"
#include "kernels/cuda/sm90/narrow/variant.cuh"
#include "kernels/cuda/sm90/ring.cuh"
#include "kernels/cuda/sm90/sight.cuh"

namespace mla::sm90::narrow {

// Ids of named barriers; 0 is __syncthreads.
inline constexpr int kScoreBarrier = 1;
inline constexpr int kKeyBarrier = 2;
inline constexpr int kFirstLoadBarrier = 3;  // One for each team of load warps.
inline constexpr int kPaceBarrier = 7;       // One for each load warp.

// The scales of a tile's rows, in the form that their readers multiply by.
template <typename V, KvFormat kFormat = V::kFormat>
struct TileScales;

template <typename V>
struct TileScales<V, KvFormat::kBf16> {};

template <typename V>
struct TileScales<V, KvFormat::kFp8> {
  float by_position[kTileRows];
};

template <typename V>
struct TileScales<V, KvFormat::kMxfp4> {
  uint4 keys[kTileRows][(V::kKeyWidth / kMxGroupValues + 7) / 8];  // bf16 [position][group]
  // [warp][step][lane % 4]: one factor for each of the four matrices that the lane loads then.
  uint4 values[V::kValueWarps][kSlabSteps][4];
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
  static constexpr int kShares = 2;

  alignas(kSlabAlignment) uint8_t query[V::kKeySlabs][kSlabBytes];         // [query][column]
  alignas(kSlabAlignment) uint8_t weights[V::kNotes][kTerms][kSlabBytes];  // bf16 [query][position]
  Tile<V::kRows> tiles[V::kStages];
  TileScales<V> scales[V::kStages];
  // The key warps' share of a tile's scores, thread by thread.
  float4 shares[kShares][V::kQueries / 8][V::kHasKeyWarps ? kWarpgroupThreads : 1];
  Note<V::kQueries> notes[V::kNotes];

  // From a dot product to a base-2 score: the key warps', then the score warps'.
  alignas(16) float score_factor[2][V::kQueries];

  // Private to the score warps.
  alignas(16) Sight sights[V::kQueries];
  alignas(16) float by_warp[kGroupWarps][V::kQueries];  // Maxima or totals, on their way together.

  Ring<V::kStages> tile_ring;  // Load warps fill; value warps, the last readers, drain.
  Ring<kShares> share_ring;    // Key warps fill; score warps drain.
  Ring<V::kNotes> note_ring;   // Score warps fill; value warps drain.
};

}  // namespace mla::sm90::narrow
