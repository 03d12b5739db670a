// Prices attention by the model that the planner deals it by.
//
// The unit of *work* is a nanosecond of the whole device, as that model has it. Backlog learns how
// this compares with real time.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/plan/plan.h"
#include "server/cache/operation.h"
#include "server/executor/backend.h"

namespace mla {

// The most rows that any of tokens [first, first + count) sees.
inline int32_t MostVisible(const DecodeOp::Item& item, int32_t first, int32_t count,
                           int32_t length) {
  if (item.visible_rows.empty()) return item.VisibleRows(first + count - 1, length);
  return static_cast<int32_t>(
      std::min<int64_t>(length, std::ranges::max(item.visible_rows.subspan(first, count))));
}

// Engine thread only.
class CostModel {
 public:
  explicit CostModel(const Backend& backend, PlanMode mode = PlanMode::kFastest)
      : backend_(backend), mode_(mode) {}

  // The most tokens of `item` that share a *pass* over its rows. A long item is many passes, each
  // over only the rows that its own tokens see.
  int32_t PassTokens(const DecodeOp& op, const DecodeOp::Item& item) const {
    const bool alone = !item.listed_rows.empty() || mode_ == PlanMode::kBatchInvariant;
    return alone ? 1 : kMaxItemQueries / op.heads;
  }

  // Of `queries` that share a pass over `rows`. At least 1. The planner spreads the tiles evenly
  // over the workers, and groups of queries that go over the same rows share their trip from
  // memory.
  int64_t Work(Precision precision, int32_t rows, int32_t queries) {
    if (precision != precision_ || queries != queries_) ChooseKernel(precision, queries);
    const int32_t whole_tiles = (rows + kernel_.tile_rows - 1) / kernel_.tile_rows;
    const double tiles = whole_tiles;
    const double compute = groups_per_worker_ * (kernel_.split_ns + tiles * kernel_.tile_ns);
    return static_cast<int64_t>(std::max(1.0, std::max(compute, tiles * kernel_.memory_tile_ns)));
  }
  // Of one token of `op`, whose indexer sees `rows`. A key has a quarter of an fp8 row's bytes, and
  // an index head does an eighth of a head's arithmetic on it.
  int64_t IndexedWork(const DecodeOp& op, int32_t rows) {
    return Work(op.precision, rows / 4, (op.indexer->heads + 1) / 2) +
           Work(op.precision, std::min(rows, op.indexer->top_k), op.heads);
  }
  // Of one item of `op`, over a layer of `length` rows.
  int64_t Work(const DecodeOp& op, const DecodeOp::Item& item, int32_t length);

  // The least work that a step may take, however slow the device seems: 5 ms of two AVX2 cores.
  int64_t LeastStepWork() { return Work(Precision::kDefault, 1 << 14, 16); }

 private:
  void ChooseKernel(Precision precision, int32_t queries);

  const Backend& backend_;
  const PlanMode mode_;
  // The last kernel that was asked about, since the items of a call are nearly always alike.
  Precision precision_ = Precision::kDefault;
  int32_t queries_ = 0;
  KernelModel kernel_{};
  double groups_per_worker_ = 0;
};

}  // namespace mla
