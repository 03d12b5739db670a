#include "tests/stress/row_pool.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <random>

#include "kernels/rows/reference.h"

namespace mla::stress {

RowPool::RowPool(KvFormat format, uint64_t seed) {
  std::mt19937_64 random(seed);
  std::normal_distribution<float> normal;
  std::vector<float> values(kRows * kRowValues);
  for (EncodedRows* rows : {&queries_, &bf16_}) {
    for (float& value : values) value = normal(random);
    *rows = EncodeRows(KvFormat::kBf16, values);
  }
  query_values_ = reference::Decode(DType::kBf16, queries_.data);
  std::ranges::copy(reference::Decode(DType::kBf16, bf16_.data), values.begin());
  stored_ = EncodeRows(format, values);
  stored_values_ = reference::Decode(stored_.dtype, stored_.data, stored_.scales);
}

v1::Tensor GatherRows(const EncodedRows& from, std::span<const RowId> rows) {
  const auto gather = [&](const std::vector<uint8_t>& all, std::string& to) {
    const size_t bytes = all.size() / RowPool::kRows;
    to.reserve(rows.size() * bytes);
    for (const RowId row : rows) {
      to.append(reinterpret_cast<const char*>(all.data()) + row * bytes, bytes);
    }
  };
  v1::Tensor tensor;
  tensor.set_dtype(static_cast<v1::DType>(from.dtype));
  gather(from.data, *tensor.mutable_data());
  gather(from.scales, *tensor.mutable_scales());
  return tensor;
}

Rows RowPool::Identify(const v1::Tensor& stored) const {
  const size_t bytes = stored_.data.size() / kRows;
  Rows rows(stored.data().size() / bytes);
  for (size_t i = 0; i < rows.size(); ++i) {
    while (rows[i] < kRows - 1 &&
           std::memcmp(&stored.data()[i * bytes], &stored_.data[rows[i] * bytes], bytes) != 0)
      ++rows[i];
  }
  return rows;
}

bool RowPool::Attends(std::span<const RowId> queries, std::span<const RowId> rows,
                      double softmax_scale, std::span<const uint8_t> output,
                      std::span<const uint8_t> lse, OutputType type,
                      std::span<const float> sinks) const {
  std::vector<double> values;
  for (const RowId query : queries) {
    const auto first = query_values_.begin() + query * kRowValues;
    values.insert(values.end(), first, first + kRowValues);
  }
  const auto row_at = [&](size_t i) { return &stored_values_[rows[i] * kRowValues]; };
  const reference::Answer expected =
      reference::WithSinks(reference::Attend(values, rows.size(), row_at, softmax_scale), sinks);
  const double error =
      reference::WorstQueryError(reference::Decode(ToDType(type), output), expected.output);
  std::vector<float> sums(lse.size() / sizeof(float));
  std::ranges::copy(lse, reinterpret_cast<uint8_t*>(sums.data()));
  return error <= reference::kDefaultBound &&
         (lse.empty() || std::ranges::equal(sums, expected.lse, reference::LseMatches));
}

Rows CountingRows(int64_t count) {
  Rows rows(count);
  std::iota(rows.begin(), rows.end(), RowId{0});
  return rows;
}

}  // namespace mla::stress
