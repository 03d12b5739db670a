// The indexer's arguments, the same on every device. Pointers are device addresses. Compiles as
// host code and as device code.
//
// For a query token, a row scores the sum over the index heads h of
//
//   weights[h] * max(0, query_scales[h] * query[h] . the row's index key)
//
// in float32, where the max of NaN is NaN. The bits of a score depend on nothing else but the
// kernel set, so rows with equal keys tie.
#pragma once

#include <stdint.h>

#include "kernels/args.h"

namespace mla {

inline constexpr int kIndexKeyWidth = 128;
inline constexpr int kMaxIndexHeads = 64;

// Every device writes, reads and copies rows of this layout. None attends over them.
inline constexpr RowLayout kIndexKeyRows =
    PackedLayout(KvFormat::kFp8, {kIndexKeyWidth, kIndexKeyWidth});

inline constexpr int32_t kNoRow = -1;
// Fills the lists of a token whose `visible` is not in [0, max_visible].
inline constexpr int32_t kWrongRow = -2;

// Each token gets the top_k best of the rows that it sees, or all if it sees fewer. Ties go to the
// lower position, -0 equals +0, and NaN ranks below every number. Keys and page table entries
// beyond a token's `visible` are not read.
struct ChooseRowsArgs {
  CacheView keys;             // Of kIndexKeyRows, with any pages and strides. It has a page table.
  const RowMap* maps;         // [tokens]
  const int32_t* visible;     // [tokens]
  const uint64_t* hidden;     // [tokens], or null. As in AttendArgs, but every device follows it.
  const uint16_t* query;      // bf16 [tokens, heads, kIndexKeyWidth], 16-byte aligned.
  const float* query_scales;  // [tokens, heads], of any sign; null means 1.
  const float* weights;       // [tokens, heads], of any sign.
  int32_t tokens;
  int32_t heads;        // 1 to kMaxIndexHeads.
  int32_t top_k;        // 1 to kMaxListedRows.
  int32_t max_visible;  // 0 to 2^30.
  // Each is [tokens, list_stride], or null: the chosen rows in rising position, then kNoRow up to
  // top_k. A slot is as LocateRows gives it, without its map's slot_base.
  int32_t* positions;
  int32_t* slots;
  int32_t list_stride;  // At least top_k.
  void* scratch;        // ChooseScratchBytes of it, 16-byte aligned and never cleared.
  // For pages that are not a whole number of rows apart, as where each holds its own scales: page p
  // lies p times these bytes beyond where its slots say. Multiples of 16 and of 4.
  int64_t key_page_gap;
  int64_t scale_page_gap;
};

// The scratch holds a word for each row of each token. After those, a token has two for each
// *finalist*: a row that is among the best of its part, where parts are searched side by side.
constexpr int32_t RankRoom(int32_t max_visible) { return (max_visible + 3) / 4 * 4; }
constexpr int32_t FinalistRoom(int32_t max_visible) {
  return max_visible < (1 << 17) ? RankRoom(max_visible / 2) : 1 << 16;
}

// A multiple of 16 that is proportional to `tokens`, and never falls as `max_visible` grows.
constexpr uint64_t ChooseScratchBytes(int32_t tokens, int32_t max_visible) {
  return sizeof(uint32_t) * tokens * (RankRoom(max_visible) + 2 * FinalistRoom(max_visible));
}

}  // namespace mla
