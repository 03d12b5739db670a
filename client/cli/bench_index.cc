#include "client/cli/bench_index.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "absl/strings/str_cat.h"
#include "client/lib/vectors.h"

namespace mla::cli {

absl::Status CheckChoice(std::span<const int32_t> chosen, std::span<const double> query,
                         std::span<const double> weights, std::span<const double> keys) {
  constexpr size_t kWidth = kIndexVectorShape.key_width;
  // Of the largest score. Float32 sums of a few thousand terms err by far less.
  constexpr double kNearTie = 1e-4;
  size_t found = 0;
  double least_chosen = INFINITY;
  double best_left = -INFINITY;
  double largest = 0;
  const size_t rows = keys.size() / kWidth;
  for (size_t row = 0; row < rows; ++row) {
    const std::span key = keys.subspan(row * kWidth, kWidth);
    double score = 0;
    for (size_t head = 0; head < weights.size(); ++head) {
      const double product = std::inner_product(key.begin(), key.end(), &query[head * kWidth], 0.0);
      score += weights[head] * std::max(0.0, product);
    }
    largest = std::max(largest, std::abs(score));
    if (found < chosen.size() && std::cmp_equal(chosen[found], row)) {
      ++found;
      least_chosen = std::min(least_chosen, score);
    } else {
      best_left = std::max(best_left, score);
    }
  }
  if (found != std::min(rows, chosen.size()) ||
      std::ranges::any_of(chosen.subspan(found), [](int32_t row) { return row != -1; })) {
    return absl::DataLossError(
        absl::StrCat("the server's choice is wrong: it is not a rising list of ",
                     std::min(rows, chosen.size()), " rows"));
  }
  if (best_left <= least_chosen + kNearTie * largest) return absl::OkStatus();
  return absl::DataLossError(absl::StrCat("the server's choice is wrong: it has a row that scores ",
                                          least_chosen, ", and lacks one of ", best_left));
}

}  // namespace mla::cli
