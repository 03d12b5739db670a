// What the sm90 attention kernels cost, for the planner.
#pragma once

#include <array>

#include "kernels/cuda/sm90/kernel_choice.h"
#include "kernels/plan/plan.h"

namespace mla::sm90 {

// A tile's time with 16 and with 32 queries.
constexpr std::array<int, 2> NarrowTileNs(KvFormat format) {
  switch (format) {
    case KvFormat::kBf16:
      return {2700, 2700};
    case KvFormat::kFp8:
    case KvFormat::kFlashMla:
      return {1400, 1700};
    case KvFormat::kMxfp4:
      return {1400, 1900};
  }
  __builtin_unreachable();
}

constexpr int WideTileNs(const RowLayout& layout, Precision precision) {
  switch (WideArithmetic(layout, precision)) {
    case Arithmetic::kTwoBf16:
      return 2150;
    case Arithmetic::kF16:
      return layout.format == KvFormat::kFp8     ? 1720
             : layout.format == KvFormat::kMxfp4 ? 1850
                                                 : 2400;
    case Arithmetic::kBf16:
      return 1650;
    case Arithmetic::kFp8:
      return 1230;
  }
  __builtin_unreachable();
}

// `bytes_per_ns` is what the device's memory sustains. The other times are an H100 80GB HBM3's.
inline KernelModel CostModel(const RowLayout& layout, Precision precision, int max_queries,
                             int multiprocessors, float bytes_per_ns) {
  const int queries = GroupQueries(layout.format, max_queries);
  const int tile_ns = queries == kWideQueries ? WideTileNs(layout, precision)
                                              : NarrowTileNs(layout.format)[queries / 32];
  return {.workers = multiprocessors,
          .tile_rows = kTileRows,
          .group_queries = queries,
          .tile_ns = tile_ns * layout.key_width / kDefaultShape.key_width,
          .memory_tile_ns = static_cast<float>(kTileRows * layout.row_bytes()) / bytes_per_ns,
          .split_ns = 500 + 70 * queries,
          .merge_ns = queries == 16 ? 1500 : 2500,  // The narrowest has the reduce beside it.
          .partial_ns = 0.4f * static_cast<float>(queries),
          // By these costs, the sizes that lose least on the standard and the wide shapes.
          .invariant_rows = queries == kWideQueries ? 2048 : 16 * queries};
}

}  // namespace mla::sm90
