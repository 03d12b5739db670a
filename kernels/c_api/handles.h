// What the C interface's opaque pointers point to.
#pragma once

#include <memory>
#include <mutex>

#include "kernels/c_api/resident_plan.h"
#include "kernels/device.h"

namespace mla::c_api {

// Lives until the device's handle and all of its plans are gone.
struct SharedDevice {
  std::mutex mutex;  // Guards the device and its plans.
  std::unique_ptr<Device> device;
};

}  // namespace mla::c_api

struct mla_device {
  std::shared_ptr<mla::c_api::SharedDevice> shared;
};

struct mla_plan {
  std::shared_ptr<mla::c_api::SharedDevice> shared;
  std::unique_ptr<mla::c_api::ResidentPlan> plan;
};
