// The indexer in float64 over unpaged keys: the definition of a right choice.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/status.h"

namespace mla::reference {

struct IndexScore {
  double value;
  double slack;  // How far rounding to float32 may move it.
};

// One token's score for each of `keys` [rows, width]. `query` is [heads, width], `weights` is
// [heads], and so is `query_scales` unless it is empty.
std::vector<IndexScore> ScoreKeys(std::span<const double> query,
                                  std::span<const float> query_scales,
                                  std::span<const float> weights, std::span<const double> keys);

// A list of `top_k` entries: the best rows in rising position, and then -1. Ties go to the lower
// position, and NaN comes last. Bit i of `hidden` leaves out row `scores.size() - 1 - i`.
std::vector<int32_t> ChooseRows(std::span<const IndexScore> scores, int32_t top_k,
                                uint64_t hidden = 0);

// INTERNAL, with the reason, unless `list` differs from ChooseRows' only by rows whose scores are
// unequal and within their slack of each other.
absl::Status JudgeChoice(std::span<const int32_t> list, std::span<const IndexScore> scores,
                         uint64_t hidden = 0);

}  // namespace mla::reference
