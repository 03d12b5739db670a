// Takes the place of the hip and gfx950-sim backends in a build with MLA_HIP=OFF.
#include "kernels/hip/open.h"

namespace mla::hip {

absl::StatusOr<std::unique_ptr<Device>> OpenDevice(const DeviceOptions& /*options*/) {
  return absl::UnavailableError("this build has no gfx950 kernels: it was made with MLA_HIP=OFF");
}

absl::StatusOr<std::unique_ptr<Device>> OpenSimulator(const DeviceOptions& options) {
  return hip::OpenDevice(options);
}

}  // namespace mla::hip
