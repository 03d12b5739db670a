// The devices and formats that the backend suite runs on.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <string>
#include <vector>

#include "kernels/cpu/cpu_device.h"
#include "kernels/open_device.h"
#include "kernels/rows/names.h"

namespace mla::test {

struct Target {
  std::string backend;
  std::string kernels;
  KvFormat format;
};

inline void PrintTo(const Target& target, std::ostream* out) {
  std::string name = target.backend + (target.kernels.empty() ? "" : "_") + target.kernels;
  std::ranges::replace(name, '-', '_');
  *out << name << '_' << NameOf(target.format);
}

inline std::vector<Target> AllTargets() {
  std::vector<Target> targets;
  for (const auto& [name, format] : KvFormatsByName()) {
    targets.push_back({"cuda", "", format});
    for (const char* backend : {"hip", "gfx950-sim"}) {
      for (const char* kernels : {"", "plain"}) targets.push_back({backend, kernels, format});
    }
    for (const std::string& kernels : cpu::KernelSets())
      targets.push_back({"cpu", kernels, format});
  }
  return targets;
}

inline std::vector<Target> TargetsOf(KvFormat format) {
  std::vector<Target> targets = AllTargets();
  std::erase_if(targets, [&](const Target& target) { return target.format != format; });
  return targets;
}

// Skips where the machine lacks the device, unless MLA_TEST_BACKEND names its backend.
class DeviceTest : public ::testing::TestWithParam<Target> {
 protected:
  void SetUp() override {
    absl::StatusOr<std::unique_ptr<Device>> opened = Open();
    const char* required = std::getenv("MLA_TEST_BACKEND");
    if (absl::IsUnavailable(opened.status()) &&
        (required == nullptr || GetParam().backend != required || !GetParam().kernels.empty())) {
      GTEST_SKIP() << opened.status().message();
    }
    ASSERT_TRUE(opened.ok()) << opened.status();
    device_ = *std::move(opened);
  }

  // Three threads, so that the cpu backend splits and merges on any machine.
  static absl::StatusOr<std::unique_ptr<Device>> Open() {
    return OpenDevice(
        {.backend = GetParam().backend, .kernels = GetParam().kernels, .cpu_threads = 3});
  }

  static KvFormat format() { return GetParam().format; }

  // Whether a call's precision can select another kernel.
  static bool HasPrecisions() {
    return GetParam().backend != "cpu" && GetParam().kernels != "plain";
  }

  // A size that suits the device's speed.
  static int Sized(int simulated, int cpu, int gpu) {
    const std::string& backend = GetParam().backend;
    return backend == "gfx950-sim" ? simulated : backend == "cpu" ? cpu : gpu;
  }

  std::unique_ptr<Device> device_;
};

#define MLA_ON_EVERY_TARGET(suite)                                       \
  INSTANTIATE_TEST_SUITE_P(On, suite, ::testing::ValuesIn(AllTargets()), \
                           ::testing::PrintToStringParamName())

}  // namespace mla::test
