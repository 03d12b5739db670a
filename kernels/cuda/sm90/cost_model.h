// What the sm90 attention kernels cost, for the planner.
#pragma once

#include "kernels/cuda/sm90/launch.h"
#include "kernels/plan/plan.h"

namespace mla::sm90 {

// `bytes_per_ns` is what the device's memory sustains. The other times are an H100 80GB HBM3's.
inline KernelModel CostModel(KvFormat format, Precision precision, int max_queries,
                             int multiprocessors, float bytes_per_ns) {
  const int queries = GroupQueries(max_queries);
  // With 16, 32 and 64 queries, and with 64 and one term.
  constexpr int kBf16TileNs[] = {2700, 2700, 2700, 2300};
  constexpr int kFp8TileNs[] = {1400, 1700, 2400, 1950};
  constexpr int kMxfp4TileNs[] = {1400, 1900, 2600, 2200};
  const int* tile_ns = format == KvFormat::kBf16  ? kBf16TileNs
                       : format == KvFormat::kFp8 ? kFp8TileNs
                                                  : kMxfp4TileNs;
  return {.workers = multiprocessors,
          .tile_rows = kTileRows,
          .group_queries = queries,
          .tile_ns = tile_ns[WeightTerms(queries, precision) == 1 ? 3 : queries / 32],
          .memory_tile_ns = static_cast<float>(kTileRows * RowBytes(format)) / bytes_per_ns,
          .split_ns = 40 * queries,
          .merge_ns = queries == 16 ? 1500 : 3000,  // Only the narrowest has the reduce beside it.
          .partial_ns = 0.4f * static_cast<float>(queries)};
}

}  // namespace mla::sm90
