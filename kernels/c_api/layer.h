// One layer's attention over a caller's tensors, whichever kind of plan it follows.
#pragma once

#include <optional>

#include "kernels/c_api/include/mla_kernels.h"
#include "kernels/device.h"
#include "kernels/portable/launch.h"

namespace mla::c_api {

// The counts of a padded plan, as far as they do not depend on the batch's size. It has the
// planner's partials, and one for each idle worker to write its empty result to.
inline PlanCounts PaddedCounts(const KernelModel& model) {
  return {.worker_count = model.workers,
          .partial_count = MaxPartials(model) + model.workers,
          .group_queries = model.group_queries};
}

// The launches of a layer, in order.
struct Layer {
  std::optional<portable::GatherQueries::Args> gather;
  AttendArgs attend;
  ForeignCache foreign;
  // Attention runs this often. Each launch's splits and merges follow those of the one before.
  int32_t launches = 1;
  int32_t launch_splits = 0;
  std::optional<portable::ScatterOutputs::Args> scatter;
  std::optional<portable::JoinResults::Args> join;  // It scatters too.
};

// `planned` is all that the plan provides, which includes the first `plan_workspace` bytes of the
// workspace. With no tokens, the result must not be run.
absl::StatusOr<Layer> ParseLayer(const mla_run_args& args, const AttendArgs& planned,
                                 int64_t tokens, size_t plan_workspace,
                                 ForeignCache foreign = ForeignCache::kNone);

absl::Status RunLayer(Device& device, Stream stream, const Layer& layer);

}  // namespace mla::c_api
