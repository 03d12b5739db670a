#include "server/executor/tensor_view.h"

#include "kernels/rows/host_rows.h"

namespace mla {

int64_t QueryRoom(const TensorView& tensor) {
  if (tensor.dtype == DType::kBf16) return 0;
  return std::ssize(tensor.data) / tensor.data_bytes() * tensor.shape.query_bytes();
}

// An fp8 query keeps its scale as its factor, because its codes are exact in bf16 and the products
// are not.
QueryView ToQueries(const TensorView& tensor, HostSpan<uint8_t> room) {
  if (tensor.dtype == DType::kBf16) return {tensor.data};
  static constexpr float kOne = 1;
  const bool fp8 = tensor.dtype == DType::kFp8;
  const int query_bytes = tensor.shape.query_bytes();
  for (int64_t i = 0; i < std::ssize(room) / query_bytes; ++i) {
    const TensorView query = tensor.From(i);
    StoreRow(KvFormat::kBf16, &room[i * query_bytes], nullptr, query.dtype, query.data.data(),
             fp8 ? reinterpret_cast<const uint8_t*>(&kOne) : query.scales, tensor.shape);
  }
  return fp8 ? QueryView{room, tensor.scales, tensor.scale_stride} : QueryView{room};
}

}  // namespace mla
