// What the sm90 attention kernels cost, for the planner.
#pragma once

#include <array>

#include "kernels/cuda/sm90/launch.h"
#include "kernels/plan/plan.h"

namespace mla::sm90 {

// A tile's time with 16, 32 and 64 queries, and with 64 and one term.
constexpr std::array<int, 4> TileNs(KvFormat format) {
  switch (format) {
    case KvFormat::kBf16:
      return {2700, 2700, 2700, 2300};
    case KvFormat::kFp8:
      return {1400, 1700, 2400, 1950};
    case KvFormat::kMxfp4:
      return {1400, 1900, 2600, 2200};
  }
  __builtin_unreachable();
}

// `bytes_per_ns` is what the device's memory sustains. The other times are an H100 80GB HBM3's.
inline KernelModel CostModel(const RowLayout& layout, Precision precision, int max_queries,
                             int multiprocessors, float bytes_per_ns) {
  const int queries = GroupQueries(max_queries);
  return {.workers = multiprocessors,
          .tile_rows = kTileRows,
          .group_queries = queries,
          .tile_ns = TileNs(layout.format)[WeightTerms(queries, precision) == 1 ? 3 : queries / 32],
          .memory_tile_ns = static_cast<float>(kTileRows * layout.row_bytes()) / bytes_per_ns,
          .split_ns = 40 * queries,
          .merge_ns = queries == 16 ? 1500 : 3000,  // Only the narrowest has the reduce beside it.
          .partial_ns = 0.4f * static_cast<float>(queries)};
}

}  // namespace mla::sm90
