// The loads that fill the ring, straight from memory. Each wave loads its own strips of each tile.
//
// A wave's strips are *even* if each lies whole within one page. Then their addresses are scalars.
//
// Page numbers travel through the ring too: a strip brings those of the first strip whose loads
// start after it is used. So the main loop holds no load that the compiler would wait for, and a
// tile is always wave_loads() instructions, as the waits assume.
#pragma once

#include "kernels/args.h"
#include "kernels/hip/gfx950/ring.h"

namespace mla::gfx950 {

template <Shape kShape>
class Loader {
  // After this many rows, which are kPeriod loads, the lanes' columns and the swizzle repeat.
  static constexpr int kPeriodRows = kShape.bf16() || kShape.flashmla() ? 8 : kStripRows;

 public:
  // The page table's entry for the lane's row, in each of the wave's strips.
  using Entries = Array<int32_t, kShape.wave_strips()>;

  MLA_DEVICE Loader(const AttendArgs& args, const Split& split, int wave)
      : cache_(args.cache),
        // With no table there must still be something to load.
        entries_(paged() ? reinterpret_cast<const uint8_t*>(args.cache.page_table +
                                                            split.map.table_begin)
                         : reinterpret_cast<const uint8_t*>(args.plan.splits)),
        slot_base_(split.map.slot_base),
        own_rows_(wave * kShape.wave_strips() * kStripRows),
        last_row_(split.row_end - 1),
        offset_(wave * kShape.wave_strips() * kShape.strip_bytes()) {
    // Contiguous rows are one huge page, at whichever entry.
    if (!paged()) {
      cache_.layout.page_shift = 30;
      cache_.layout.page_stride = 0;
    }
    const bool even = cache_.layout.page_tokens() >= kStripRows &&
                      (row_stride() | scale_stride()) <= INT32_MAX / kStripRows;
    last_even_row_ = even ? split.row_end - kShape.wave_strips() * kStripRows : -1;
  }

  // Before the first Start. It takes a while, so it goes after the split's ordinary loads.
  MLA_DEVICE void Prepare() {
    MLA_UNROLL
    for (int i = 0; i < kPeriod; ++i) {
      const Piece piece = PieceOf(place_.lane, i);
      row_offsets_[i] = SetAside(Regs<1>{piece.row * row_stride() + piece.byte})[0];
    }
    scale_offset_ = OwnRow(place_) * scale_stride();
  }

  // For a split's first tiles. Each is given by its first row.
  MLA_DEVICE Entries FetchEntries(int tile_row) const {
    Entries entries;
    MLA_UNROLL
    for (int s = 0; s < kShape.wave_strips(); ++s) {
      entries[s] = Load<int32_t>(
          entries_ + EntryOffset(tile_row + own_rows_ + s * kStripRows + OwnRow(Place())));
    }
    return entries;
  }

  // Those that came with the tile in `stage`.
  MLA_DEVICE Entries EntriesIn(int stage) const {
    Entries entries;
    MLA_UNROLL
    for (int s = 0; s < kShape.wave_strips(); ++s) {
      entries[s] = LdsLoad<int32_t>(LdsAddress(stage + offset_ + 4 * (place_.lane % kDwordLanes)) +
                                    (s * kShape.strip_bytes() + kShape.pages_offset()));
    }
    return entries;
  }

  // A tile's loads, with their scalar addresses worked out. Those hold only for even strips.
  struct Aim {
    struct Strip {
      int32_t entry;
      Array<const uint8_t*, kStripRows / kPeriodRows> rows;
      const uint8_t* scales;  // Aligned down by `skew` bytes.
      uint32_t skew;
      const uint8_t* later_entry;
    };

    int row;  // The wave's first.
    Array<Strip, kShape.wave_strips()> strips;
  };

  // Touches no memory, so it can go wherever there is time, and be for a tile that does not exist.
  MLA_DEVICE Aim AimAt(int tile_row, Entries entries) const {
    Aim aim = {.row = tile_row + own_rows_};
    MLA_UNROLL
    for (int s = 0; s < kShape.wave_strips(); ++s) {
      typename Aim::Strip& strip = aim.strips[s];
      const int row = aim.row + s * kStripRows;
      const uint32_t slot = Slot(row, FirstLane(entries[s]));
      strip.entry = entries[s];
      MLA_UNROLL
      for (int i = 0; i < kStripRows / kPeriodRows; ++i) {
        strip.rows[i] = MakeBase(RowAt(slot + i * kPeriodRows)).address;
      }
      if constexpr (kShape.scale_loads() > 0) {
        strip.skew = SkewOf(ScalesAt(slot));
        strip.scales = MakeBase(ScalesAt(slot) - strip.skew).address;
      }
      strip.later_entry = MakeBase(entries_ + EntryOffset(row + kLaterRows)).address;
    }
    return aim;
  }

  // Does nothing for a tile past the split's end.
  MLA_DEVICE void Start(int stage, const Aim& aim) const {
    const auto strip = [&](int s)
                           MLA_INLINE_LAMBDA { return stage + offset_ + s * kShape.strip_bytes(); };
    if (!Seldom(aim.row > last_even_row_)) {
      MLA_UNROLL
      for (int s = 0; s < kShape.wave_strips(); ++s) StartEven(strip(s), aim.strips[s]);
    } else if (aim.row - own_rows_ <= last_row_) {
      MLA_UNROLL
      for (int s = 0; s < kShape.wave_strips(); ++s) {
        StartScattered(strip(s), aim.row + s * kStripRows, aim.strips[s].entry);
      }
    }
  }

 private:
  static constexpr int kChunks = kShape.row_chunks();
  static constexpr int kDwordLanes = kStripRows * kShape.row_lanes();
  static constexpr int kLaterRows = (kShape.tiles_ahead() + 1) * kShape.tile_rows();
  static constexpr int kScaleLanes = kShape.flashmla() ? kLanes : kDwordLanes;
  static constexpr int kPeriod = kShape.row_loads() * kPeriodRows / kStripRows;
  // Items with many queries have several groups, which read the same rows.
  static constexpr Reuse kReuse = kShape.narrow() ? Reuse::kNever : Reuse::kLikely;

  // What a lane fetches in one load. A load takes 64 consecutive chunks: 1 KiB within a page.
  struct Piece {
    uint32_t row;
    uint32_t byte;
  };

  // Of FlashMLA's rows, a period's last load takes the rotary values.
  static constexpr bool IsRotary(int load) {
    return kShape.flashmla() && load % kPeriod == kPeriod - 1;
  }

  // Where a load lands in its strip.
  static constexpr int OffsetOf(int load) {
    if (IsRotary(load)) return kShape.rotary_offset() + load / kPeriod * kLanes * kChunkBytes;
    return kShape.load_offset(kShape.flashmla() ? load - load / kPeriod : load);
  }

  static MLA_DEVICE Piece PieceOf(uint32_t lane, int load) {
    if (IsRotary(load)) {
      const uint32_t row = lane / kRotaryChunks + load / kPeriod * kPeriodRows;
      return {row,
              kFlashMlaRotaryOffset + (lane % kRotaryChunks ^ RotarySwizzle(row)) * kChunkBytes};
    }
    const uint32_t index = load % kPeriod * kLanes + lane;
    const uint32_t row = index / kChunks + load / kPeriod * kPeriodRows;
    return {row, (index % kChunks ^ Swizzle<kShape>(row)) * kChunkBytes};
  }

  static constexpr int ActiveLanes(int load) {
    return kShape.flashmla() ? kLanes : portable::Min(kLanes, kStripRows * kChunks - load * kLanes);
  }

  MLA_DEVICE bool paged() const { return cache_.page_table != nullptr; }
  MLA_DEVICE uint32_t row_stride() const { return cache_.layout.row_stride; }
  MLA_DEVICE uint32_t scale_stride() const {
    return kShape.flashmla() ? row_stride() : cache_.layout.scale_stride;
  }

  // The row of a strip whose page number and scales the lane looks after.
  static MLA_DEVICE uint32_t OwnRow(Place place) {
    return place.lane / kShape.row_lanes() % kStripRows;
  }

  // Rows past the split's end repeat its last one, since theirs could hold NaN or not exist.
  MLA_DEVICE uint32_t EntryOffset(int row) const {
    return 4 * PageIndexOf(cache_.layout, portable::Min(row, last_row_));
  }
  MLA_DEVICE uint32_t Slot(int row, int32_t entry) const {
    return slot_base_ + SlotInPage(cache_.layout, entry, row);
  }

  MLA_DEVICE const uint8_t* RowAt(uint32_t slot) const {
    return cache_.rows + uint64_t{slot} * row_stride();
  }
  MLA_DEVICE const uint8_t* ScalesAt(uint32_t slot) const {
    if constexpr (kShape.flashmla()) return RowAt(slot) + kFlashMlaScalesOffset;
    return cache_.scales + uint64_t{slot} * scale_stride();
  }
  static MLA_DEVICE uint32_t SkewOf(const uint8_t* scales) {
    return kShape.mxfp4() ? reinterpret_cast<uintptr_t>(scales) & 3 : 0;
  }

  MLA_DEVICE void StartEven(int strip, const typename Aim::Strip& aim) const {
    ScalarBase base = kShape.scale_loads() > 0 ? MakeBase(aim.scales) : ScalarBase{};
    StartScales(strip, kShape.narrow() || kShape.short_rows() ? place_ : Place(),
                scale_offset_ + aim.skew, [&](int lds, uint32_t offset) MLA_INLINE_LAMBDA {
                  LoadToLds<4, kScaleLanes>(lds, base, offset);
                });
    Repeat<kShape.row_loads()>([&](auto i) MLA_INLINE_LAMBDA {
      constexpr int kOffset = OffsetOf(i.value);
      if constexpr (i.value % kPeriod == 0) base = MakeBase(aim.rows[i.value / kPeriod]);
      LoadToLds<kChunkBytes, ActiveLanes(i.value), kReuse>(strip + kOffset, base,
                                                           row_offsets_[i.value % kPeriod]);
    });
    LoadToLds<4, kDwordLanes>(strip + kShape.pages_offset(), MakeBase(aim.later_entry), 0);
  }

  // Registers are scarce, so the lane's rows and columns are worked out anew.
  MLA_DEVICE void StartScattered(int strip, int row, int32_t entry) const {
    const Place place;
    const uint32_t slot = Slot(portable::Min<int>(row + OwnRow(place), last_row_), entry);
    Regs<kShape.row_loads()> slots;
    MLA_UNROLL
    for (int i = 0; i < kShape.row_loads(); ++i) {
      slots[i] = Shuffle(slot, 4 * kShape.row_lanes() * PieceOf(place.lane, i).row);
    }
    KeepOrder();
    Repeat<kShape.row_loads()>([&](auto i) MLA_INLINE_LAMBDA {
      constexpr int kOffset = OffsetOf(i.value);
      LoadToLds<kChunkBytes, ActiveLanes(i.value), kReuse>(
          strip + kOffset, RowAt(slots[i.value]) + PieceOf(place.lane, i.value).byte);
    });
    const uint32_t skew = SkewOf(ScalesAt(slot));
    StartScales(strip, place, skew, [&](int lds, uint32_t offset) MLA_INLINE_LAMBDA {
      LoadToLds<4, kScaleLanes>(lds, ScalesAt(slot) - skew + offset);
    });
    LoadToLds<4, kDwordLanes>(strip + kShape.pages_offset(),
                              entries_ + EntryOffset(row + OwnRow(place) + kLaterRows));
  }

  // The lane's row has its scales `first` bytes after an aligned base, which `load` adds.
  static MLA_DEVICE void StartScales(int strip, Place place, uint32_t first, auto load) {
    const int lds = strip + kShape.scales_offset();
    if constexpr (kShape.fp8()) load(lds, first);
    if constexpr (kShape.flashmla()) load(lds, first + 4 * place.g);
    if constexpr (kShape.mxfp4()) {
      LdsStore(LdsAddress(strip + 4 * OwnRow(place)) + kShape.skews_offset(), first & 3);
      MLA_UNROLL
      for (int i = 0; i < kShape.scale_loads(); ++i) {
        // Every dword that is fetched holds one of the row's scales.
        const int byte = portable::Min(16 * i + 4 * (place.lane & 3), kShape.rows.mx_groups() - 1);
        load(lds + i * kShape.dword_load_bytes(), (first + byte) & ~3u);
      }
    }
  }

  Place place_;
  CacheView cache_;
  const uint8_t* entries_;
  int32_t slot_base_;
  int32_t own_rows_;  // Where the wave's strips begin in a tile.
  int32_t last_row_;
  int32_t last_even_row_;  // The last at which they can begin and be evenly spaced.
  int offset_;             // Where they begin in a stage.
  // From an even strip's first row.
  Regs<kPeriod> row_offsets_;
  uint32_t scale_offset_;
};

}  // namespace mla::gfx950
