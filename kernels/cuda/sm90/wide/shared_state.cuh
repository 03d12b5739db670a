// The wide kernel's shared memory, and where each tile lies in it.
#pragma once

#include <stdint.h>

#include "kernels/cuda/sm90/ring.cuh"
#include "kernels/cuda/sm90/wide/variant.cuh"

namespace mla::sm90::wide {

// Ids of named barriers; 0 is __syncthreads.
inline constexpr int kScoreBarrier = 1;
inline constexpr int kValueBarrier = 2;  // One for each value warpgroup.

inline constexpr int kScaleBuffers = 4;  // Rows' scales are loaded up to three turns ahead.

// A worker's turns are each split's queries, and then its tiles of rows. Every role counts them.
template <typename V>
struct Turn {
  uint32_t count = 0;
  RingCursor<V::kHalves> first_half;

  __device__ RingCursor<V::kHalves> half(int index) const { return first_half.After(index); }
  // In the rings of two: the weights and the notes.
  __device__ int side() const { return count % 2; }
  __device__ uint32_t side_parity() const { return count / 2 % 2; }

  __device__ void Advance() {
    ++count;
    first_half = first_half.After(2);
  }
};

// What a score warp tells the two value warps that have its queries. Arrays are by [g][h].
struct Note {
  float rescale[8][2];  // Multiplies the output so far, if `rescaled`.
  // In a split's last note: see Result.
  float factor[8][2];
  float largest[8][2];
  float total[8][2];
  alignas(8) int32_t rescaled;
};

// What FlashMLA's rows need beyond the f16 in their tile, if any of its scales is no power of two.
// Rounding such keys to f16 would break the default bound where scores are peaked. So the scores
// are summed a group at a time, and only then are the values multiplied, where they lie. Those of
// the row's largest group stay exact, since the weights take its scale.
struct GroupFactors {
  __device__ bool Needed(int half) const {
    return Uniform(*reinterpret_cast<const uint32_t*>(uneven[half])) != 0;
  }

  float after_keys[kFlashMlaGroups][kTileRows];  // Multiplies the score so far.
  uint16_t of_values[2][kTileRows][2];           // f16 [half][row][group]
  alignas(8) bool uneven[2][kGroupWarps];        // Each half's loaders say the same.
};

template <bool kGrouped>
struct Groups {};

template <>
struct Groups<true> {
  uint4 staged_scales[2][kGroupWarps][kWarpLines];
  GroupFactors factors[2];  // By side.
};

template <typename V>
struct SharedState {
  static constexpr int kHalfSlabs = V::kHalfColumns / kSlabColumns;
  static constexpr int kScaledRows = V::kScaled ? kTileRows : 2;

  // Offsets from `halves`, which `rotary` follows.
  __device__ static uint32_t HalfOffset(Turn<V> turn, int index) {
    return turn.half(index).buffer * (kHalfSlabs * kSlabBytes);
  }
  __device__ static uint32_t RotaryOffset(Turn<V> turn) {
    return (V::kHalves * kHalfSlabs + turn.count % V::kRotaries) * kSlabBytes;
  }
  __device__ uint32_t Half(Turn<V> turn, int index) const {
    return SharedAddress(halves) + HalfOffset(turn, index);
  }
  __device__ uint32_t Rotary(Turn<V> turn) const {
    return SharedAddress(halves) + RotaryOffset(turn);
  }
  __device__ uint32_t Weights(Turn<V> turn) const {
    return SharedAddress(weights) + turn.side() * sizeof(weights[0]);
  }
  __device__ float* RowScales(Turn<V> turn) { return row_scales[turn.count % kScaleBuffers]; }
  __device__ Mbarrier& Filled(Turn<V> turn, int index) { return filled[turn.half(index).buffer]; }

  // [row][column]. fp8 rows take half the room, and their transposed values take the rest.
  uint8_t halves[V::kHalves][kHalfSlabs][kSlabBytes];
  uint8_t rotary[V::kRotaries][kSlabBytes];
  uint8_t queries[2][kSlabBytes];  // The steps that the score warps have no registers for.
  uint8_t weights[2][V::kTerms][kSlabBytes];  // [query][row]
  // [half][warp][row]: codes that wait to be widened.
  uint8_t stages[2][kGroupWarps][V::kWidens ? kWarpLines : 1][V::kWidens ? V::kStageLineBytes : 2];
  float row_scales[kScaleBuffers][kScaledRows];
  Groups<V::kGrouped> groups;
  uint32_t unread[V::kRows.format == KvFormat::kMxfp4 ? kWarpgroupThreads : 1];  // PrefetchToL1
  Note notes[2][kGroupWarps];

  // Private to each score warp: see Softmax::MeasureRows.
  float weight_scales[kGroupWarps][kScaledRows];
  float log_sizes[kGroupWarps][kScaledRows];
  // Private to each value warp, by [g][h]: its queries' rescalings since the last lap.
  float carry_factors[2][kGroupWarps][8][2];

  Mbarrier filled[V::kHalves];          // By one value warpgroup, and their copies.
  Mbarrier weighed[2][2];               // [side][half]: the note and the weights are there.
  Mbarrier other_is_ready[V::kHalves];  // See CopyingLoader.
  Mbarrier staged[2][kGroupWarps];      // See WideningLoader.
  Mbarrier note_read[2];                // By both value warpgroups, if V::kLoadsAhead.
};

}  // namespace mla::sm90::wide
