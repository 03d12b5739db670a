// What batch invariance costs on an H100, by the planner's own model. Needs no GPU.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "absl/strings/str_format.h"
#include "kernels/cuda/sm90/cost_model.h"
#include "kernels/rows/names.h"

namespace mla::sm90 {
namespace {

struct Batch {
  int32_t items;
  int32_t rows;
  int32_t heads;
  int32_t tokens;
};

// `sharers` workers at a time read the same rows.
double LaunchNs(const Plan& plan, const KernelModel& model, int32_t sharers) {
  const double tile_ns =
      std::max(1.0 * model.tile_ns, 1.0 * model.memory_tile_ns * plan.worker_count / sharers);
  double busiest = 0;
  double reduce_ns = plan.merges.empty() ? 0 : model.merge_ns;
  for (int32_t worker = 0; worker < plan.worker_count; ++worker) {
    double ns = 0;
    for (int32_t at = worker; at != kNoSplit; at = plan.splits[at].next) {
      const Split& split = plan.splits[at];
      ns += model.split_ns +
            tile_ns * std::ceil(1.0 * (split.row_end - split.row_begin) / model.tile_rows);
      if (split.partial != kUnsplit) reduce_ns += model.partial_ns;
    }
    busiest = std::max(busiest, ns);
  }
  return busiest + reduce_ns;
}

double BatchNs(const RowLayout& layout, Precision precision, Batch batch, PlanMode mode) {
  std::vector<int32_t> visible(batch.tokens);
  std::iota(visible.begin(), visible.end(), batch.rows - batch.tokens + 1);
  std::vector<PlanItem> items;
  for (int32_t i = 0; i < batch.items; ++i) AppendItems({i, 0}, visible, batch.heads, mode, items);
  const KernelModel model = CostModel(layout, precision, MaxQueries(items), /*multiprocessors=*/132,
                                      /*bytes_per_ns=*/3150);
  std::vector<Plan> launches(1);
  if (mode == PlanMode::kFastest) {
    PlanSplits(items, model, launches[0]);
  } else {
    PlanInvariantSplits(items, model, launches);
  }
  double ns = 0;
  for (const Plan& plan : launches) {
    ns += LaunchNs(plan, model, (batch.heads * batch.tokens - 1) / model.group_queries + 1);
  }
  return ns;
}

// Prints the ratios of the two plans' times, and returns their largest geometric mean.
double WorstMeanRatio(const std::vector<Batch>& batches) {
  double worst_mean = 0;
  for (const RowLayout& layout : kRowLayouts) {
    for (const Precision precision : {Precision::kDefault, Precision::kFp8}) {
      absl::PrintF("%-6s %-8s", NameOf(layout.format), NameOf(precision));
      double mean = 1;
      for (const Batch& batch : batches) {
        const double ratio = BatchNs(layout, precision, batch, PlanMode::kBatchInvariant) /
                             BatchNs(layout, precision, batch, PlanMode::kFastest);
        absl::PrintF(" %.2f", ratio);
        mean *= std::pow(ratio, 1.0 / batches.size());
      }
      absl::PrintF("  mean %.2f\n", mean);
      worst_mean = std::max(worst_mean, mean);
    }
  }
  return worst_mean;
}

TEST(InvariantPlans, CostTheWideShapesWhatTheDocsSay) {
  std::vector<Batch> batches;
  for (const int32_t items : {64, 128}) {
    for (const int32_t rows : {4096, 8192}) {
      batches.insert(batches.end(),
                     {{items, rows, 128, 1}, {items, rows, 128, 2}, {items, rows, 64, 2}});
    }
  }
  EXPECT_NEAR(WorstMeanRatio(batches), 1.15, 0.005);
}

TEST(InvariantPlans, CostTheStandardShapesWhatTheDocsSay) {
  std::vector<Batch> batches;
  for (const int32_t items : {4, 32, 64, 256}) {
    for (const int32_t rows : {1024, 8192}) batches.push_back({items, rows, 16, 1});
  }
  EXPECT_NEAR(WorstMeanRatio(batches), 1.24, 0.005);
}

}  // namespace
}  // namespace mla::sm90
