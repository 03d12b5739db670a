// The part of a Device that every AMD GPU shares, over the HIP runtime or the model's imitation of
// it: memory, streams, events, graphs and launches. An architecture's class adds the kernels.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "kernels/device.h"
#include "kernels/hip/hip_api.h"

namespace mla::hip {

// Uses the GPU that is current when it starts, which must be current in later calls too. OnGpu
// sees to that.
class HipDevice : public Device {
 public:
  ~HipDevice() override;

  const DeviceInfo& info() const override { return info_; }
  Stream stream() const override { return {stream_}; }

  // What SetModel gave the kernel, or else GuessedModel.
  KernelModel Model(const RowLayout& layout, Precision precision, int32_t max_queries) const final;
  void SetModel(const RowLayout& layout, Precision precision, const KernelModel& model) final;

  absl::StatusOr<size_t> FreeBytes() const override;
  absl::StatusOr<Buffer> Allocate(Memory memory, size_t bytes) override;
  absl::StatusOr<std::unique_ptr<Event>> CreateEvent() override;

  absl::Status CopyToDevice(Stream stream, void* to, const void* from, size_t bytes) override;
  absl::Status CopyToHost(Stream stream, void* to, const void* from, size_t bytes) override;
  absl::Status Fill(Stream stream, void* to, uint8_t value, size_t bytes) override;
  absl::Status Synchronize(Stream stream) override;

  absl::StatusOr<Buffer> Pin(std::span<uint8_t> memory) override;
  std::optional<CopyStreams> copy_streams() const override {
    return CopyStreams{{in_stream_}, {out_stream_}};
  }

  absl::StatusOr<Work> Capture(Stream stream, Work work) override;
  absl::StatusOr<bool> Capturing(Stream stream) override;

 protected:
  HipDevice(HipApi api, const std::string& backend);

  virtual KernelModel GuessedModel(const RowLayout& layout, Precision precision,
                                   int32_t max_queries) const = 0;

  // UNAVAILABLE unless the GPU is of `architecture`. `cards` names its products, for that error.
  absl::Status Start(const char* architecture, const char* cards,
                     std::span<const uint8_t> code_object);
  // Finds a kernel of the code object. Kernels are numbered from 0, in the order of these calls.
  absl::Status AddKernel(const char* name, int threads);
  // `args` points at the kernel's one argument.
  absl::Status LaunchKernel(Stream stream, int index, int64_t workgroups, const void* args);

  int compute_units() const { return compute_units_; }

  DeviceInfo info_;

 private:
  struct LoadedKernel {
    const char* name;
    int threads;
    hipFunction_t function;
  };

  struct MeasuredKernel {
    std::string kernels;  // The set that it belongs to.
    RowLayout layout;
    Precision precision;
    KernelModel model;
  };

  absl::Status Identify(const char* expected, const char* cards);

  HipApi api_;
  int compute_units_ = 0;
  hipStream_t stream_ = nullptr;
  hipStream_t in_stream_ = nullptr;
  hipStream_t out_stream_ = nullptr;
  hipModule_t module_ = nullptr;
  std::vector<LoadedKernel> kernels_;
  std::vector<MeasuredKernel> measured_;  // The latest first.
};

}  // namespace mla::hip
