// Checks the C interface's arguments. Each error names the field, the value and the bound.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/c_api/include/mla_kernels.h"
#include "kernels/open_device.h"
#include "kernels/plan/plan.h"

namespace mla::c_api {

// How far into the caller's tensors a batch reaches.
struct Extents {
  int32_t query_tokens = 0;
  int32_t kv_end = 0;  // In rows, or in entries of kv_indices.
};

// An mla_batch in the planner's terms, without the items that have no query token.
struct Batch {
  std::vector<PlanItem> items;
  std::vector<int32_t> visible;  // [query_tokens]
  int32_t max_queries = 0;
  Extents extents;
};

absl::Status CheckNotNull(const char* name, const void* pointer);

absl::StatusOr<DeviceOptions> ParseDeviceOptions(const mla_device_options* from);
absl::StatusOr<mla_plan_options> ParsePlanOptions(const mla_plan_options* from);
// `options` come from ParsePlanOptions.
RowLayout LayoutOf(const mla_plan_options& options);
// Reuses the storage of `batch`, and leaves it unspecified on failure.
absl::Status ParseBatch(const mla_batch* from, const mla_plan_options& options, Batch& batch);
absl::StatusOr<mla_run_args> ParseRunArgs(const mla_run_args* from, const mla_plan_options& options,
                                          Extents needed);

}  // namespace mla::c_api
