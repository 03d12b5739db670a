// The split planner: a pure function from a batch's sizes to each worker's list of splits.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/args.h"

namespace mla {

// An attention kernel's shape and costs on one device. Only the ratios of the times matter.
struct KernelModel {
  int32_t workers;        // Persistent workers that run at once.
  int32_t tile_rows;      // Rows that a worker takes at a time; a power of two.
  int32_t group_queries;  // Queries that a worker serves with one pass over the rows.
  int32_t tile_ns;        // One worker's time for a tile while memory keeps up.
  float memory_tile_ns;   // The whole device's time for a tile when memory is the limit.
  int32_t split_ns;       // One worker's time to start and finish a split.
  int32_t merge_ns;       // What running the reduce at all adds.
  float partial_ns;       // What each split that leaves partials adds to that.

  bool operator==(const KernelModel&) const = default;
};

struct PlanItem {
  RowMap map;
  int32_t rows;     // The most that any of its queries sees. May be 0.
  int32_t queries;  // Query tokens times heads. Items' queries follow one another.

  bool operator==(const PlanItem&) const = default;
};

// A plan on the host. Once its tables are on the device, `PlanView{plan, splits, merges, scratch}`
// launches it.
struct Plan : PlanCounts {
  std::vector<Split> splits;  // The first worker_count are the workers' first splits.
  std::vector<Merge> merges;
};

// No plan of PlanSplits has more partials than this: a worker shares at most its first and its
// last group with others.
constexpr int32_t MaxPartials(const KernelModel& model) {
  return 2 * model.workers * model.group_queries;
}

// Nor does one need more scratch than this.
constexpr uint64_t MaxScratchBytes(RowShape shape, const KernelModel& model) {
  return ScratchBytes(shape, {.worker_count = model.workers,
                              .partial_count = MaxPartials(model),
                              .group_queries = model.group_queries});
}

// Replaces `plan` with the cheapest way to deal `items` to the workers, reusing its storage.
void PlanSplits(std::span<const PlanItem> items, const KernelModel& model, Plan& plan);

// Cuts every group into exactly `split_count` splits whatever that costs, some of them empty if
// there are too few tiles. For tests and self-tests of the reduce; MaxPartials does not hold.
void PlanFixedSplits(std::span<const PlanItem> items, const KernelModel& model, int32_t split_count,
                     Plan& plan);

}  // namespace mla
