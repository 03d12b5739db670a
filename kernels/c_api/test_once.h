// A GPU's kernels are checked against a reference before their first use, and again after a
// failure. There is no fallback to slower kernels, as in the server: it would void the device's
// other plans. The caller holds the device's lock.
#pragma once

#include "kernels/c_api/handles.h"

namespace mla::c_api {

// Attention over such rows. It also measures the planner's costs, where the backend wants that.
absl::Status TestRowsOnce(SharedDevice& shared, const RowLayout& layout);

// That, and the kernels around attention in a step.
absl::Status TestStepsOnce(SharedDevice& shared, const RowLayout& layout, ForeignCache foreign);

absl::Status TestIndexerOnce(SharedDevice& shared);

}  // namespace mla::c_api
