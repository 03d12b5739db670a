// The check that a GPU passes before it serves: its kernels against the float64 reference.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "kernels/device.h"

namespace mla {

// Writes rows, copies a page, reads the rows back, and runs each attention kernel that a request
// could select with this cache, and the reduce. INTERNAL, naming the case, at the first wrong
// answer. Frees what it allocates. `layout` must have no gaps. `foreign` is as for AttendForeign.
absl::Status SelfTest(Device& device, const RowLayout& layout,
                      ForeignCache foreign = ForeignCache::kNone);

// The same, but a device that fails is switched to its fallback kernels and tested again. Its
// info() then says so. An error means that the device must not be used.
absl::Status SelfTestOrFallBack(Device& device, const RowLayout& layout);

// Checks the kernel that applies sinks and joins results. It serves every cache and kernel set.
absl::Status SelfTestSinks(Device& device);

// Stores index keys as SelfTest stores rows, and runs each kernel that ChooseRows could select. It
// tests the kernel set that the device has now, so call it after SelfTestOrFallBack.
absl::Status SelfTestIndexer(Device& device);

}  // namespace mla
