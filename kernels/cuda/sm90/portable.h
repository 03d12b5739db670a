// The portable kernels, as the host sees them.
#pragma once

#include <cuda_runtime_api.h>
#include <stdint.h>

namespace mla {

enum class PortableKernel : int32_t;

namespace sm90 {
cudaError_t LaunchPortable(cudaStream_t stream, PortableKernel kernel, int blocks,
                           const void* args);
}  // namespace sm90

}  // namespace mla
