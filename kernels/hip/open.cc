#include "kernels/hip/open.h"

#include <cstdlib>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"
#include "kernels/hip/gfx950/gfx950_device.h"
#include "kernels/hip/hip_api.h"
#include "kernels/hip/sim/runtime.h"

namespace mla::hip {
namespace {

namespace model = gfx950::model;

absl::StatusOr<model::Defects> DefectsFromEnvironment() {
  const char* variable = std::getenv("MLA_SIM_DEFECT");
  const std::string name = variable != nullptr ? variable : "";
  if (name.empty()) return model::Defects{};
  if (name == "transposed-read") return model::Defects{.transposed_read = true};
  if (name == "fp8-k-order") return model::Defects{.fp8_k_order = true};
  if (name == "shuffle") return model::Defects{.shuffle = true};
  return absl::InvalidArgumentError(absl::StrCat(
      "MLA_SIM_DEFECT is \"", name, "\", expected transposed-read, fp8-k-order or shuffle"));
}

absl::StatusOr<std::unique_ptr<Device>> Open(HipApi api, const char* backend,
                                             const DeviceOptions& options) {
  // With no GPU at all, Create says what is missing.
  if (int count = 0; options.index && api.hipGetDeviceCount(&count) == hipSuccess && count > 0) {
    MLA_RETURN_IF_ERROR(CheckDeviceIndex(options, count));
    api = OnGpu(std::move(api), *options.index);
  }
  return gfx950::Gfx950Device::Create(std::move(api), backend, options.kernels);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Device>> OpenDevice(const DeviceOptions& options) {
  MLA_ASSIGN_OR_RETURN(HipApi api, LoadHip());
  return Open(std::move(api), "hip", options);
}

absl::StatusOr<std::unique_ptr<Device>> OpenSimulator(const DeviceOptions& options) {
  MLA_ASSIGN_OR_RETURN(const model::Defects defects, DefectsFromEnvironment());
  return Open(model::SimulateHip({.defects = defects}), "gfx950-sim", options);
}

}  // namespace mla::hip
