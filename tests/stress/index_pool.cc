#include "tests/stress/index_pool.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <random>

#include "client/lib/vectors.h"

namespace mla::stress {
namespace {

constexpr int kIndexValues = kIndexVectorShape.key_width;

}  // namespace

IndexPool::IndexPool(uint64_t seed) {
  std::mt19937_64 random(seed);
  std::uniform_int_distribution<int> small(-4, 4);
  for (int row = 0; row < RowPool::kRows; ++row) {
    // The first value is fp8's largest, which makes this the stored scale. No query sees it.
    const auto scale = static_cast<float>(1 << row % 3);
    key_values_.push_back(448 * scale);
    query_values_.push_back(0);
    for (int i = 1; i < kIndexValues; ++i) {
      key_values_.push_back(static_cast<float>(small(random)) * scale);
      query_values_.push_back(static_cast<float>(small(random)));
    }
  }
  bf16_ = EncodeRows(KvFormat::kBf16, key_values_, kIndexVectorShape);
  stored_ = EncodeRows(KvFormat::kFp8, key_values_, kIndexVectorShape);
  queries_ = EncodeRows(KvFormat::kBf16, query_values_, kIndexVectorShape);
}

std::vector<int32_t> IndexPool::Choose(std::span<const RowId> queries,
                                       std::span<const float> weights, const Rows& rows,
                                       std::vector<int32_t> positions, size_t top_k) const {
  if (positions.size() <= top_k) return positions;
  std::map<RowId, double> scores;
  for (const int32_t position : positions) scores[rows[position]] = 0;
  for (auto& [row, score] : scores) {
    const float* key = &key_values_[row * kIndexValues];
    for (size_t head = 0; head < queries.size(); ++head) {
      const float* query = &query_values_[queries[head] * kIndexValues];
      score +=
          weights[head] * std::max(0.0, std::inner_product(key, key + kIndexValues, query, 0.0));
    }
  }
  std::ranges::sort(positions, {}, [&](int32_t at) { return std::pair(-scores[rows[at]], at); });
  positions.resize(top_k);
  std::ranges::sort(positions);
  return positions;
}

}  // namespace mla::stress
