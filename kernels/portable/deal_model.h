// From a KernelModel to the device planner's arguments. Host code.
#pragma once

#include <algorithm>
#include <bit>

#include "kernels/plan/plan.h"
#include "kernels/portable/deal.h"

namespace mla::portable {

// Leaves out the pointers, and what depends on the page table.
inline DealArgs DealFor(const KernelModel& model, int32_t items, int32_t item_queries) {
  const int32_t groups = DivideUp(item_queries, model.group_queries);
  // As on the host: a gang divides an item's groups, and few workers are left out of the gangs.
  int32_t gang_size = std::clamp(model.workers / 8, 1, groups);
  while (groups % gang_size != 0 || model.workers % gang_size > model.workers / 16) --gang_size;
  const int32_t gangs = model.workers / gang_size;
  const float tile_ns = std::max(1.0f, static_cast<float>(model.tile_ns));
  const float shared_tile_ns = std::max(tile_ns, model.memory_tile_ns * static_cast<float>(gangs));
  return {.items = items,
          .item_queries = item_queries,
          .item_jobs = groups / gang_size,
          .row_items = 1,
          .workers = model.workers,
          .gang_size = gang_size,
          .group_queries = model.group_queries,
          .tile_shift = std::countr_zero(static_cast<uint32_t>(model.tile_rows)),
          .split_ticks = std::max(1, static_cast<int32_t>(static_cast<float>(model.split_ns) *
                                                          kTileTicks / shared_tile_ns)),
          .spare_partial = MaxPartials(model),
          .tile_ns = tile_ns,
          .memory_tile_ns = model.memory_tile_ns,
          .merge_ns = static_cast<float>(model.merge_ns),
          .partial_ns = model.partial_ns};
}

}  // namespace mla::portable
