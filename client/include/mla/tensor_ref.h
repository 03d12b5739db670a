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

// Rows [n, 576] with their index keys [n, 128], for a layer that is one of the server's
// index_layers.
struct IndexedRows {
  IndexedRows(const TensorRef& rows, const TensorRef& index_keys)
      : rows(rows), index_keys(index_keys) {}

  TensorRef rows;
  TensorRef index_keys;  // BF16, F16, F32 or FP8_E4M3. Empty for any other layer.
};

}  // namespace mla
