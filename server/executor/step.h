// A step: all that the device does for one batch of calls.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/args.h"
#include "server/base/host_span.h"
#include "server/executor/tensor_view.h"

namespace mla {

// One layer of a sequence whose pages are listed in the page table from `table_begin` on.
struct SequenceLayer {
  int32_t table_begin;
  int32_t layer;
  int32_t pool = 0;  // As BackendOptions::pools numbers them.
};

// A whole page, of every pool, between its frame on the device and a berth of the host tier.
struct PageMove {
  int32_t frame;
  int32_t berth;
};

// How many pages of the submitted steps have still to move.
struct PageBacklog {
  bool empty() const { return out == 0 && in == 0; }
  bool operator==(const PageBacklog&) const = default;

  int32_t out = 0;
  int32_t in = 0;
};

// Within one layer, bit for bit.
struct RowMove {
  SequenceLayer where;
  int32_t from;
  int32_t to;
};

struct RowWrite {
  SequenceLayer where;
  int32_t position;
  int32_t count;
  TensorView rows;
};

// Scales, like the log-sum-exps below, are small and are always staged.
struct RowRead {
  SequenceLayer where;
  int32_t position;
  int32_t count;
  HostSpan<uint8_t> data;  // [count, data_bytes] of the pool's rows.
  uint8_t* scales;         // [count, scale_bytes]
};

// The most queries of an AttendItem, so that one fits the staging.
inline constexpr int32_t kMaxItemQueries = 1024;

struct AttendItem {
  SequenceLayer where;
  int32_t query_tokens;
  int32_t first_token;       // In Step::visible.
  QueryView query;           // [query_tokens, heads, key_width]
  HostSpan<uint8_t> output;  // [query_tokens, heads, value_width] of the step's output_type.
  uint8_t* lse;              // float32 [query_tokens, heads], or null.
  // In a sparse item, which has one token: the positions that it sees, each below the length, and
  // then any padding up to a multiple of 16 bytes.
  HostSpan<const int32_t> listed;
  const uint64_t* hidden = nullptr;  // [query_tokens] as AttendArgs::hidden, or null.
  const float* sinks = nullptr;      // [heads], if the step has sinks.
};

// How the device lists the rows of an indexed item, which has one token. As in ChooseRowsArgs.
struct RowChoice {
  SequenceLayer keys;
  int32_t visible;
  uint64_t hidden;
  QueryView query;         // [index_heads, kIndexKeyWidth]
  const uint8_t* weights;  // float32 [index_heads]
  uint8_t* positions;      // int32 [top_k], or null.
};

// The first eleven lists run in the order in which they are declared. The entries of one list run
// in no order, so they must not depend on one another. Any list may be empty, and of any length.
struct Step {
  std::vector<PageCopy> berth_copies;  // Slow: they wait until the earlier steps have finished.
  std::vector<PageMove> pages_out;
  std::vector<PageMove> pages_in;
  std::vector<TableUpdate> table_updates;
  std::vector<PageCopy> page_copies;  // In every pool.
  // A row may be overwritten by a later entry than the one that reads it.
  std::vector<RowMove> moves;
  std::vector<RowWrite> writes;
  std::vector<RowRead> reads;
  std::vector<AttendItem> items;
  std::vector<AttendItem> sparse_items;
  std::vector<AttendItem> indexed_items;
  std::vector<RowChoice> choices;  // One for each of those.

  bool moves_pages() const {
    return !berth_copies.empty() || !pages_out.empty() || !pages_in.empty();
  }
  bool has_kernels() const {
    return !table_updates.empty() || !page_copies.empty() || !moves.empty() || !writes.empty() ||
           !reads.empty() || attends();
  }
  bool empty() const { return !moves_pages() && !has_kernels(); }
  bool attends() const { return !items.empty() || !sparse_items.empty() || !choices.empty(); }

  // For each query token, how many rows it sees: the first so many, or its listed or chosen ones.
  std::vector<int32_t> visible;
  std::span<const int32_t> VisibleTo(const AttendItem& item) const {
    return std::span(visible).subspan(item.first_token, item.query_tokens);
  }

  // It changes no row or table entry that the last step with attention reads, so it need not wait
  // for that step's attention.
  bool spares_last_attention = false;
  int64_t work = 0;  // Of all its attention, in nanoseconds of the cost model.

  // Common to the items, which may differ in pool, layer, query tokens and their sinks' values.
  int32_t heads = 0;
  float softmax_scale = 0;
  Precision precision = Precision::kDefault;
  OutputType output_type = OutputType::kBf16;
  bool has_sinks = false;
  // Common to the choices.
  int32_t index_heads = 0;
  int32_t top_k = 0;
};

// Times on the device's clock. Those of a step that passes in several chunks overlap one another.
struct StepTimes {
  double copy_in_seconds = 0;
  double kernel_seconds = 0;
  double copy_out_seconds = 0;
  // On the host's clock: how long the host tier's pages have been moving since the last step.
  double tier_seconds = 0;
};

}  // namespace mla
