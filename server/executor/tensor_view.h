// Rows and queries in host memory, with no alignment requirement.
#pragma once

#include <cstdint>

#include "kernels/rows/format.h"
#include "server/base/host_span.h"

namespace mla {

// Rows or queries of any type.
struct TensorView {
  DType dtype = DType::kBf16;
  HostSpan<const uint8_t> data;
  const uint8_t* scales = nullptr;
  int32_t scale_stride = 0;  // scale_bytes(), or 0 when one fp8 scale serves every row.
  RowShape shape = kDefaultShape;

  int data_bytes() const { return DataBytes(dtype, shape.key_width); }
  int scale_bytes() const { return ScaleBytes(dtype, shape.key_width); }
  // The same tensor from row `row` on.
  TensorView From(int64_t row) const {
    return {dtype, data.subspan(row * data_bytes()), scales + row * scale_stride, scale_stride,
            shape};
  }
};

// Queries as the kernels take them: bf16, each perhaps with a factor.
struct QueryView {
  HostSpan<const uint8_t> data;
  const uint8_t* factors = nullptr;  // float32, or null if all are 1.
  int32_t factor_stride = 0;

  // The same queries from number `query` on.
  QueryView From(int64_t query, RowShape shape) const {
    return {data.subspan(query * shape.query_bytes()), factors + query * factor_stride,
            factor_stride};
  }
};

// How many bytes of room ToQueries needs: none for bf16.
int64_t QueryRoom(const TensorView& tensor);
// The result borrows from both arguments. Any thread may call.
QueryView ToQueries(const TensorView& tensor, HostSpan<uint8_t> room);

}  // namespace mla
