// Opens the two backends that run the gfx950 kernels.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "kernels/device.h"
#include "kernels/open_device.h"

namespace mla::hip {

// The `hip` backend. UNAVAILABLE without a HIP runtime, or unless the GPU is a gfx950.
absl::StatusOr<std::unique_ptr<Device>> OpenDevice(const DeviceOptions& options);

// The `gfx950-sim` backend. The environment variable MLA_SIM_DEFECT makes one of its primitives
// wrong, to rehearse a failed self-test: "transposed-read", "fp8-k-order" or "shuffle".
absl::StatusOr<std::unique_ptr<Device>> OpenSimulator(const DeviceOptions& options);

}  // namespace mla::hip
