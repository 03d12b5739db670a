// Reads the fields that describe a caller's tensors, which several of the structs share.
#pragma once

#include "absl/status/statusor.h"
#include "kernels/c_api/include/mla_kernels.h"
#include "kernels/portable/tensors.h"

namespace mla::c_api {

// Views also serve the kernels that write.
inline uint8_t* BytesAt(const void* address) {
  return static_cast<uint8_t*>(const_cast<void*>(address));
}

// A paged cache whose slots fit 31 bits.
struct Pages {
  int32_t count;
  int32_t tokens;
  int32_t stride;  // Rows.

  int32_t rows() const { return count * tokens; }
  int32_t slots() const { return (count - 1) * stride + tokens; }
};

absl::StatusOr<Pages> ParsePages(int64_t kv_pages, int64_t page_tokens, int64_t kv_page_stride);

// Adds the caller's rows, scales and their strides to `cache`, whose rows are packed so far. An
// empty one needs no addresses.
absl::Status ParseCache(const void* kv, int64_t kv_row_stride, const void* kv_scales,
                        int64_t kv_scale_stride, bool empty, CacheView& cache);

// A pointer and its strides, with their fields' names.
struct StridedField {
  const char* name;
  const void* data;
  const char* strides_name;
  mla_strides strides;
};

absl::StatusOr<portable::Strided> ParseStrided(const StridedField& field, int32_t heads,
                                               int32_t vector_bytes);
bool IsPacked(const portable::Strided& tensor, int32_t tokens, int32_t heads, int32_t vector_bytes);

// Without rotary data, `latent` has whole vectors. `dtype` is a valid MLA_DTYPE.
absl::StatusOr<portable::Source> ParseSource(const StridedField& latent, const StridedField& rotary,
                                             int64_t dtype, int32_t heads, RowShape shape);

}  // namespace mla::c_api
