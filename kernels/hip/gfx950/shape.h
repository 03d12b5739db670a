// The geometry of the attention kernels, shared by the kernels, their launcher and the report.
//
// A *strip* is 16 rows: one side of a matrix instruction, and what one wave loads. A *tile* is the
// strips that a workgroup takes at a time, and a *stage* is the place of one tile in the LDS ring.
// A *panel* is 16 queries. A panel's waves are its *parts*: each scores its share of a tile's
// strips, then accumulates its share of the value columns over the whole tile.
#pragma once

#include "kernels/rows/format.h"

namespace mla::gfx950 {

inline constexpr int kLanes = 64;
inline constexpr int kLdsBytes = 163840;  // Of one CU.
inline constexpr int kChunkBytes = 16;    // What one lane loads at a time.
inline constexpr int kStripRows = 16;
inline constexpr int kPanelQueries = 16;
inline constexpr int kStepRows = 32;  // Rows that one matrix instruction of PV sums over.

struct Shape {
  RowLayout rows;  // One of kRowLayouts.
  Precision precision;
  int panels;

  constexpr bool bf16() const { return rows.format == KvFormat::kBf16; }
  constexpr bool fp8() const { return rows.format == KvFormat::kFp8; }
  constexpr bool mxfp4() const { return rows.format == KvFormat::kMxfp4; }
  constexpr bool fp8_weights() const { return fp8() && precision != Precision::kDefault; }
  // By default a weight is the sum of two bf16s. With one, an outlier column whose terms happen to
  // cancel leaves an error of 0.009, which is past the bound.
  constexpr int weight_terms() const { return precision == Precision::kDefault ? 2 : 1; }

  // With one panel a tile is as many bytes of rows in every format. Four need more LDS for their
  // weights.
  constexpr int strips() const { return bf16() ? 2 : mxfp4() && panels == 1 ? 8 : 4; }
  constexpr int tile_rows() const { return strips() * kStripRows; }
  constexpr int steps() const { return tile_rows() / kStepRows; }
  constexpr int stages() const { return strips() == 8 || (fp8() && panels > 1) ? 3 : 4; }

  constexpr int parts() const { return panels == 1 ? strips() : 2; }
  constexpr int part_strips() const { return strips() / parts(); }
  constexpr int part_columns() const { return rows.value_width / parts(); }
  constexpr int threads() const { return panels * parts() * kLanes; }
  constexpr int group_queries() const { return panels * kPanelQueries; }

  // The load instructions of one strip: its rows, their scales, and one for page numbers.
  constexpr int row_chunks() const { return rows.data_bytes() / kChunkBytes; }
  constexpr int row_loads() const { return (kStripRows * row_chunks() + kLanes - 1) / kLanes; }
  constexpr int row_scales() const { return mxfp4() ? rows.mx_groups() : fp8() ? 1 : 0; }
  constexpr int scale_loads() const { return (kStripRows * row_scales() + kLanes - 1) / kLanes; }
  constexpr int strip_loads() const { return row_loads() + scale_loads() + 1; }

  // A strip in LDS: rows, a dword for each scale, a dword for each row's page number. The padding
  // puts neighbouring strips, which one transposing read spans, in different banks.
  constexpr int scales_offset() const { return kStripRows * rows.data_bytes(); }
  constexpr int pages_offset() const { return scales_offset() + kStripRows * 4 * row_scales(); }
  constexpr int strip_bytes() const {
    return pages_offset() + kStripRows * 4 + (bf16() ? 0 : kChunkBytes);
  }
  constexpr int stage_bytes() const { return strips() * strip_bytes(); }

  // After the ring: the softmax weights, two floats for each query of each wave, and MXFP4's
  // table of exponents.
  constexpr int weight_bytes() const { return fp8_weights() ? 1 : 2; }
  constexpr int term_bytes() const { return tile_rows() * kPanelQueries * weight_bytes(); }
  constexpr int panel_weight_bytes() const { return weight_terms() * term_bytes(); }
  constexpr int weights_offset() const { return stages() * stage_bytes(); }
  constexpr int exchange_offset() const { return weights_offset() + panels * panel_weight_bytes(); }
  constexpr int exponents_offset() const {
    return exchange_offset() + 2 * panels * parts() * kPanelQueries * 4;
  }
  constexpr int exponent_group_bytes() const { return tile_rows() * 2 + kChunkBytes; }
  constexpr int lds_bytes() const {
    return exponents_offset() +
           (mxfp4() ? rows.value_width / kMxGroupValues * exponent_group_bytes() : 0);
  }

  constexpr bool operator==(const Shape&) const = default;
};

inline constexpr int kWidePanels = 4;

// The coarsest rounding that a format's kernels have a use for, within what `precision` allows.
constexpr Precision KernelPrecision(KvFormat format, Precision precision) {
  if (!AllowsRoundedQuery(precision)) return Precision::kDefault;
  switch (format) {
    case KvFormat::kBf16:
      return Precision::kDefault;
    case KvFormat::kFp8:
      return Precision::kFp8;
    case KvFormat::kMxfp4:
      return precision;
  }
  __builtin_unreachable();
}

// The kernel for a request.
constexpr Shape ShapeFor(const RowLayout& layout, Precision precision, int max_queries) {
  return {PackedLayout(layout.format, layout), KernelPrecision(layout.format, precision),
          max_queries <= kPanelQueries ? 1 : kWidePanels};
}

// The plain kernel gives each query a wave.
inline constexpr int kPlainQueries = 4;

// The reduce shares a query's splits among this many sets of lanes, a power of two.
constexpr int ReduceWays(int max_split_count) {
  int ways = 1;
  while (ways < 16 && 4 * ways < max_split_count) ways *= 2;
  return ways;
}

// The waves that it then takes for a query. A lane has four columns.
constexpr int ReduceWaves(RowShape shape, int ways) {
  return shape.value_width / (4 * kLanes) * ways;
}

inline constexpr int kCopyThreads = 256;

// The read-only kernel, which benchmarks take as the floor. A wave reads kStreamBytes.
struct StreamArgs {
  const uint8_t* from;
  int64_t bytes;  // At least kChunkBytes.
};
inline constexpr int kStreamBytes = 8192;

}  // namespace mla::gfx950
