// Chooses and starts a device by its backend's name.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "kernels/device.h"

namespace mla {

struct DeviceOptions {
  std::string backend = "auto";  // Or "hip", "gfx950-sim", "cuda", "cpu".
  std::string kernels;           // One of the backend's kernel sets; empty takes the fastest.
  int32_t cpu_threads = 0;       // 0: one for each core that the process may use.
  // Which of the GPUs that the process can see; any thread may then use the device. Without it,
  // the calling thread's current GPU, which must be current in all later calls too.
  std::optional<int32_t> index;
  // Told of each backend that "auto" passes over, and why.
  std::function<void(const std::string& backend, const absl::Status& reason)> on_skip;
};

// "auto" takes the first of hip, cuda and cpu that starts. A backend asked for by name never falls
// back: it is UNAVAILABLE if the machine or the build lacks what it needs.
absl::StatusOr<std::unique_ptr<Device>> OpenDevice(const DeviceOptions& options);

// For a backend that has `count` devices: INVALID_ARGUMENT if the options ask for another.
inline absl::Status CheckDeviceIndex(const DeviceOptions& options, int32_t count) {
  const int32_t index = options.index.value_or(0);
  if (index >= 0 && index < count) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("device is ", index, ", expected 0",
                                                 count > 1 ? absl::StrCat(" to ", count - 1) : ""));
}

}  // namespace mla
