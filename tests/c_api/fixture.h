// Runs a test on every backend that opens. The one that MLA_TEST_BACKEND names must.
#pragma once

#include <gmock/gmock.h>

#include <algorithm>
#include <cstdlib>
#include <random>

#include "kernels/c_api/handles.h"
#include "kernels/rows/host_rows.h"
#include "kernels/rows/reference.h"
#include "tests/c_api/owners.h"

namespace mla::c_api {

inline constexpr double kSoftmaxScale = 0.135;
inline constexpr uint8_t kPoison = 0xff;        // NaN in every format and as a float.
inline constexpr uint16_t kUntouched = 0x7777;  // As bf16, far above any output.

inline void ExpectRight(std::span<const double> output, std::span<const float> lse,
                        const reference::Answer& expected, RowShape shape = kDefaultShape) {
  EXPECT_LE(reference::WorstQueryError(output, expected.output, shape), reference::kDefaultBound);
  for (size_t i = 0; i < lse.size(); ++i)
    EXPECT_PRED2(reference::LseMatches, lse[i], expected.lse[i]);
}

inline void ExpectNan(std::span<const double> output, std::span<const float> lse) {
  const auto is_nan = [](double value) { return std::isnan(value); };
  EXPECT_TRUE(std::ranges::all_of(output, is_nan));
  EXPECT_TRUE(std::ranges::all_of(lse, is_nan));
}

class BackendTest : public testing::TestWithParam<const char*> {
 protected:
  void SetUp() override {
    // More threads than a small batch can use, so that the CPU too has idle workers.
    handle_ = Open(GetParam(), /*cpu_threads=*/5);
    const std::string_view backend = GetParam();
    const char* required = std::getenv("MLA_TEST_BACKEND");
    const bool gpu = backend == "hip" || backend == "cuda";
    if (!handle_ && gpu && (required == nullptr || backend != required)) {
      GTEST_SKIP() << mla_last_error();
    }
    ASSERT_TRUE(handle_) << mla_last_error();
    device_ = handle_->shared->device.get();
  }

  template <typename T>
  T* Allocate(size_t count) {
    void* address = nullptr;
    EXPECT_EQ(mla_device_allocate(handle_.get(), count * sizeof(T), &address), MLA_OK);
    return static_cast<T*>(address);
  }

  template <typename T>
  void Download(std::vector<T>& to, const void* from) {
    const Stream stream = device_->stream();
    ASSERT_TRUE(device_->CopyToHost(stream, to.data(), from, to.size() * sizeof(T)).ok());
    ASSERT_EQ(device_->Synchronize(stream), absl::OkStatus());
  }

  template <typename T>
  void Upload(const void* to, const std::vector<T>& from) {
    if (from.empty()) return;
    const Stream stream = device_->stream();
    ASSERT_TRUE(
        device_->CopyToDevice(stream, const_cast<void*>(to), from.data(), from.size() * sizeof(T))
            .ok());
    ASSERT_EQ(device_->Synchronize(stream), absl::OkStatus());
  }

  EncodedRows RandomRows(KvFormat format, size_t count, RowShape shape = kDefaultShape) {
    std::vector<float> values(count * shape.key_width);
    std::uniform_real_distribution<float> uniform(-2, 2);
    for (float& value : values) value = uniform(random_);
    return EncodeRows(format, values, shape);
  }

  template <typename T>
  T* OnDevice(const std::vector<T>& values) {
    T* address = Allocate<T>(values.size());
    Upload(address, values);
    return address;
  }

  OwnedDevice handle_;
  Device* device_ = nullptr;
  std::mt19937 random_{1};
};

inline std::string BackendName(const testing::TestParamInfo<const char*>& info) {
  std::string name = info.param;
  std::ranges::replace(name, '-', '_');
  return name;
}

#define MLA_ON_EVERY_BACKEND(suite)                                                      \
  INSTANTIATE_TEST_SUITE_P(, suite, testing::Values("hip", "gfx950-sim", "cuda", "cpu"), \
                           BackendName)

}  // namespace mla::c_api
