// From a KernelModel to the device planner's arguments. Host code.
#pragma once

#include <algorithm>
#include <bit>

#include "kernels/plan/plan.h"
#include "kernels/portable/deal.h"
#include "kernels/portable/deal_invariant.h"

namespace mla::portable {

// Leaves out the pointers, and what depends on the page table.
inline DealArgs DealFor(const KernelModel& model, int32_t items, int32_t item_queries,
                        int32_t max_rows) {
  const int32_t groups = DivideUp(item_queries, model.group_queries);
  // As on the host: a gang divides an item's groups, and few workers are left out of the gangs.
  int32_t gang_size = std::clamp(model.workers / 8, 1, groups);
  while (groups % gang_size != 0 || model.workers % gang_size > model.workers / 16) --gang_size;
  const int32_t gangs = model.workers / gang_size;
  const int32_t jobs = items * (groups / gang_size);
  const int32_t gang_jobs = std::max(DivideUp(jobs, gangs), 1);
  // A second pair of segments halves the planner's time, and leaves half a gang more idle. With
  // few gangs that would cost attention 3%.
  const int32_t segments = jobs <= 16 ? 1 : jobs <= 160 || gangs < 64 ? 2 : 4;
  const int32_t segment_jobs = DivideUp(jobs, segments * gang_jobs) * gang_jobs;
  const uint32_t run_jobs = std::max(DivideUp(segment_jobs, DealNotes::kRuns), DealNotes::kBatch);

  // The dealer counts in 32 bits. Where that needs it, it takes several tiles as one.
  constexpr int64_t kMaxTicks = 1 << 28;
  const int first_shift = std::countr_zero(static_cast<uint32_t>(model.tile_rows));
  const auto too_fine = [&](int64_t tiles) {
    return tiles > 1 && std::max(gang_jobs * kTileTicks, jobs) * tiles > kMaxTicks;
  };
  int tile_shift = first_shift;
  while (too_fine(DivideUp<int64_t>(max_rows, 1 << tile_shift))) ++tile_shift;
  const float tick_tiles = static_cast<float>(1 << (tile_shift - first_shift)) / kTileTicks;
  const float tick_ns = tick_tiles * std::max(1.0f, static_cast<float>(model.tile_ns));
  const float memory_tick_ns = tick_tiles * model.memory_tile_ns;
  const auto ticks = [&](double ns) {
    const double shared_tick_ns = std::max(tick_ns, memory_tick_ns * static_cast<float>(gangs));
    return static_cast<int32_t>(std::clamp(ns / shared_tick_ns, 1.0, 1.0 * kMaxTicks / gang_jobs));
  };
  return {.jobs = jobs,
          .item_queries = item_queries,
          .item_jobs = groups / gang_size,
          .row_items = 1,
          .max_rows = max_rows,
          .workers = model.workers,
          .gangs = gangs,
          .gang_size = gang_size,
          .gang_jobs = gang_jobs,
          .segment_jobs = segment_jobs,
          .run_shift = std::countr_zero(std::bit_ceil(run_jobs)),
          .group_queries = model.group_queries,
          .tile_shift = tile_shift,
          .split_ticks = ticks(model.split_ns),
          .reduce_ticks = ticks(model.merge_ns + 1.0 * model.partial_ns * model.workers),
          .spare_partial = MaxPartials(model),
          .gang_share = 1.0f / static_cast<float>(gangs),
          .tick_ns = tick_ns,
          .memory_tick_ns = memory_tick_ns,
          .merge_ns = static_cast<float>(model.merge_ns),
          .piece_ns = model.partial_ns * static_cast<float>(gang_size)};
}

// The same step, batch-invariant. `deal` has one item for each token.
inline DealInvariant::Args InvariantDealFor(const KernelModel& model, const DealArgs& deal) {
  // The lengths are unknown here, so each token has room for as many partials as the longest could
  // need. These bound that room, and still let a launch have tokens enough to fill a device.
  constexpr int32_t kTokenPartials = 1 << 10;
  constexpr int32_t kLaunchPartials = 128 * kTokenPartials;
  InvariantCut cut = InvariantCutOf(model);
  cut.most_splits = std::clamp(kTokenPartials / deal.item_queries, 1, cut.most_splits);
  const int32_t job_splits = cut.Splits(DivideUp(deal.max_rows, model.tile_rows));
  const int32_t token_partials = job_splits > 1 ? job_splits * deal.item_queries : 0;

  const int32_t tokens = std::max(deal.jobs / deal.item_jobs, 1);
  const int32_t most_tokens = std::min(kLaunchPartials / std::max(token_partials, 1),
                                       DealInvariant::kMaxLaunchJobs / deal.item_jobs);
  // Equal launches, of whole sequences if they can be.
  const int32_t unit = deal.row_items <= most_tokens ? deal.row_items : 1;
  const int32_t units = DivideUp(tokens, unit);
  const int32_t launch_tokens = unit * DivideUp(units, DivideUp(units, most_tokens / unit));
  DealInvariant::Args args = {.deal = deal,
                              .cut = cut,
                              .job_splits = job_splits,
                              .launch_jobs = launch_tokens * deal.item_jobs,
                              .sequence_jobs = deal.row_items * deal.item_jobs,
                              .tile_rows = model.tile_rows,
                              .tile_ns = model.tile_ns,
                              .split_ns = std::max(model.split_ns, 1)};
  // More than a launch may need, so that the workspace of a step serves every smaller one.
  args.deal.spare_partial =
      static_cast<int32_t>(std::min<int64_t>(int64_t{tokens} * token_partials, kLaunchPartials));
  return args;
}

}  // namespace mla::portable
