// From the flags to a device that has passed its self-test, with the cache allocated on it.
#pragma once

#include <functional>
#include <memory>

#include "absl/status/statusor.h"
#include "server/executor/backend.h"
#include "server/flags.h"

namespace mla {

// Lets a test put faults between the backend and its device, after the self-test.
using DeviceWrapper = std::function<std::unique_ptr<Device>(std::unique_ptr<Device>)>;

struct StartedBackend {
  std::unique_ptr<Backend> backend;
  BackendOptions layout;
};

// All of the layout but its sizes.
BackendOptions PagesOf(const Flags& flags);

absl::StatusOr<StartedBackend> StartBackend(const Flags& flags, const DeviceWrapper& wrap);

}  // namespace mla
