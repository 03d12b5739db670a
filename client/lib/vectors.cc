#include "vectors.h"

#include <cstdint>

#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"

namespace mla {
namespace {

struct VectorSize {
  size_t data_bytes = 0;
  size_t scale_bytes = 0;
};

VectorSize VectorSizeOf(RowShape shape, v1::DType dtype) {
  const size_t width = shape.key_width;
  switch (dtype) {
    case v1::DTYPE_BF16:
    case v1::DTYPE_F16:
      return {width * sizeof(uint16_t)};
    case v1::DTYPE_F32:
      return {width * sizeof(float)};
    case v1::DTYPE_FP8_E4M3:
    case v1::DTYPE_FP8_E4M3_FNUZ:
      return {width, sizeof(float)};
    case v1::DTYPE_MXFP4:
      return {width / 2, width / kMxGroupValues};
    case v1::DTYPE_FLASHMLA_FP8:
      return {kFlashMlaRows.data_bytes()};
    default:
      return {};
  }
}

bool HasOneScale(const TensorRef& tensor, size_t scale_bytes) {
  return scale_bytes == sizeof(float) && tensor.scales.size() == sizeof(float);
}

}  // namespace

size_t VectorBytes(RowShape shape, v1::DType dtype) {
  return VectorSizeOf(shape, dtype).data_bytes;
}

absl::StatusOr<size_t> CountVectors(RowShape shape, absl::string_view field,
                                    const TensorRef& tensor) {
  const auto [data_bytes, scale_bytes] = VectorSizeOf(shape, tensor.dtype);
  if (data_bytes == 0) {
    return absl::InvalidArgumentError(absl::StrCat(field, ".dtype is ", tensor.dtype,
                                                   ", which is not a type of rows or queries"));
  }
  if (tensor.data.size() % data_bytes != 0) {
    return absl::InvalidArgumentError(absl::StrCat(field, ".data has ", tensor.data.size(),
                                                   " bytes, expected a multiple of ", data_bytes));
  }
  const size_t count = tensor.data.size() / data_bytes;
  if (tensor.scales.size() != count * scale_bytes && !HasOneScale(tensor, scale_bytes)) {
    return absl::InvalidArgumentError(absl::StrCat(field, ".scales has ", tensor.scales.size(),
                                                   " bytes, expected ", count * scale_bytes));
  }
  return count;
}

absl::Status CheckVectors(RowShape shape, absl::string_view field, const TensorRef& tensor,
                          size_t expected) {
  if (expected == 0 && tensor.data.empty()) return absl::OkStatus();
  MLA_ASSIGN_OR_RETURN(const size_t count, CountVectors(shape, field, tensor));
  if (count == expected) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(field, ".data has ", tensor.data.size(),
                                                 " bytes, expected ",
                                                 expected * VectorBytes(shape, tensor.dtype)));
}

TensorRef SomeVectors(RowShape shape, const TensorRef& tensor, size_t first, size_t count) {
  if (count == 0) return {};
  const auto [data_bytes, scale_bytes] = VectorSizeOf(shape, tensor.dtype);
  return {tensor.dtype, tensor.data.subspan(first * data_bytes, count * data_bytes),
          HasOneScale(tensor, scale_bytes)
              ? tensor.scales
              : tensor.scales.subspan(first * scale_bytes, count * scale_bytes)};
}

TensorRef SomeIndexVectors(const TensorRef& tensor, size_t first, size_t count) {
  return tensor.data.empty() ? TensorRef() : SomeVectors(kIndexVectorShape, tensor, first, count);
}

}  // namespace mla
