#include "client/cli/random_vectors.h"

#include <random>

#include "client/lib/vectors.h"
#include "kernels/rows/codec.h"

namespace mla::cli {

RandomVectors::RandomVectors(RowShape shape) : shape_(shape), codes_(kVectors * shape.key_width) {
  std::mt19937 generator(1);
  std::normal_distribution<float> normal;
  for (uint16_t& code : codes_) code = FloatToBf16(normal(generator));
}

v1::Tensor RandomVectors::Get(int64_t first, int64_t count) const {
  v1::Tensor tensor;
  tensor.set_dtype(v1::DTYPE_BF16);
  tensor.mutable_data()->reserve(count * shape_.query_bytes());
  for (int64_t i = first; i < first + count; ++i) {
    tensor.mutable_data()->append(
        reinterpret_cast<const char*>(&codes_[i % kVectors * shape_.key_width]),
        shape_.query_bytes());
  }
  return tensor;
}

v1::Tensor RandomVectors::TakeIndexVectors(int64_t count) {
  std::mt19937 generator(next_.fetch_add(count));
  v1::Tensor tensor;
  tensor.set_dtype(v1::DTYPE_BF16);
  for (; count > 0; --count) {
    const size_t first = generator() % (codes_.size() - kIndexVectorShape.key_width);
    tensor.mutable_data()->append(reinterpret_cast<const char*>(&codes_[first]),
                                  kIndexVectorShape.query_bytes());
  }
  return tensor;
}

}  // namespace mla::cli
