#include "server/cache/cost_model.h"

#include <algorithm>
#include <bit>

namespace mla {

// The planner spreads the tiles evenly over the workers, and groups of queries that go over the
// same rows share their trip from memory.
int64_t CostModel::Work(Precision precision, int64_t rows, int32_t queries) {
  if (precision != precision_ || queries != queries_) {
    kernel_ = backend_.Model(precision_ = precision, queries_ = queries);
    groups_ = (queries + kernel_.group_queries - 1) / kernel_.group_queries;
  }
  const int64_t tiles =
      (rows + kernel_.tile_rows - 1) >> std::countr_zero(static_cast<uint32_t>(kernel_.tile_rows));
  const int64_t compute = groups_ * (kernel_.split_ns + tiles * kernel_.tile_ns) / kernel_.workers;
  const auto memory = static_cast<int64_t>(static_cast<double>(tiles) * kernel_.memory_tile_ns);
  return std::max({int64_t{1}, compute, memory});
}

int64_t CostModel::Work(const DecodeOp& op, const DecodeOp::Item& item, int32_t length) {
  const int32_t pass = PassTokens(op, item);
  int64_t work = 0;
  for (int32_t token = 0; token < item.query_tokens; token += pass) {
    const int32_t tokens = std::min(pass, item.query_tokens - token);
    work += Work(op.precision, MostVisible(item, token, tokens, length), tokens * op.heads);
  }
  return work;
}

}  // namespace mla
