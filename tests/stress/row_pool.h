// Random rows that are known by number, so that a model of a cache is lists of numbers.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "kernels/rows/format.h"
#include "kernels/rows/host_rows.h"
#include "mla/v1/decode.pb.h"

namespace mla::stress {

using RowId = uint8_t;
using Rows = std::vector<RowId>;

// `from` has a row for every RowId.
v1::Tensor GatherRows(const EncodedRows& from, std::span<const RowId> rows);

// Pools of different seeds have no row in common. Any thread may call.
class RowPool {
 public:
  static constexpr int kRows = 256;

  RowPool(KvFormat format, uint64_t seed);

  // Rows as the cache holds them.
  v1::Tensor Stored(std::span<const RowId> rows) const { return GatherRows(stored_, rows); }
  // The rows that those were rounded from.
  v1::Tensor Bf16(std::span<const RowId> rows) const { return GatherRows(bf16_, rows); }
  // Unrelated to the rows: a query that matched one would see no other.
  v1::Tensor Queries(std::span<const RowId> queries) const { return GatherRows(queries_, queries); }
  // The inverse of Stored. A row that is not of this pool gets any number.
  Rows Identify(const v1::Tensor& stored) const;

  // Whether `output` and, unless it is empty, `lse` are attention within the promised bounds.
  bool Attends(std::span<const RowId> queries, std::span<const RowId> rows, double softmax_scale,
               std::span<const uint8_t> output, std::span<const uint8_t> lse,
               OutputType type = OutputType::kBf16, std::span<const float> sinks = {}) const;

 private:
  EncodedRows bf16_;
  EncodedRows stored_;
  EncodedRows queries_;
  std::vector<double> query_values_;
  std::vector<double> stored_values_;
};

// `count` rows that go round the pool.
Rows CountingRows(int64_t count);

inline std::span<const uint8_t> BytesOf(const std::string& text) {
  return {reinterpret_cast<const uint8_t*>(text.data()), text.size()};
}

}  // namespace mla::stress
