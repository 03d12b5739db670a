#include "vectors.h"

#include <cstdint>

#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"
#include "kernels/rows/format.h"

namespace mla {
namespace {

struct VectorSize {
  size_t data_bytes = 0;
  size_t scale_bytes = 0;
};

VectorSize VectorSizeOf(v1::DType dtype) {
  switch (dtype) {
    case v1::DTYPE_BF16:
    case v1::DTYPE_F16:
      return {kRowValues * sizeof(uint16_t)};
    case v1::DTYPE_F32:
      return {kRowValues * sizeof(float)};
    case v1::DTYPE_FP8_E4M3:
    case v1::DTYPE_FP8_E4M3_FNUZ:
      return {kRowValues, sizeof(float)};
    case v1::DTYPE_MXFP4:
      return {kRowValues / 2, kMxGroups};
    case v1::DTYPE_FLASHMLA_FP8:
      return {kLatentValues + 4 * sizeof(float) + (kRowValues - kLatentValues) * sizeof(uint16_t)};
    default:
      return {};
  }
}

bool HasOneScale(const TensorRef& tensor) {
  return VectorSizeOf(tensor.dtype).scale_bytes == sizeof(float) &&
         tensor.scales.size() == sizeof(float);
}

}  // namespace

size_t VectorBytes(v1::DType dtype) { return VectorSizeOf(dtype).data_bytes; }

absl::StatusOr<size_t> CountVectors(absl::string_view field, const TensorRef& tensor) {
  const auto [data_bytes, scale_bytes] = VectorSizeOf(tensor.dtype);
  if (data_bytes == 0) {
    return absl::InvalidArgumentError(absl::StrCat(field, ".dtype is ", tensor.dtype,
                                                   ", which is not a type of rows or queries"));
  }
  if (tensor.data.size() % data_bytes != 0) {
    return absl::InvalidArgumentError(absl::StrCat(field, ".data has ", tensor.data.size(),
                                                   " bytes, expected a multiple of ", data_bytes));
  }
  const size_t count = tensor.data.size() / data_bytes;
  if (tensor.scales.size() != count * scale_bytes && !HasOneScale(tensor)) {
    return absl::InvalidArgumentError(absl::StrCat(field, ".scales has ", tensor.scales.size(),
                                                   " bytes, expected ", count * scale_bytes));
  }
  return count;
}

absl::Status CheckVectors(absl::string_view field, const TensorRef& tensor, size_t expected) {
  if (expected == 0 && tensor.data.empty()) return absl::OkStatus();
  MLA_ASSIGN_OR_RETURN(const size_t count, CountVectors(field, tensor));
  if (count == expected) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(field, ".data has ", tensor.data.size(),
                                                 " bytes, expected ",
                                                 expected * VectorBytes(tensor.dtype)));
}

TensorRef SomeVectors(const TensorRef& tensor, size_t first, size_t count) {
  if (count == 0) return {};
  const auto [data_bytes, scale_bytes] = VectorSizeOf(tensor.dtype);
  return {tensor.dtype, tensor.data.subspan(first * data_bytes, count * data_bytes),
          HasOneScale(tensor) ? tensor.scales
                              : tensor.scales.subspan(first * scale_bytes, count * scale_bytes)};
}

}  // namespace mla
