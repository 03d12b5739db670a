// What differs between the attention kernels: their roles, buffers and registers.
#pragma once

#include "kernels/cuda/sm90/ptx.cuh"
#include "kernels/rows/format.h"

namespace mla::sm90 {

inline constexpr int kGroupWarps = kWarpgroupThreads / kWarpThreads;
inline constexpr int kValueWarps = 2 * kGroupWarps;
inline constexpr int kSlabColumns = 64;

// Serves `queries` queries, with weights that are the sum of `terms` bf16 numbers. One term errs by
// up to 2^-9, which a column a hundred times the size of the others carries past the default bound.
template <RowLayout rows, int queries, int terms>
struct Variant {
  static constexpr RowLayout kRows = rows;
  static constexpr KvFormat kFormat = rows.format;
  static constexpr int kKeyWidth = rows.key_width;
  static constexpr int kKeySlabs = kKeyWidth / kSlabColumns;
  static_assert(rows.value_width == kValueWarps * kSlabColumns, "A value warp holds one slab");
  static constexpr int kQueries = queries;
  static constexpr int kTerms = terms;
  static constexpr bool kBf16 = kFormat == KvFormat::kBf16;
  static constexpr bool kWide = queries == 64;
  // Only the coarser precisions get one term, and they also allow an fp8 query.
  static constexpr bool kRoundsQuery = terms == 1 && kFormat == KvFormat::kFp8;

  // Slabs of 64 columns that the key warps take off the score warps. bf16 keys need no widening,
  // and the wide kernels have no registers left for more warps.
  static constexpr int kKeyWarpSlabs = kBf16 || kWide ? 0 : kKeySlabs * 2 / 3;
  static constexpr bool kHasKeyWarps = kKeyWarpSlabs > 0;
  static constexpr int kWarpgroups = kHasKeyWarps ? 5 : 4;

  // An instruction for 32 columns takes little longer than one for 16, so with 16 queries the
  // second terms are 16 more columns. Otherwise they are a second instruction.
  static constexpr bool kTermsSideBySide = queries == 16;

  // The wide kernels are bound by the tensor cores. A tile's weights are held back until the next
  // one's scores are nearly done, so that the values are multiplied during the softmax.
  static constexpr bool kHoldsWeights = kWide && !kBf16;

  // Where memory is the limit, an SM keeps only 54 to 64 KB in flight. With more, queues build up
  // in the crossbar and serve the SMs unevenly, and the last ones finish alone.
  static constexpr bool kPaced = !kWide && kFormat != KvFormat::kMxfp4;
  static constexpr int kPaceQuarters = kBf16 ? 1 : 2;  // Land before the next warp may start.

  // Buffers: what fits in shared memory, in the narrow kernels beside a block of the reduce.
  static constexpr int kStages = kBf16                       ? 2
                                 : kFormat == KvFormat::kFp8 ? (kRoundsQuery ? 4 : 3)
                                                             : (queries == 16 ? 6 : 5);
  // With only two stages, the next rows' values may not wait for all of a tile to be read.
  static constexpr bool kReleasesSteps = kBf16 && kWide;
  static constexpr int kNotes = kBf16 && kWide ? 1 : 2;

  // Registers of each role's threads. The narrow kernels leave some for the reduce.
  static constexpr int kLoadRegisters = queries == 32 ? 48 : 40;
  static constexpr int kKeyRegisters = queries == 16 ? 72 : 80;
  static constexpr int kScoreRegisters = queries == 16 ? 72 : kWide ? 120 : 96;
  static constexpr int kValueRegisters = kWide ? 176 : 128;
  static constexpr int kAllRegisters =
      kLoadRegisters + (kHasKeyWarps ? kKeyRegisters : 0) + kScoreRegisters + 2 * kValueRegisters;
  static constexpr int kLaunchRegisters = (kAllRegisters / 8 + kWarpgroups - 1) / kWarpgroups * 8;
};

}  // namespace mla::sm90
