// The cpu backend: a synchronous device whose memory is the host's.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/cpu/kernel_set.h"
#include "kernels/device.h"
#include "kernels/open_device.h"

namespace mla::cpu {

// The names of the kernel sets in this build, fastest first.
std::vector<std::string> KernelSets();

// INVALID_ARGUMENT for a name that is not in KernelSets(); UNAVAILABLE for a set that this
// processor cannot run.
absl::StatusOr<std::unique_ptr<Device>> OpenDevice(const DeviceOptions& options);

// A device that runs `kernels`, whether or not the processor can. `threads` is as in DeviceOptions.
absl::StatusOr<std::unique_ptr<Device>> OpenDeviceWith(const KernelSet& kernels, int32_t threads);

}  // namespace mla::cpu
