// The kernels' argument structs, the same on every device. Pointers are device addresses.
// Compiles as host code and as device code.
//
// A *query* is one head of one query token; query `i` of a launch belongs to token `i / heads`.
#pragma once

#include <stdint.h>

#include "kernels/rows/format.h"

namespace mla {

struct CacheView {
  uint8_t* rows;        // 16-byte aligned.
  uint8_t* scales;      // Floats are 4-byte aligned.
  int32_t* page_table;  // Page numbers. Null, for attention only: each item's rows are contiguous.
  RowLayout layout;

  constexpr uint8_t* DataOf(int64_t slot) const { return rows + slot * layout.row_stride; }
  constexpr uint8_t* ScalesOf(int64_t slot) const { return scales + slot * layout.scale_stride; }
};

// Where one layer of one sequence keeps its rows.
struct RowMap {
  int32_t table_begin;  // The entry of the page table that holds the sequence's first page.
  int32_t slot_base;    // Added to every slot: the layer's first, or a contiguous item's first.

  constexpr bool operator==(const RowMap&) const = default;
};

// The same cache, with slots counted from `slot`.
constexpr CacheView CacheFrom(CacheView cache, int64_t slot) {
  return {cache.DataOf(slot), cache.ScalesOf(slot), cache.page_table, cache.layout};
}

// Which entry of a sequence's page list has `row`, and the row's slot if that entry is `page`.
constexpr int32_t PageIndexOf(const RowLayout& layout, int32_t row) {
  return row >> layout.page_shift;
}
constexpr int32_t SlotInPage(const RowLayout& layout, int32_t page, int32_t row) {
  return page * layout.page_stride + (row & (layout.page_tokens() - 1));
}

// Slots fit 31 bits; byte offsets computed from them need 64.
constexpr int64_t SlotOf(const CacheView& cache, RowMap map, int32_t row) {
  if (cache.page_table == nullptr) return int64_t{map.slot_base} + row;
  const int32_t page = cache.page_table[map.table_begin + PageIndexOf(cache.layout, row)];
  return int64_t{map.slot_base} + SlotInPage(cache.layout, page, row);
}

inline constexpr int32_t kUnsplit = -1;
inline constexpr int32_t kNoSplit = -1;

// The map of a split that only pads a plan: see Split::idle.
inline constexpr RowMap kIdleMap = {0, -1};

// One piece of a worker's work: a run of one item's rows against a group of its queries.
// Neither the rows from `row_end` on nor their page table entries may be relied on: they can hold
// NaN and wild page numbers.
struct alignas(16) Split {
  RowMap map;
  int32_t row_begin;    // A multiple of the kernel's tile_rows, unless the split is empty.
  int32_t row_end;      // Equal to row_begin in an empty split.
  int32_t query_begin;  // The group's first query. It need not start at a token's first head.
  int32_t query_count;  // 1 to the kernel's group_queries.
  int32_t partial;      // The first of its query_count partials, or kUnsplit to write the output.
  int32_t next;         // The same worker's next split, or kNoSplit.

  // An idle worker's only split is empty, and nothing reads its partial. A kernel may skip it.
  constexpr bool idle() const { return map.slot_base == kIdleMap.slot_base; }
};

// A group of queries whose rows were split. Split s left query q's result in partial
// `partial_begin + s * query_count + q`. A merge of no queries pads a launch, and does nothing.
struct alignas(16) Merge {
  int32_t query_begin;
  int32_t query_count;
  int32_t partial_begin;
  int32_t split_count;
};

// All that the host needs to know to launch a plan. A launch that is to serve any later plan has
// the largest counts, and its plans are padded with idle workers and empty merges.
struct PlanCounts {
  int32_t worker_count = 0;  // Each has a split.
  int32_t merge_count = 0;
  int32_t partial_count = 0;
  int32_t max_split_count = 0;  // Tunes the reduce, which must be right for larger merges too.
  int32_t group_queries = 0;    // Of the KernelModel that the plan was made for.
  int32_t max_queries = 0;      // The most that any item has.
};

// A plan in device memory.
struct PlanView : PlanCounts {
  const Split* splits;  // Worker w starts at splits[w] and follows `next`.
  const Merge* merges;  // [merge_count]
  float* scratch;       // ScratchBytes of it, 16-byte aligned and never cleared.
};

// Float32 loses what is added to a sum 2^24 times as large, as a long context's rows are to a
// sink's. So a kernel sums a split in *laps* of this many rows, each from zero, and adds up the
// laps in a *carry*. A lap can then lose 2^-10 at most.
inline constexpr int32_t kLapRows = 1 << 14;

// The scratch holds the plan's partials, and then a carry for each query of each worker's group.
// Each has this much room, which a backend lays out as it likes. A partial keeps its largest score
// and its sum of weights apart: as one log-sum-exp, a huge score would leave no bits for the sum.
constexpr int PartialFloats(RowShape shape) { return shape.value_width + 32; }

constexpr int32_t FirstCarry(const PlanCounts& plan, int32_t worker) {
  return plan.partial_count + worker * plan.group_queries;
}

constexpr uint64_t ScratchBytes(RowShape shape, const PlanCounts& plan) {
  return sizeof(float) * PartialFloats(shape) * FirstCarry(plan, plan.worker_count);
}

// A query that sees no row gives zeros and a log-sum-exp of minus infinity.
struct AttendArgs {
  CacheView cache;
  PlanView plan;              // Of at least one worker.
  const uint16_t* query;      // bf16 [queries, key_width], 16-byte aligned.
  const float* query_scales;  // [queries] factors of the queries, of any sign; null means 1.
  const int32_t* visible;     // [tokens]: each query token sees rows [0, visible).
  void* output;               // [queries, value_width] of output_type, 16-byte aligned.
  float* lse;                 // [queries], natural logarithm.
  OutputType output_type;
  int32_t heads;
  float softmax_scale;
  Precision precision;
  // [tokens], or null. Bit i hides row `visible - 1 - i` from its token, as a draft tree's other
  // branches must be.
  const uint64_t* hidden;
  uint32_t positive_empty_lse;  // 1 stores plus infinity for minus infinity, as FlashMLA does.
};

// Without a branch on the flag, for which gfx950's plain kernel has no register left.
template <typename Args>
constexpr float StoredLse(const Args& args, float lse) {
  const uint32_t sign = lse == -__builtin_huge_valf() ? args.positive_empty_lse << 31 : 0;
  return __builtin_bit_cast(float, __builtin_bit_cast(uint32_t, lse) ^ sign);
}

// One row on its way between a staging buffer and the cache.
struct RowTransfer {
  RowMap map;
  int32_t row;
  DType dtype;            // In the buffer. For a read, always the cache's format.
  uint32_t data_offset;   // Bytes into the buffer, a multiple of 16.
  uint32_t scale_offset;  // Likewise; a multiple of 4 for fp8, of 2 for MXFP4.
};

// A write stores rows of the cache's own format bit for bit, and rounds others as codec.h does.
struct TransferArgs {
  CacheView cache;
  const RowTransfer* transfers;  // [count]
  uint8_t* buffer;
  int32_t count;
};

struct TableUpdate {
  int32_t entry;
  int32_t page;
};

struct UpdateTableArgs {
  int32_t* page_table;
  const TableUpdate* updates;  // [count], each to a different entry.
  int32_t count;
};

// The rows that one query token sees in sparse attention.
struct RowList {
  int32_t table_begin;  // Of its sequence.
  int32_t first;        // Into `rows`.
  int32_t count;
};

// Replaces each listed position by its slot within a layer. That makes `rows` a page table with
// pages of one token, over which the ordinary attention kernels run.
struct LocateRowsArgs {
  CacheView cache;
  const RowList* lists;  // [count]
  int32_t* rows;
  int32_t count;
};

struct PageCopy {
  int32_t from;
  int32_t to;
};

// Copies whole pages, rows and scales, in every layer. Rows and scales must have no gaps.
struct CopyPagesArgs {
  CacheView cache;
  const PageCopy* copies;  // [count]. No page is both a source and a destination.
  int32_t count;
  int32_t layers;
  int32_t layer_slots;  // Layer l starts at slot l * layer_slots.
};

// Between device memory and pinned host memory. All three are multiples of 16.
struct PinnedCopy {
  uint8_t* to;
  const uint8_t* from;
  uint64_t bytes;
};

}  // namespace mla
