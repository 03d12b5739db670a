// An index key for each row of a RowPool, and queries for them. All values are small whole numbers
// times powers of two, so that rounding changes no score and the choice of rows is known exactly.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "tests/stress/row_pool.h"

namespace mla::stress {

// Any thread may call.
class IndexPool {
 public:
  explicit IndexPool(uint64_t seed);

  // As RowPool's.
  v1::Tensor Stored(std::span<const RowId> rows) const { return GatherRows(stored_, rows); }
  v1::Tensor Bf16(std::span<const RowId> rows) const { return GatherRows(bf16_, rows); }
  v1::Tensor Queries(std::span<const RowId> queries) const { return GatherRows(queries_, queries); }

  // The best `top_k` of `positions` in `rows` for one token, which has a query and a weight for
  // each index head. Both lists are rising.
  std::vector<int32_t> Choose(std::span<const RowId> queries, std::span<const float> weights,
                              const Rows& rows, std::vector<int32_t> positions, size_t top_k) const;

 private:
  std::vector<float> key_values_;
  std::vector<float> query_values_;
  EncodedRows bf16_;
  EncodedRows stored_;
  EncodedRows queries_;
};

}  // namespace mla::stress
