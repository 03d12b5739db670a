// A tensor in the caller's own memory, laid out as v1::Tensor describes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "mla/v1/decode.pb.h"

namespace mla {

// Read only during the call that it is given to.
struct TensorRef {
  static TensorRef F32(std::span<const float> values) {
    return {v1::DTYPE_F32, std::as_bytes(values), {}};
  }
  static TensorRef Bf16(std::span<const uint16_t> codes) {
    return {v1::DTYPE_BF16, std::as_bytes(codes), {}};
  }

  v1::DType dtype = v1::DTYPE_UNSPECIFIED;
  std::span<const std::byte> data;
  std::span<const std::byte> scales;
};

}  // namespace mla
