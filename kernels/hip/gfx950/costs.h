// What the planner is told of the kernels. Every time here is an estimate: none was measured on an
// MI355X.
#pragma once

#include <algorithm>

#include "kernels/hip/gfx950/shape.h"
#include "kernels/plan/plan.h"

namespace mla::gfx950 {

inline constexpr double kCyclesPerNs = 2.4;
inline constexpr double kMemoryBytesPerNs = 7000;  // AMD's figure for streaming reads.
// What one CU can draw when the others are idle: the ring's 72 KiB for each microsecond of latency.
inline constexpr double kCuBytesPerNs = 72;

// Roughly the report's SIMD-cycles for a row.
constexpr double RowCycles(Shape shape) {
  const double width = 1.0 * shape.rows.key_width / kDefaultShape.key_width;
  if (shape.flashmla()) return shape.narrow() ? 250 : 375 * shape.group_queries / 64.0;
  if (shape.narrow()) return width * (shape.bf16() ? 175 : 100);
  const int for_64 = (shape.bf16() ? 285 : 225) - (shape.precision == Precision::kDefault ? 0 : 50);
  return width * for_64 * shape.group_queries / 64.0;
}

inline KernelModel TunedModel(Shape shape, int compute_units) {
  const double compute_ns = RowCycles(shape) * shape.tile_rows() / kWaves / kCyclesPerNs;
  const int tile_bytes = shape.tile_rows() * shape.rows.row_bytes();
  const int partial_bytes = shape.group_queries * shape.rows.value_width * 4;
  return {
      .workers = compute_units,
      .tile_rows = shape.tile_rows(),
      .group_queries = shape.group_queries,
      .tile_ns = static_cast<int32_t>(std::max(compute_ns, tile_bytes / kCuBytesPerNs)),
      .memory_tile_ns = static_cast<float>(tile_bytes / kMemoryBytesPerNs),
      // Three loads, each of which needs the one before, and the report's cycles around the loop.
      .split_ns = shape.narrow() ? 5000 : 7000,
      .merge_ns = 3000,
      .partial_ns = static_cast<float>(2 * partial_bytes / kMemoryBytesPerNs),
      .invariant_rows = shape.narrow() ? 512 : 2048,
  };
}

// The plain kernel waits out a memory latency for every row, so it wants many workers.
inline KernelModel PlainModel(const RowLayout& layout, int compute_units) {
  constexpr int kTileRows = 16;
  return {
      .workers = 4 * compute_units,
      .tile_rows = kTileRows,
      .group_queries = kPlainQueries,
      .tile_ns = 1000 * kTileRows,
      .memory_tile_ns = static_cast<float>(kTileRows * layout.row_bytes() / kMemoryBytesPerNs),
      .split_ns = 2000,
      .merge_ns = 3000,
      .partial_ns =
          static_cast<float>(2 * kPlainQueries * layout.value_width * 4 / kMemoryBytesPerNs),
  };
}

}  // namespace mla::gfx950
