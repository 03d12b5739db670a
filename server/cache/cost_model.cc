#include "server/cache/cost_model.h"

#include <algorithm>

namespace mla {

// The planner spreads the tiles evenly over the workers, and groups of queries that go over the
// same rows share their trip from memory.
int64_t CostModel::Work(Precision precision, int64_t rows, int32_t queries) {
  if (precision != precision_ || queries != queries_) {
    kernel_ = backend_.Model(precision_ = precision, queries_ = queries);
  }
  const int64_t tiles = (rows + kernel_.tile_rows - 1) / kernel_.tile_rows;
  const int64_t groups = (queries + kernel_.group_queries - 1) / kernel_.group_queries;
  const int64_t compute = groups * (kernel_.split_ns + tiles * kernel_.tile_ns) / kernel_.workers;
  const auto memory = static_cast<int64_t>(static_cast<double>(tiles) * kernel_.memory_tile_ns);
  return std::max({int64_t{1}, compute, memory});
}

int64_t CostModel::Work(const DecodeOp& op, const DecodeOp::Item& item, int64_t length) {
  int64_t work = 0;
  for (const ListedRows& listed : item.listed_rows) {
    work += Work(op.precision, listed.count, op.heads);
  }
  if (work > 0) return work;
  if (!item.visible_rows.empty()) {
    length = std::min<int64_t>(length, std::ranges::max(item.visible_rows));
  }
  return Work(op.precision, length, item.query_tokens * op.heads);
}

}  // namespace mla
