// Chooses and starts a device by its backend's name.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "kernels/device.h"

namespace mla {

struct DeviceOptions {
  std::string backend = "auto";  // Or "hip", "gfx950-sim", "cuda", "cpu".
  std::string kernels;           // One of the backend's kernel sets; empty takes the fastest.
  int32_t cpu_threads = 0;       // 0: one for each core that the process may use.
  // Told of each backend that "auto" passes over, and why.
  std::function<void(const std::string& backend, const absl::Status& reason)> on_skip;
};

// "auto" takes the first of hip, cuda and cpu that starts. A backend asked for by name never falls
// back: it is UNAVAILABLE if the machine or the build lacks what it needs.
absl::StatusOr<std::unique_ptr<Device>> OpenDevice(const DeviceOptions& options);

}  // namespace mla
