// The attention kernel's shared memory, and the rings through which its warps pass tiles.
#pragma once

#include <stdint.h>

#include "kernels/args.h"
#include "kernels/sm90/launch.h"
#include "kernels/sm90/ptx.cuh"
#include "kernels/sm90/wgmma.cuh"

namespace mla::sm90 {

inline constexpr int kLoadWarps = 4;
inline constexpr int kScoreWarps = 4;
inline constexpr int kValueWarps = 8;
inline constexpr int kWarpColumns = kLatentValues / kValueWarps;
inline constexpr int kKeySlabs = kRowValues / 64;

// Ids of named barriers; 0 is __syncthreads.
inline constexpr int kScoreBarrier = 1;
inline constexpr int kFirstLoadBarrier = 2;  // One for each load warp.

// The scales of a tile's rows, in the form that their readers multiply by.
template <KvFormat kFormat>
struct TileScales {};

template <>
struct TileScales<KvFormat::kFp8> {
  alignas(16) float by_row[kTileRows];
};

template <>
struct TileScales<KvFormat::kMxfp4> {
  uint4 keys[kTileRows][3];                  // bf16 [position][group], padded to 24 groups.
  uint4 values[kValueWarps][kSlabSteps][4];  // [warp][step][lane % 4]: one factor for each of the
                                             // four matrices that the lane loads in that step.
};

// A tile lies in eight *bands* of eight rows, so that one bulk copy moves a band. Rows are whole
// multiples of 16 banks apart, so ldmatrix would conflict on neighbours. Instead each band is
// padded by 16 bytes and a matrix takes one row from every band: *position* 8j + i of the matrix
// instructions is row 8i + j. The order does not matter to a softmax.
template <KvFormat kFormat>
struct Tile {
  static constexpr int kBandRows = 8;
  static constexpr int kBandBytes = kBandRows * DataBytes(kFormat) + 16;

  static constexpr int RowOffset(int row) {
    return row / kBandRows * kBandBytes + row % kBandRows * DataBytes(kFormat);
  }

  static constexpr int RowAt(int position) { return position % 8 * 8 + position / 8; }

  // This lane's ldmatrix address for 32 bytes of 16 positions from `position` on. The matrices are
  // (first 8 positions, first 16 bytes), (next 8, first 16), (first 8, next 16), (next 8, next 16).
  static constexpr int MatrixOffset(int position, int lane) {
    return RowOffset(RowAt(position + lane % 16)) + lane / 16 * 16;
  }

  alignas(128) uint8_t rows[kTileRows / kBandRows * kBandBytes];
};

// What the score warps tell the value warps beside a tile's weights. After a split's last tile
// comes one more note, with no weights, that carries its totals.
template <int kQueries>
struct alignas(16) Note {
  union {
    float rescale[kQueries];  // Multiplies the output so far, if `rescaled`.
    float reference[kQueries];
  };
  union {
    float tile_max[kScoreWarps][kQueries];  // Scratch for the score warps.
    float totals[kScoreWarps][kQueries];    // Sums of the weights, relative to `reference`.
  };
  int32_t rescaled;
};

// A place in a ring of `kSlots` buffers that are each filled, then drained.
template <int kSlots>
struct RingCursor {
  int slot = 0;
  uint32_t parity = 0;

  __device__ void Advance() {
    if (++slot == kSlots) {
      slot = 0;
      parity ^= 1;
    }
  }
};

template <int kSlots>
class Ring {
 public:
  using Cursor = RingCursor<kSlots>;

  __device__ void Init(int filling_warps, int draining_warps) {
    for (Mbarrier& barrier : filled_) barrier.Init(filling_warps);
    for (Mbarrier& barrier : drained_) barrier.Init(draining_warps);
  }

  __device__ void WaitDrained(Cursor at) { drained_[at.slot].Wait(at.parity ^ 1); }
  __device__ void MarkFilled(Cursor at) { filled_[at.slot].ArriveAsWarp(); }
  __device__ void WaitFilled(Cursor at) { filled_[at.slot].Wait(at.parity); }
  __device__ void MarkDrained(Cursor at) { drained_[at.slot].ArriveAsWarp(); }
  __device__ Mbarrier& filled(Cursor at) { return filled_[at.slot]; }

 private:
  Mbarrier filled_[kSlots];
  Mbarrier drained_[kSlots];
};

template <KvFormat kFormat, int kQueries>
struct SharedState {
  // As many as fit the 227 KiB of a block.
  static constexpr int kStages = kFormat == KvFormat::kBf16  ? 2
                                 : kFormat == KvFormat::kFp8 ? (kQueries == 16   ? 5
                                                                : kQueries == 32 ? 4
                                                                                 : 3)
                                                             : (kQueries == 16 ? 8 : 5);
  static constexpr int kNotes = kFormat == KvFormat::kBf16 && kQueries == 64 ? 1 : 3;
  static constexpr int kSlabBytes = kQueries * kSlabLineBytes;

  alignas(kSlabAlignment) uint8_t query[kKeySlabs][kSlabBytes];  // 16-bit [query][column]
  alignas(kSlabAlignment) uint8_t weights[kNotes][kSlabBytes];   // bf16 [query][position]
  Tile<kFormat> tiles[kStages];
  TileScales<kFormat> scales[kStages];
  Note<kQueries> notes[kNotes];

  // Private to the score warps.
  alignas(16) float score_factor[kQueries];  // From a dot product to a base-2 score.
  alignas(16) int32_t row_limit[kQueries];

  Ring<kStages> tile_ring;  // Load warps fill; value warps, the later readers, drain.
  Ring<kNotes> note_ring;   // Score warps fill; value warps drain.
};

// A thread's place in its role.
struct Lane {
  int warp;
  int index;

  __device__ int g() const { return index / 4; }
  __device__ int c() const { return index % 4; }
};

}  // namespace mla::sm90
