// The Device for an MI355X: chooses among the kernels of catalog.h, and sizes their launches.
#pragma once

#include <memory>
#include <string>
#include <utility>

#include "kernels/hip/gfx950/catalog.h"
#include "kernels/hip/hip_device.h"

namespace mla::gfx950 {

// The kernel sets, for DeviceOptions::kernels.
inline constexpr char kTunedKernels[] = "mfma";
inline constexpr char kPlainKernels[] = "plain";

class Gfx950Device final : public hip::HipDevice {
 public:
  // `kernels` is kTunedKernels, kPlainKernels, or empty for the former. UNAVAILABLE unless the
  // current GPU is a gfx950.
  static absl::StatusOr<std::unique_ptr<Gfx950Device>> Create(hip::HipApi api,
                                                              const std::string& backend,
                                                              const std::string& kernels);

  bool FallBack(const std::string& reason) override;

  absl::Status UpdateTable(Stream stream, const UpdateTableArgs& args) override;
  absl::Status CopyPages(Stream stream, const CopyPagesArgs& args) override;
  absl::Status WriteRows(Stream stream, const TransferArgs& args) override;
  absl::Status ReadRows(Stream stream, const TransferArgs& args) override;
  absl::Status LocateRows(Stream stream, const LocateRowsArgs& args) override;
  absl::Status Attend(Stream stream, const AttendArgs& args) override;
  absl::Status AttendForeign(Stream stream, const AttendArgs& args, ForeignCache rows) override;
  absl::Status ChooseRows(Stream stream, const ChooseRowsArgs& args) override;
  absl::Status RunPortable(Stream stream, PortableKernel kernel, int32_t blocks,
                           const void* args) override;
  absl::Status StreamRead(Stream stream, const void* from, size_t bytes) override;

  // Runs kProbes[probe] on `data`, which is in host memory, and waits for its results.
  absl::Status Probe(int probe, ProbeData& data);

 private:
  Gfx950Device(hip::HipApi api, const std::string& backend) : HipDevice(std::move(api), backend) {}

  KernelModel GuessedModel(const RowLayout& layout, Precision precision,
                           int32_t max_queries) const override;
  bool plain() const { return info_.kernels == kPlainKernels; }
  absl::Status Launch(Stream stream, Kernel kernel, int64_t workgroups, const void* args) {
    return LaunchKernel(stream, static_cast<int>(kernel), workgroups, args);
  }
};

}  // namespace mla::gfx950
