// What every backend's scoring of index keys shares: which rows a block takes, where their keys
// lie, and the *ranks* that it leaves in the scratch. Compiles as host code and as device code.
#pragma once

#include "kernels/index_args.h"
#include "kernels/portable/block.h"
#include "kernels/rows/codec.h"

namespace mla::portable {

// Ranks are unsigned, and order as their scores do. Every number's is above these two.
inline constexpr uint32_t kAbsentRank = 0;  // Never chosen.
inline constexpr uint32_t kNanRank = 1;

constexpr uint32_t RankOf(float score) {
  constexpr uint32_t kZeroRank = 0x80000000;
  const uint32_t magnitude = MagnitudeBits(score);
  if (magnitude > kInfinityBits) return kNanRank;
  return BitsOf(score) == magnitude ? kZeroRank + magnitude : kZeroRank - magnitude;
}

// What one head adds to a score.
constexpr float IndexTerm(float dot, float query_scale, float key_scale, float weight) {
  const float product = dot * query_scale * key_scale;
  return weight * (product < 0 ? 0 : product);
}

constexpr uint32_t* RanksOf(const ChooseRowsArgs& args, int32_t token) {
  return static_cast<uint32_t*>(args.scratch) + int64_t{token} * RankRoom(args.max_visible);
}

constexpr bool IsRightLength(const ChooseRowsArgs& args, int32_t visible) {
  return IsBelow(visible, args.max_visible + 1);
}

// A token that keeps all of its rows needs no ranks.
constexpr bool IsRanked(const ChooseRowsArgs& args, int32_t visible) {
  return IsRightLength(args, visible) && visible > args.top_k;
}

constexpr bool IsHidden(uint64_t hidden, int32_t visible, int32_t row) {
  const int32_t bit = visible - 1 - row;
  return IsBelow(bit, 64) && (hidden >> bit & 1) != 0;
}

struct IndexKey {
  const uint8_t* codes;
  const uint8_t* scale;
};

// `page` is the page table's entry for `row`.
constexpr IndexKey KeyAt(const ChooseRowsArgs& args, RowMap map, int32_t page, int32_t row) {
  const int64_t slot = int64_t{map.slot_base} + SlotInPage(args.keys.layout, page, row);
  return {args.keys.DataOf(slot) + page * args.key_page_gap,
          args.keys.ScalesOf(slot) + page * args.scale_page_gap};
}

constexpr const int32_t* EntryOf(const ChooseRowsArgs& args, RowMap map, int32_t row) {
  return args.keys.page_table + map.table_begin + PageIndexOf(args.keys.layout, row);
}

// Writes entry `i` of a token's lists. `row` can be kNoRow or kWrongRow.
constexpr void List(const ChooseRowsArgs& args, int32_t token, RowMap map, int32_t i, int32_t row) {
  const int64_t at = int64_t{token} * args.list_stride + i;
  if (args.positions != nullptr) args.positions[at] = row;
  if (args.slots == nullptr) return;
  args.slots[at] = row < 0 ? row : SlotInPage(args.keys.layout, *EntryOf(args, map, row), row);
}

struct RowRange {
  int32_t begin;
  int32_t end;  // Not below begin.
};

// Part `part` of `rows` rows that are cut into `parts`, at multiples of `grain`.
constexpr RowRange PartOf(int32_t rows, int32_t part, int32_t parts, int32_t grain) {
  const int32_t each = DivideUp(DivideUp(rows, parts), grain) * grain;
  const int32_t begin = Min(part * each, rows);
  return {begin, begin + Min(each, rows - begin)};
}

// A launch that scores gives each token `parts` blocks. The tokens are the inner index, so that
// those of one sequence read its keys at about the same time.
struct ScoreArgs : ChooseRowsArgs {
  static constexpr int32_t kGrainRows = 256;

  int32_t parts;

  // With about `blocks` blocks, unless the rows are too few.
  static constexpr ScoreArgs For(const ChooseRowsArgs& args, int32_t blocks) {
    return {args, Min(DivideUp(blocks, args.tokens), DivideUp(args.max_visible, kGrainRows))};
  }

  constexpr int32_t blocks() const { return tokens * parts; }
  constexpr int32_t TokenOf(int32_t block) const { return block % tokens; }
  constexpr RowRange RowsOf(int32_t block, int32_t seen) const {
    return PartOf(IsRanked(*this, seen) ? seen : 0, block / tokens, parts, kGrainRows);
  }
};

}  // namespace mla::portable
