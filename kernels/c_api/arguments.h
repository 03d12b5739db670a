// The arguments of the device, and of plans that the host makes.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/c_api/include/mla_kernels.h"
#include "kernels/open_device.h"
#include "kernels/plan/plan.h"
#include "kernels/portable/check_pages.h"

namespace mla::c_api {

// How far into the caller's tensors a batch reaches.
struct Extents {
  int32_t items = 0;  // That have a query token.
  int32_t query_tokens = 0;
  int32_t kv_end = 0;  // In rows, or in entries of kv_indices.
};

// An mla_batch in the planner's terms, without the items that have no query token.
struct Batch {
  std::vector<PlanItem> items;
  std::vector<portable::CheckedItem> checks;
  std::vector<int32_t> visible;  // [query_tokens]
  Extents extents;
};

absl::StatusOr<DeviceOptions> ParseDeviceOptions(const mla_device_options* from);
absl::StatusOr<mla_plan_options> ParsePlanOptions(const mla_plan_options* from);
// `options` come from ParsePlanOptions.
RowLayout LayoutOf(const mla_plan_options& options);
// Reuses the storage of `batch`, and leaves it unspecified on failure.
absl::Status ParseBatch(const mla_batch* from, const mla_plan_options& options, Batch& batch);
// Leaves to ParseLayer what does not depend on the kind of plan.
absl::StatusOr<mla_run_args> ParseRunArgs(const mla_run_args* from, const mla_plan_options& options,
                                          Extents needed);

}  // namespace mla::c_api
