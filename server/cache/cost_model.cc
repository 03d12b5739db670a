#include "server/cache/cost_model.h"

#include <algorithm>

namespace mla {

void CostModel::ChooseKernel(Precision precision, int32_t queries) {
  kernel_ = backend_.Model(precision_ = precision, queries_ = queries);
  const int64_t groups = (queries + kernel_.group_queries - 1) / kernel_.group_queries;
  groups_per_worker_ = static_cast<double>(groups) / kernel_.workers;
}

int64_t CostModel::Work(const DecodeOp& op, const DecodeOp::Item& item, int32_t length) {
  if (op.indexer) {
    return item.query_tokens * IndexedWork(op, MostVisible(item, 0, item.query_tokens, length));
  }
  if (item.query_tokens == 1) return Work(op.precision, MostVisible(item, 0, 1, length), op.heads);
  const int32_t pass = PassTokens(op, item);
  int64_t work = 0;
  for (int32_t token = 0; token < item.query_tokens; token += pass) {
    const int32_t tokens = std::min(pass, item.query_tokens - token);
    work += Work(op.precision, MostVisible(item, token, tokens, length), tokens * op.heads);
  }
  return work;
}

}  // namespace mla
