// Takes the place of the cuda backend in a build without nvcc.
#include "kernels/cuda/cuda_device.h"

namespace mla::sm90 {

absl::StatusOr<std::unique_ptr<Device>> OpenDevice(const DeviceOptions& /*options*/) {
  return absl::UnavailableError("this build has no cuda backend: it was made without nvcc");
}

}  // namespace mla::sm90
