// The split planner: a pure function from a batch's sizes to each worker's list of splits.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/args.h"
#include "kernels/plan/invariant_cut.h"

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
  // The least size of a split in a batch-invariant plan. The output's bits depend on it, so it is a
  // constant of the kernel, and follows neither the times nor the number of workers.
  int32_t invariant_rows = 512;

  bool operator==(const KernelModel&) const = default;
};

struct PlanItem {
  RowMap map;
  int32_t rows;     // The most that any of its queries sees. May be 0.
  int32_t queries;  // Query tokens times heads. Items' queries follow one another.

  bool operator==(const PlanItem&) const = default;
};

enum class PlanMode {
  kFastest,
  // A token's output bits depend on its query, its rows and the call's settings alone.
  kBatchInvariant,
};

// Appends a sequence whose token t sees `visible[t]` rows, as one item for each run of its tokens.
// Up to 64 tokens are one run. Short runs spare a long causal item the rows that none of their
// tokens sees. In a batch-invariant plan each token is a run: a kernel's queries decide together
// when to rescale, and the choice of kernel follows the largest item.
void AppendItems(RowMap map, std::span<const int32_t> visible, int32_t heads, PlanMode mode,
                 std::vector<PlanItem>& items);

// The most that any item has, by which Device::Model chooses the kernel.
int32_t MaxQueries(std::span<const PlanItem> items);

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

// A batch-invariant plan cuts a token's rows into at most this many splits, however many they are.
inline constexpr int32_t kMaxInvariantSplits = 64;
// The partials that one of its launches may have, unless the caller allows more.
inline constexpr int32_t kInvariantPartials = 1 << 16;
// Its `max_split_count`, always: that tunes the reduce, and so sets the order of its sums.
inline constexpr int32_t kInvariantSplitHint = 16;

constexpr InvariantCut InvariantCutOf(const KernelModel& model) {
  return {(model.invariant_rows + model.tile_rows - 1) / model.tile_rows, kMaxInvariantSplits};
}

// No launch needs more scratch than this.
constexpr uint64_t MaxScratchBytes(RowShape shape, const KernelModel& model,
                                   PlanMode mode = PlanMode::kFastest) {
  const int32_t partials = mode == PlanMode::kFastest ? MaxPartials(model) : kInvariantPartials;
  return ScratchBytes(shape, {.worker_count = model.workers,
                              .partial_count = partials,
                              .group_queries = model.group_queries});
}

// Replaces `plan` with the cheapest way to deal `items` to the workers, reusing its storage.
void PlanSplits(std::span<const PlanItem> items, const KernelModel& model, Plan& plan);

// Into how many splits a batch-invariant plan cuts `rows`. Each has a partial for each query,
// unless it is the only one. Never falls as `rows` grows.
int32_t InvariantSplitCount(int32_t rows, const KernelModel& model);

// Cuts each item by its own rows alone. `items` are those of PlanMode::kBatchInvariant. A large
// batch then has more partials than any scratch holds, so the result is a list of launches with at
// most `max_partials` each, which must be enough for any one item. They run one after another, with
// the same scratch and the same other arguments. No item gives no launch.
void PlanInvariantSplits(std::span<const PlanItem> items, const KernelModel& model,
                         std::vector<Plan>& launches, int32_t max_partials = kInvariantPartials);

// Cuts every group into exactly `split_count` splits whatever that costs, some of them empty if
// there are too few tiles. For tests and self-tests of the reduce; MaxPartials does not hold.
void PlanFixedSplits(std::span<const PlanItem> items, const KernelModel& model, int32_t split_count,
                     Plan& plan);

}  // namespace mla
