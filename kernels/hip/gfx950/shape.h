// The geometry of the attention kernels, shared by the kernels, their launcher and the report.
//
// A *strip* is 16 rows and a *panel* is 16 queries: the two sides of a matrix instruction. A *step*
// is two strips, which is what one instruction of the value product sums over. A *tile* is the
// steps that a workgroup takes at a time, and a *stage* is the place of one tile in the LDS ring.
#pragma once

#include "kernels/rows/foreign_rows.h"
#include "kernels/rows/format.h"

namespace mla::gfx950 {

inline constexpr int kLanes = 64;
inline constexpr int kLdsBytes = 163840;  // Of one CU.
inline constexpr int kBanksBytes = 256;   // One dword in each bank of the LDS.
inline constexpr int kChunkBytes = 16;    // What one lane loads at a time.
inline constexpr int kWaves = 4;          // One for each SIMD, with all of its 512 registers.
inline constexpr int kStripRows = 16;
inline constexpr int kStepRows = 2 * kStripRows;
inline constexpr int kPanelQueries = 16;
inline constexpr int kSpanColumns = 128;  // What the long matrix instruction sums over.
inline constexpr int kRotaryChunks = 8;   // Of a FlashMLA row.

// How the softmax weights enter the value product. With one bf16, an outlier column whose terms
// happen to cancel leaves an error of 0.009, which is past the default bound. An f16 has
// the bits, and fp8 and fp4 values are exact in it, but bf16 ones are not.
enum class WeightType { kTwoBf16, kBf16, kF16 };

struct Shape {
  RowLayout rows;  // Packed.
  Precision precision;
  int group_queries;  // 16 in a *narrow* kernel. 64 or 128 in a *wide* one.
  ForeignCache foreign = ForeignCache::kNone;

  // Float16 rows lie as bf16 ones do, so this holds for them too.
  constexpr bool bf16() const { return rows.format == KvFormat::kBf16; }
  constexpr bool f16() const { return foreign == ForeignCache::kF16; }
  constexpr bool fp8() const { return rows.format == KvFormat::kFp8; }
  constexpr bool mxfp4() const { return rows.format == KvFormat::kMxfp4; }
  constexpr bool flashmla() const { return rows.format == KvFormat::kFlashMla; }
  constexpr bool fp8_values() const { return fp8() || flashmla(); }
  constexpr bool narrow() const { return group_queries == kPanelQueries; }
  // These leave registers and LDS to spare.
  constexpr bool short_rows() const { return rows.key_width <= 384; }

  constexpr WeightType weight_type() const {
    if (f16()) return WeightType::kF16;
    if (precision != Precision::kDefault) return fp8() ? WeightType::kF16 : WeightType::kBf16;
    return narrow() || bf16() || flashmla() ? WeightType::kTwoBf16 : WeightType::kF16;
  }
  // Whether a row has a float scale, which is part of its weight.
  constexpr bool scaled_rows() const {
    return fp8() || (mxfp4() && weight_type() == WeightType::kF16);
  }

  constexpr int panels() const { return narrow() ? 1 : 2; }  // Of one wave.
  constexpr int wave_queries() const { return panels() * kPanelQueries; }

  // Waves with the same queries form a *team*, whose members take different steps of each tile.
  constexpr int teams() const { return group_queries / wave_queries(); }
  constexpr int members() const { return narrow() ? steps() : kWaves / teams(); }

  // A narrow kernel has a step for each wave, if two such tiles fit.
  constexpr int steps() const { return narrow() && !bf16() && !flashmla() ? kWaves : 2; }
  constexpr int tile_rows() const { return steps() * kStepRows; }
  // Such large tiles leave room for two stages, or three of short rows or FlashMLA's. The free one
  // is then filled before the wait for the next, or memory would stand idle after each wait.
  constexpr bool refills_first() const { return narrow() || bf16(); }
  constexpr int stages() const {
    return flashmla() ? 3 : !refills_first() ? 4 : short_rows() ? 3 : 2;
  }
  // In flight. A kernel that shares a room starts its loads before the last tile's stage is free.
  constexpr int tiles_ahead() const { return stages() - (shares_room() ? 2 : 1); }
  constexpr int wave_strips() const { return 2 * steps() / kWaves; }  // That each wave loads.
  // Whether a wave reads rows that another has loaded.
  constexpr bool shares_rows() const { return steps() < kWaves; }

  // The load instructions of one strip: its rows, their scales, and one for page numbers. MXFP4
  // scales have no alignment, so four lanes fetch the aligned dwords that hold a row's.
  // FlashMLA's rows are taken apart: their codes lie as fp8 rows of 512 do, their rotary values
  // follow as bf16 rows of 64, and then their scales, as [group][row].
  constexpr int row_chunks() const {
    return (flashmla() ? kFlashMlaCodes : rows.data_bytes()) / kChunkBytes;
  }
  constexpr int rotary_loads() const {
    return flashmla() ? kStripRows * kRotaryChunks / kLanes : 0;
  }
  constexpr int row_loads() const {
    return (kStripRows * row_chunks() + kLanes - 1) / kLanes + rotary_loads();
  }
  constexpr int row_lanes() const { return mxfp4() ? 4 : 1; }
  constexpr int scale_loads() const {
    return mxfp4() ? (rows.mx_groups() + 3 + 15) / 16 : fp8_values();
  }
  constexpr int wave_loads() const { return wave_strips() * (row_loads() + scale_loads() + 1); }

  // Rows that are a multiple of the banks' width would all begin in one bank. In LDS, the rows of
  // each load are then followed by a *gap* of two chunks for each of them.
  constexpr bool gapped() const { return row_chunks() * kChunkBytes % kBanksBytes == 0; }
  constexpr int load_rows() const { return kLanes / row_chunks(); }  // If gapped.
  constexpr int gap_chunks() const { return gapped() ? 2 * load_rows() : 0; }
  constexpr int load_offset(int load) const { return load * (kLanes + gap_chunks()) * kChunkBytes; }

  // A strip in LDS: rows, scales, page numbers, and for MXFP4 where in its first dword each row's
  // scales begin and its scale as a float. fp8's padding puts a step's strips, which one read
  // spans, in different banks.
  constexpr int dword_load_bytes() const { return kStripRows * row_lanes() * 4; }
  constexpr int rotary_offset() const {
    return (kStripRows * row_chunks() + (row_loads() - rotary_loads()) * gap_chunks()) *
           kChunkBytes;
  }
  constexpr int scales_offset() const {
    return rotary_offset() + rotary_loads() * kLanes * kChunkBytes;
  }
  constexpr int pages_offset() const {
    return scales_offset() + (flashmla() ? kFlashMlaGroups : scale_loads()) * dword_load_bytes();
  }
  constexpr int skews_offset() const { return pages_offset() + dword_load_bytes(); }
  constexpr int row_scales_offset() const {
    return mxfp4() ? skews_offset() + kStripRows * 4 : scales_offset();
  }
  constexpr int strip_bytes() const {
    return skews_offset() + (mxfp4() ? 2 * kStripRows * 4 : fp8_values() ? kChunkBytes : 0);
  }
  constexpr int stage_bytes() const { return 2 * steps() * strip_bytes(); }

  // After the ring, each wave of an MXFP4 kernel has a room for widened values: two spans of a step
  // in a narrow kernel, and a strip in a wide one.
  constexpr int room(int wave) const {
    const int values = narrow() ? 2 * kSpanColumns * kStepRows : rows.value_width * kStripRows;
    return stages() * stage_bytes() + (mxfp4() ? wave * values * 2 : 0);
  }
  constexpr bool shares_room() const { return mxfp4() && !narrow(); }

  // When a split ends, all of that is reused: each wave hands over up to one panel's sums. After
  // those come 16 bytes for each query of each wave.
  constexpr int handed_bytes() const { return kPanelQueries * rows.value_width * 4; }
  constexpr int notes_offset() const {
    const int running = room(kWaves);
    return running > kWaves * handed_bytes() ? running : kWaves * handed_bytes();
  }
  constexpr int lds_bytes() const { return notes_offset() + kWaves * wave_queries() * kChunkBytes; }

  constexpr bool operator==(const Shape&) const = default;
};

// The kernel for a request, with the coarsest rounding that `precision` allows and that gains time.
// Narrow kernels wait for memory, unless their rows are MXFP4. One f16 is as quick as one bf16.
// To keep the build short, only the default shape of row has coarser kernels, and neither float16
// nor FlashMLA's rows do.
constexpr Shape ShapeFor(const RowLayout& layout, Precision precision, int max_queries,
                         ForeignCache foreign = ForeignCache::kNone) {
  Shape shape = {PackedLayout(layout.format, layout), Precision::kDefault,
                 max_queries <= 16   ? 16
                 : max_queries <= 64 ? 64
                                     : 128,
                 foreign};
  if (layout.shape() != kDefaultShape || shape.f16() || shape.flashmla()) return shape;
  if (precision == Precision::kDefault || (shape.narrow() && !shape.mxfp4())) return shape;
  if (AllowsRoundedQuery(precision) && !shape.bf16()) {
    shape.precision = Precision::kFp8;
  } else if (shape.bf16()) {
    shape.precision = Precision::kBf16;
  }
  return shape;
}

// The plain kernel has this many waves, which take a query each at a time.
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
