#include "kernels/c_api/tensors.h"

#include "kernels/c_api/checks.h"

namespace mla::c_api {
namespace {

absl::Status CheckScales(const void* scales, int64_t stride, const RowLayout& layout, bool empty) {
  switch (layout.format) {
    case KvFormat::kBf16:
    case KvFormat::kFlashMla:
      return CheckNull("kv_scales", scales,
                       "for a bf16 cache, and for MLA_KV_F16 and MLA_KV_FLASHMLA");
    case KvFormat::kFp8:
      MLA_RETURN_IF_ERROR(CheckPointer("kv_scales", scales, 4, !empty));
      return CheckStride("kv_scale_stride", stride, 0, kMaxInt32, 4);
    case KvFormat::kMxfp4:
      MLA_RETURN_IF_ERROR(CheckPointer("kv_scales", scales, 1, !empty));
      return CheckStride("kv_scale_stride", stride, layout.scale_bytes(), kMaxInt32, 1);
  }
  __builtin_unreachable();
}

}  // namespace

absl::StatusOr<Pages> ParsePages(int64_t kv_pages, int64_t page_tokens, int64_t kv_page_stride) {
  MLA_RETURN_IF_ERROR(CheckRange({"page_tokens"}, page_tokens, 1, kMaxItemRows));
  const int64_t stride = kv_page_stride == 0 ? page_tokens : kv_page_stride;
  MLA_RETURN_IF_ERROR(CheckRange({"kv_page_stride"}, stride, page_tokens, kMaxInt32));
  MLA_RETURN_IF_ERROR(
      CheckRange({"kv_pages"}, kv_pages, 1, kMaxInt32 / stride, " (by the page stride)"));
  return Pages{static_cast<int32_t>(kv_pages), static_cast<int32_t>(page_tokens),
               static_cast<int32_t>(stride)};
}

absl::Status ParseCache(const void* kv, int64_t kv_row_stride, const void* kv_scales,
                        int64_t kv_scale_stride, bool empty, CacheView& cache) {
  RowLayout& layout = cache.layout;
  const int64_t row_stride = kv_row_stride == 0 ? layout.row_stride : kv_row_stride;
  MLA_RETURN_IF_ERROR(CheckPointer("kv", kv, 16, !empty));
  MLA_RETURN_IF_ERROR(CheckStride("kv_row_stride", row_stride, layout.row_stride, kMaxInt32, 16));
  MLA_RETURN_IF_ERROR(CheckScales(kv_scales, kv_scale_stride, layout, empty));
  cache.rows = BytesAt(kv);
  cache.scales = BytesAt(kv_scales);
  layout.row_stride = static_cast<int32_t>(row_stride);
  if (kv_scales != nullptr) layout.scale_stride = static_cast<int32_t>(kv_scale_stride);
  return absl::OkStatus();
}

absl::StatusOr<portable::Strided> ParseStrided(const StridedField& field, int32_t heads,
                                               int32_t vector_bytes) {
  constexpr int64_t kMaxStride = int64_t{1} << 40;
  MLA_RETURN_IF_ERROR(CheckPointer(field.name, field.data, 16));
  const auto [token, head] = field.strides;
  if (token == 0 && head == 0) {
    return portable::Strided{BytesAt(field.data), int64_t{heads} * vector_bytes, vector_bytes};
  }
  MLA_RETURN_IF_ERROR(CheckStride(field.strides_name, token, 0, kMaxStride, 16));
  MLA_RETURN_IF_ERROR(CheckStride(field.strides_name, head, 0, kMaxStride, 16));
  return portable::Strided{BytesAt(field.data), token, head};
}

bool IsPacked(const portable::Strided& tensor, int32_t tokens, int32_t heads,
              int32_t vector_bytes) {
  return (tokens == 1 || tensor.token_stride == int64_t{heads} * vector_bytes) &&
         (heads == 1 || tensor.head_stride == vector_bytes);
}

absl::StatusOr<portable::Source> ParseSource(const StridedField& latent, const StridedField& rotary,
                                             int64_t dtype, int32_t heads, RowShape shape) {
  constexpr DType kTypes[] = {DType::kBf16, DType::kF32, DType::kF16, DType::kFp8};
  if (shape.key_width == shape.value_width) {
    MLA_RETURN_IF_ERROR(CheckNull(rotary.name, rotary.data, "for rows that are all value"));
  }
  const int width = rotary.data == nullptr ? shape.key_width : shape.value_width;
  portable::Source source = {.latent_runs = width / portable::kRunValues, .dtype = kTypes[dtype]};
  MLA_ASSIGN_OR_RETURN(source.latent, ParseStrided(latent, heads, DataBytes(source.dtype, width)));
  if (rotary.data == nullptr) return source;
  MLA_ASSIGN_OR_RETURN(
      source.rotary, ParseStrided(rotary, heads, DataBytes(source.dtype, shape.key_width - width)));
  return source;
}

}  // namespace mla::c_api
