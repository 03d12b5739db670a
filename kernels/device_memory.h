// Blocking transfers of whole arrays, for code that is not on a step's path.
#pragma once

#include <algorithm>
#include <vector>

#include "kernels/base/status_macros.h"
#include "kernels/device.h"

namespace mla {

template <typename T>
T* As(const Buffer& buffer) {
  return reinterpret_cast<T*>(buffer.get());
}

template <typename T>
absl::StatusOr<Buffer> Upload(Device& device, const std::vector<T>& values) {
  const size_t bytes = values.size() * sizeof(T);
  MLA_ASSIGN_OR_RETURN(Buffer buffer, device.Allocate(Memory::kDevice, std::max<size_t>(bytes, 1)));
  if (bytes > 0) {
    MLA_RETURN_IF_ERROR(device.CopyToDevice(device.stream(), buffer.get(), values.data(), bytes));
    MLA_RETURN_IF_ERROR(device.Synchronize(device.stream()));
  }
  return buffer;
}

template <typename T>
absl::StatusOr<std::vector<T>> Download(Device& device, const void* from, size_t count) {
  std::vector<T> values(count);
  MLA_RETURN_IF_ERROR(device.CopyToHost(device.stream(), values.data(), from, count * sizeof(T)));
  MLA_RETURN_IF_ERROR(device.Synchronize(device.stream()));
  return values;
}

// Memory in which every byte is 0xff: NaN as any of our float types, and -1 as an integer.
inline absl::StatusOr<Buffer> AllocatePoisoned(Device& device, size_t bytes) {
  bytes = std::max<size_t>(bytes, 1);
  MLA_ASSIGN_OR_RETURN(Buffer buffer, device.Allocate(Memory::kDevice, bytes));
  MLA_RETURN_IF_ERROR(device.Fill(device.stream(), buffer.get(), 0xff, bytes));
  return buffer;
}

// A plan with its tables and its scratch in device memory.
struct UploadedPlan {
  Buffer splits;
  Buffer merges;
  Buffer scratch;
  PlanView view;
};

inline absl::StatusOr<UploadedPlan> UploadPlan(Device& device, const Plan& plan, RowShape shape) {
  UploadedPlan uploaded = {};
  MLA_ASSIGN_OR_RETURN(uploaded.splits, Upload(device, plan.splits));
  MLA_ASSIGN_OR_RETURN(uploaded.merges, Upload(device, plan.merges));
  MLA_ASSIGN_OR_RETURN(uploaded.scratch, AllocatePoisoned(device, ScratchBytes(shape, plan)));
  uploaded.view = {plan, As<Split>(uploaded.splits), As<Merge>(uploaded.merges),
                   As<float>(uploaded.scratch)};
  return uploaded;
}

}  // namespace mla
