// Owns a handle of the CUDA runtime.
#pragma once

#include <cuda_runtime_api.h>

#include <memory>

namespace mla::sm90 {

template <typename Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cudaError_t (*)(Handle)>;

}  // namespace mla::sm90
