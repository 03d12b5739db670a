// The kernels' argument structs, the same on every device. Pointers are device addresses.
// Compiles as host code and as device code.
//
// A *slot* is the index of a row in the cache's arrays. A *query* is one head of one query token;
// query `i` of a launch belongs to token `i / heads`.
#pragma once

#include <stdint.h>

#include "kernels/rows/format.h"

namespace mla {

struct CacheView {
  uint8_t* rows;         // [slots, DataBytes(format)], 16-byte aligned.
  uint8_t* scales;       // Slot s has its scales at s * scale_stride. Floats are 4-byte aligned.
  int32_t* page_table;   // Page numbers. Null, for attention only: each item's rows are contiguous.
  int32_t scale_stride;  // Bytes. 0 gives every fp8 row the same scale.
  int32_t page_shift;    // log2 of the tokens in a page, 0 to 8.
  KvFormat format;
};

// Where one layer of one sequence keeps its rows.
struct RowMap {
  int32_t table_begin;  // The entry of the page table that holds the sequence's first page.
  int32_t slot_base;    // Added to every slot: the layer's first, or a contiguous item's first.

  constexpr bool operator==(const RowMap&) const = default;
};

// The same cache, with slots counted from `slot`.
constexpr CacheView CacheFrom(CacheView cache, int64_t slot) {
  cache.rows += slot * DataBytes(cache.format);
  cache.scales += slot * cache.scale_stride;
  return cache;
}

// Slots fit 31 bits; byte offsets computed from them need 64.
constexpr int64_t SlotOf(const CacheView& cache, RowMap map, int32_t row) {
  if (cache.page_table == nullptr) return int64_t{map.slot_base} + row;
  const int64_t page = cache.page_table[map.table_begin + (row >> cache.page_shift)];
  return map.slot_base + (page << cache.page_shift) + (row & ((1 << cache.page_shift) - 1));
}

inline constexpr int32_t kUnsplit = -1;
inline constexpr int32_t kNoSplit = -1;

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
};

// A group of queries whose rows were split. Split s left query q's result in partial
// `partial_begin + s * query_count + q`. A merge of no queries pads a launch, and does nothing.
struct alignas(16) Merge {
  int32_t query_begin;
  int32_t query_count;
  int32_t partial_begin;
  int32_t split_count;
};

// A query that sees no row gives zeros and a log-sum-exp of minus infinity, in a partial too.
struct AttendArgs {
  CacheView cache;
  const Split* splits;        // Worker w starts at splits[w] and follows `next`.
  const Merge* merges;        // [merge_count]
  const uint16_t* query;      // bf16 [queries, 576], 16-byte aligned.
  const float* query_scales;  // [queries] factors of the queries, of any sign; null means 1.
  const int32_t* visible;     // [tokens]: each query token sees rows [0, visible).
  uint16_t* output;           // bf16 [queries, 512], 16-byte aligned.
  float* lse;                 // [queries], natural logarithm.
  float* partial_output;      // Scratch [partials, 512] in the kernels' own layout; never cleared.
  float* partial_lse;         // Scratch [partials], likewise.
  int32_t worker_count;       // At least 1; each has a split.
  int32_t merge_count;
  int32_t max_split_count;  // Tunes the reduce, which must be right for larger merges too.
  int32_t group_queries;    // Of the KernelModel that the plan was made for.
  int32_t max_queries;      // The most that any item has.
  int32_t heads;
  float softmax_scale;
  Precision precision;
};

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

// Copies whole pages, rows and scales, in every layer. The scales must be densely packed.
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
