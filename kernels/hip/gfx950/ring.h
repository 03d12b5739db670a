// The ring of tiles in LDS: where a row's bytes lie, and the loads that put them there.
#pragma once

#include "kernels/args.h"
#include "kernels/hip/gfx950/lanes.h"

namespace mla::gfx950 {

// A row's chunks are stored with their index XORed with this, which spreads both the operand reads
// and the transposing reads over all banks. A load into LDS writes consecutive addresses, so the
// XOR is applied to its source.
template <Shape kShape>
MLA_DEVICE int Swizzle(int row) {
  if constexpr (kShape.bf16()) return row & 6;
  if constexpr (kShape.fp8()) return (0b01'11'10'00 >> ((row >> 2) * 2)) & 3;
  return 0;
}

// The address of chunk `chunk + lane_chunk` of `row` in the strip at `strip`. `chunk` is a
// constant, and as much of it as the swizzle allows ends up in the instruction's offset field.
template <Shape kShape>
MLA_DEVICE LdsAddress ChunkAddress(LdsAddress strip, int row, int chunk, int lane_chunk = 0) {
  constexpr int kSwizzled = kShape.bf16() ? 7 : kShape.fp8() ? 3 : 0;
  const int near = ((chunk & kSwizzled) + lane_chunk) ^ Swizzle<kShape>(row);
  return strip.Indexed((row * kShape.row_chunks() + near) * kChunkBytes) +
         (chunk & ~kSwizzled) * kChunkBytes;
}

// Loads one strip of each tile of a split. Lane r looks after row r, and every row has a page
// number of its own, so all page sizes take the same path.
//
// Page numbers travel through the ring too: a strip brings those of the strip `stages - 1` tiles
// later, whose loads start when it is scored. So the main loop holds no load that the compiler
// would wait for, and every strip is exactly strip_loads() instructions, as the waits assume.
template <Shape kShape>
class StripLoader {
 public:
  MLA_DEVICE StripLoader(const AttendArgs& args, const Split& split, int strip)
      : cache_(args.cache),
        // With no table there must still be something to load.
        entries_(args.cache.page_table != nullptr
                     ? args.cache.page_table + split.map.table_begin
                     : reinterpret_cast<const int32_t*>(args.plan.splits)),
        slot_base_(split.map.slot_base),
        first_row_(split.row_begin + strip * kStripRows + LaneRow()),
        last_row_(split.row_end - 1),
        offset_(strip * kShape.strip_bytes()) {}

  // The lane's page table entry for `tile`: for a split's first tiles, and for the later ones from
  // the stage that brought it.
  MLA_DEVICE int32_t FetchEntry(int tile) const { return Load<int32_t>(Entry(tile)); }
  MLA_DEVICE int32_t EntryIn(int stage) const {
    return LdsLoad<int32_t>(stage + offset_ + kShape.pages_offset() + 4 * LaneRow());
  }

  MLA_DEVICE void Start(int stage, int tile, int32_t entry) const {
    const int row = Row(tile);
    const uint32_t slot =
        slot_base_ + (cache_.page_table != nullptr ? SlotInPage(cache_.layout, entry, row) : row);
    const int strip = stage + offset_;
    StartRows(strip, slot);
    StartScales(strip + kShape.scales_offset(), slot);
    LoadToLds<4, kStripRows>(strip + kShape.pages_offset(), Entry(tile + kShape.stages() - 1));
  }

 private:
  // Rows past the split's end repeat its last one, since theirs could hold NaN or not exist.
  MLA_DEVICE int Row(int tile) const {
    return Lesser(first_row_ + tile * kShape.tile_rows(), last_row_);
  }

  MLA_DEVICE const int32_t* Entry(int tile) const {
    const uint32_t index = cache_.page_table != nullptr ? PageIndexOf(cache_.layout, Row(tile)) : 0;
    return entries_ + index;
  }

  // Each instruction takes 64 consecutive chunks: 1 KiB of consecutive memory within a page.
  MLA_DEVICE void StartRows(int strip, uint32_t slot) const {
    constexpr int kChunks = kShape.row_chunks();
    // This many loads hold a whole number of rows, after which the lanes' columns repeat.
    constexpr int kPeriod = kChunks / Lesser(kChunks & -kChunks, kLanes);
    // Where registers are scarcer than cycles, the lane's rows and columns are worked out anew.
    const uint32_t lane =
        kShape.panels > 1 || kShape.bf16() ? Opaque(Lane()) & (kLanes - 1) : Lane();
    const auto index = [lane](int load)
                           MLA_INLINE_LAMBDA { return load % kPeriod * kLanes + lane; };
    const auto row = [index](int load) MLA_INLINE_LAMBDA {
      return index(load) / kChunks + load / kPeriod * kPeriod * kLanes / kChunks;
    };
    Regs<kShape.row_loads()> slots;
    MLA_UNROLL
    for (int i = 0; i < kShape.row_loads(); ++i) slots[i] = Shuffle(slot, 4 * row(i));
    KeepOrder();
    // Items with many queries have several groups, which read the same rows.
    constexpr Reuse kReuse = kShape.panels == 1 ? Reuse::kNever : Reuse::kLikely;
    Repeat<kShape.row_loads()>([&](auto i) MLA_INLINE_LAMBDA {
      constexpr int kActive = Lesser(kLanes, kStripRows * kChunks - i.value * kLanes);
      const uint32_t chunk = (index(i.value) % kChunks) ^ Swizzle<kShape>(row(i.value));
      LoadToLds<kChunkBytes, kActive, kReuse>(
          strip + i.value * kLanes * kChunkBytes,
          cache_.rows + chunk * kChunkBytes +
              uint64_t{slots[i.value]} * static_cast<uint32_t>(cache_.layout.row_stride));
    });
  }

  // MXFP4 scales have no alignment, so they come a byte at a time, as [group][row] dwords.
  MLA_DEVICE void StartScales(int lds, uint32_t slot) const {
    const uint8_t* scales =
        cache_.scales + uint64_t{slot} * static_cast<uint32_t>(cache_.layout.scale_stride);
    if constexpr (kShape.fp8()) LoadToLds<4, kStripRows>(lds, scales);
    if constexpr (kShape.mxfp4()) {
      Repeat<kShape.scale_loads()>([&](auto i) MLA_INLINE_LAMBDA {
        constexpr int kActive = Lesser(kLanes, kStripRows * kShape.row_scales() - i.value * kLanes);
        LoadToLds<1, kActive>(lds + i.value * kLanes * 4, scales + Quarter() + 4 * i.value);
      });
    }
  }

  CacheView cache_;
  const int32_t* entries_;
  int32_t slot_base_;
  int32_t first_row_;
  int32_t last_row_;
  int offset_;  // Of the strip in a stage.
};

}  // namespace mla::gfx950
