// The Device for an MI355X, over the HIP runtime or the model's imitation of it.
#pragma once

#include <array>
#include <memory>
#include <string>

#include "kernels/device.h"
#include "kernels/hip/gfx950/catalog.h"
#include "kernels/hip/hip_api.h"

namespace mla::gfx950 {

// Uses the current GPU of the thread that creates it, which must be current in later calls too.
class HipDevice final : public Device {
 public:
  // `kernels` is kTunedKernels, kPlainKernels, or empty for the former. UNAVAILABLE unless the
  // device is a gfx950.
  static absl::StatusOr<std::unique_ptr<HipDevice>> Create(HipApi api, const std::string& backend,
                                                           const std::string& kernels);
  ~HipDevice() override;

  const DeviceInfo& info() const override { return info_; }
  Stream stream() const override { return {stream_}; }
  KernelModel Model(const RowLayout& layout, Precision precision,
                    int32_t max_queries) const override;
  bool FallBack(const std::string& reason) override;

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

  absl::Status UpdateTable(Stream stream, const UpdateTableArgs& args) override;
  absl::Status CopyPages(Stream stream, const CopyPagesArgs& args) override;
  absl::Status WriteRows(Stream stream, const TransferArgs& args) override;
  absl::Status ReadRows(Stream stream, const TransferArgs& args) override;
  absl::Status LocateRows(Stream stream, const LocateRowsArgs& args) override;
  absl::Status Attend(Stream stream, const AttendArgs& args) override;
  absl::Status StreamRead(Stream stream, const void* from, size_t bytes) override;

  absl::StatusOr<Work> Capture(Stream stream, Work work) override;
  absl::StatusOr<bool> Capturing(Stream stream) override;

  // Runs kProbes[probe] on `data`, which is in host memory, and waits for its results.
  absl::Status Probe(int probe, ProbeData& data);

 private:
  explicit HipDevice(HipApi api) : api_(std::move(api)) {}

  bool plain() const;
  absl::Status Identify();
  absl::Status LoadKernels();
  absl::Status Launch(Stream stream, Kernel kernel, int64_t workgroups, const void* args);

  HipApi api_;
  DeviceInfo info_;
  int compute_units_ = 0;
  hipStream_t stream_ = nullptr;
  hipStream_t in_stream_ = nullptr;
  hipStream_t out_stream_ = nullptr;
  hipModule_t module_ = nullptr;
  std::array<hipFunction_t, kKernelCount> functions_ = {};
};

}  // namespace mla::gfx950
