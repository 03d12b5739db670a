// Owning pointers for the C interface's handles.
#pragma once

#include <memory>

#include "kernels/c_api/include/mla_kernels.h"

namespace mla::c_api {

struct HandleDeleter {
  void operator()(mla_device* device) const { mla_device_close(device); }
  void operator()(mla_plan* plan) const { mla_plan_destroy(plan); }
};

using OwnedDevice = std::unique_ptr<mla_device, HandleDeleter>;
using OwnedPlan = std::unique_ptr<mla_plan, HandleDeleter>;

// Both give null on failure; mla_last_error says why.
inline OwnedDevice Open(const char* backend, int64_t cpu_threads) {
  const mla_device_options options = {sizeof(options), backend, nullptr, cpu_threads};
  mla_device* device = nullptr;
  mla_device_open(&options, &device);
  return OwnedDevice(device);
}

inline OwnedPlan CreatePlan(const OwnedDevice& device, mla_plan_options options) {
  options.struct_size = sizeof(options);
  mla_plan* plan = nullptr;
  mla_plan_create(device.get(), &options, &plan);
  return OwnedPlan(plan);
}

}  // namespace mla::c_api
