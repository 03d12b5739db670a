// What the C interface's opaque pointers point to.
#pragma once

#include <memory>
#include <mutex>
#include <set>
#include <unordered_map>
#include <utility>

#include "kernels/c_api/resident_plan.h"
#include "kernels/device.h"

namespace mla::c_api {

// Lives until the device's handle and all of its plans are gone.
struct SharedDevice {
  std::mutex mutex;  // Guards the device and its plans.
  std::unique_ptr<Device> device;
  std::unordered_map<void*, Buffer> allocations;       // The caller's, by address.
  std::set<std::pair<KvFormat, int32_t>> tested_rows;  // By width. They passed the self-test.
  std::set<KvFormat> tested_step_formats;              // These passed that of steps.
  std::set<int32_t> tested_f16_widths;
  bool tested_indexer = false;
};

}  // namespace mla::c_api

struct mla_device {
  std::shared_ptr<mla::c_api::SharedDevice> shared;
};

struct mla_plan {
  std::shared_ptr<mla::c_api::SharedDevice> shared;
  std::unique_ptr<mla::c_api::ResidentPlan> plan;
};
