// What differs between the narrow kernels: their roles, buffers and registers.
#pragma once

#include "kernels/cuda/sm90/lane.cuh"
#include "kernels/cuda/sm90/launch.h"
#include "kernels/cuda/sm90/wgmma.cuh"
#include "kernels/rows/format.h"

namespace mla::sm90::narrow {

// A weight is the sum of two bf16 numbers: see Arithmetic. Memory is the limit, so that is free.
inline constexpr int kTerms = 2;

template <RowLayout rows, int queries>
struct Variant {
  static constexpr RowLayout kRows = rows;
  static constexpr KvFormat kFormat = rows.format;
  static constexpr int kKeyWidth = rows.key_width;
  static constexpr int kKeySlabs = kKeyWidth / kSlabColumns;
  static constexpr int kValueWarps = rows.value_width / kSlabColumns;  // Each holds one slab.
  static constexpr int kValueGroups = kValueWarps / kGroupWarps;
  static constexpr int kQueries = queries;
  static constexpr bool kBf16 = kFormat == KvFormat::kBf16;

  // Slabs of 64 columns that the key warps take off the score warps. bf16 keys need no widening.
  // The softmax does not shrink with the rows, so the shortest leave the score warps no time.
  static constexpr int kScoreWarpSlabs = kBf16               ? kKeySlabs
                                         : kValueGroups == 1 ? (queries == 16 ? 1 : 0)
                                                             : (queries == 16 ? 3 : 2);
  static constexpr int kKeyWarpSlabs = kKeySlabs - kScoreWarpSlabs;
  static constexpr bool kHasKeyWarps = kKeyWarpSlabs > 0;
  static constexpr int kWarpgroups = 2 + kValueGroups + kHasKeyWarps;

  // An instruction for 32 columns takes little longer than one for 16, so with 16 queries the
  // second terms are 16 more columns. Otherwise they are a second instruction.
  static constexpr bool kTermsSideBySide = queries == 16;

  // Where memory is the limit, an SM keeps only 54 to 64 KB in flight. With more, queues build up
  // in the crossbar and serve the SMs unevenly, and the last ones finish alone. Short rows are
  // mostly faster without this.
  static constexpr bool kPaced =
      kFormat != KvFormat::kMxfp4 && (kValueGroups == 2 || (!kBf16 && queries == 32));
  static constexpr int kPaceQuarters = kBf16 ? 1 : 2;  // Land before the next warp may start.

  // Buffers: what fits in shared memory, beside a block of the reduce.
  static constexpr int kRingBytes = (kBf16                                        ? 144
                                     : kFormat == KvFormat::kFp8 || queries == 16 ? 108
                                                                                  : 90)
                                    << 10;
  static constexpr int kStages = kRingBytes / (kTileRows * rows.data_bytes());
  static constexpr int kNotes = kScoreWarpSlabs == 0 ? 3 : 2;

  // Registers of each role's threads.
  static constexpr int kLoadRegisters = queries == 32 ? 48 : 40;
  static constexpr int kKeyRegisters = queries == 16 ? 72 : 80;
  static constexpr int kScoreRegisters = queries == 16 ? 72 : 96;
  static constexpr int kValueRegisters = 128;
  static constexpr int kAllRegisters = kLoadRegisters + (kHasKeyWarps ? kKeyRegisters : 0) +
                                       kScoreRegisters + kValueGroups * kValueRegisters;
  static constexpr int kLaunchRegisters = (kAllRegisters / 8 + kWarpgroups - 1) / kWarpgroups * 8;
  static constexpr int kFreeRegisters = 65536 - kLaunchRegisters * kWarpgroups * kWarpgroupThreads;
  static_assert(LeavesRoomForReduce(rows, queries) ==
                (kFreeRegisters >= kReduceRegisters * kSmallReduceThreads));
};

}  // namespace mla::sm90::narrow
