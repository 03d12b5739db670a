// The cuda backend's device: an sm90 GPU.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "kernels/open_device.h"

namespace mla::sm90 {

// UNAVAILABLE without a driver or an sm90 GPU, or in a build that was made without nvcc.
absl::StatusOr<std::unique_ptr<Device>> OpenDevice(const DeviceOptions& options);

}  // namespace mla::sm90
