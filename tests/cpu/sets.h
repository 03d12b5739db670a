// The cpu backend's kernel sets by name, with the emulated ones.
#pragma once

#include <string>
#include <vector>

#include "kernels/cpu/cpu_device.h"
#include "tests/cpu/emulated/emulated.h"

namespace mla::cpu {

inline constexpr std::string_view kEmulatedPrefix = "emulated-";

inline std::vector<std::string> NativeAndEmulatedSets() {
  std::vector<std::string> names = KernelSets();
  for (const KernelSet* set : kEmulatedSets) {
    names.push_back(std::string(kEmulatedPrefix) + set->name);
  }
  return names;
}

inline absl::StatusOr<std::unique_ptr<Device>> OpenSet(const std::string& name) {
  for (const KernelSet* set : kEmulatedSets) {
    if (name == std::string(kEmulatedPrefix) + set->name) return OpenDeviceWith(*set, 2);
  }
  return cpu::OpenDevice({.kernels = name, .cpu_threads = 2});
}

}  // namespace mla::cpu
