#include "kernels/rows/index_reference.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "absl/strings/str_format.h"

namespace mla::reference {
namespace {

// A term passes through under 200 additions and products, each off by 2^-24 at most, or by twice
// that in a matrix unit that truncates.
constexpr double kSlackOverMagnitude = 0x1p-15;

std::vector<int32_t> SeenRows(size_t length, uint64_t hidden) {
  std::vector<int32_t> rows;
  for (size_t row = 0; row < length; ++row) {
    const size_t bit = length - 1 - row;
    if (bit >= 64 || (hidden >> bit & 1) == 0) rows.push_back(static_cast<int32_t>(row));
  }
  return rows;
}

bool Beats(double a, double b) { return std::isnan(b) ? !std::isnan(a) : a > b; }

}  // namespace

std::vector<IndexScore> ScoreKeys(std::span<const double> query,
                                  std::span<const float> query_scales,
                                  std::span<const float> weights, std::span<const double> keys) {
  const size_t width = query.size() / weights.size();
  std::vector<IndexScore> scores(keys.size() / width);
  for (size_t row = 0; row < scores.size(); ++row) {
    for (size_t head = 0; head < weights.size(); ++head) {
      const double* a = &query[head * width];
      const double* b = &keys[row * width];
      double dot = 0;
      double magnitude = 0;
      for (size_t c = 0; c < width; ++c) {
        dot += a[c] * b[c];
        magnitude += std::abs(a[c] * b[c]);
      }
      const double scale = query_scales.empty() ? 1 : query_scales[head];
      scores[row].value += weights[head] * (scale * dot < 0 ? 0 : scale * dot);
      scores[row].slack += kSlackOverMagnitude * std::abs(weights[head] * scale) * magnitude;
    }
    if (!std::isfinite(scores[row].slack)) scores[row].slack = 0;
  }
  return scores;
}

std::vector<int32_t> ChooseRows(std::span<const IndexScore> scores, int32_t top_k,
                                uint64_t hidden) {
  std::vector<int32_t> rows = SeenRows(scores.size(), hidden);
  std::ranges::sort(rows, [&](int32_t a, int32_t b) {
    const double first = scores[a].value;
    const double second = scores[b].value;
    return Beats(first, second) || (a < b && !Beats(second, first));
  });
  rows.resize(std::min<size_t>(rows.size(), top_k));
  std::ranges::sort(rows);
  rows.resize(top_k, -1);
  return rows;
}

absl::Status JudgeChoice(std::span<const int32_t> list, std::span<const IndexScore> scores,
                         uint64_t hidden) {
  const std::vector<int32_t> seen = SeenRows(scores.size(), hidden);
  const size_t count = std::min(list.size(), seen.size());
  size_t matched = 0;
  std::set<double, decltype(&Beats)> passed_over(&Beats);
  double worst_chosen = INFINITY;
  double best_left = NAN;
  for (const int32_t row : seen) {
    const auto [value, slack] = scores[row];
    if (matched == count || list[matched] != row) {
      passed_over.insert(value);
      if (Beats(value - slack, best_left)) best_left = value - slack;
      continue;
    }
    ++matched;
    if (Beats(worst_chosen, value + slack)) worst_chosen = value + slack;
    if (passed_over.contains(value)) {
      return absl::InternalError(absl::StrFormat("row %d won a tie with an earlier one", row));
    }
  }
  while (matched >= count && matched < list.size() && list[matched] == -1) ++matched;
  if (matched < list.size()) {
    return absl::InternalError(
        absl::StrFormat("entry %d is %d, expected %d rows that are seen, rising, and then -1",
                        matched, list[matched], count));
  }
  if (!Beats(best_left, worst_chosen)) return absl::OkStatus();
  return absl::InternalError(
      absl::StrFormat("a row that scores %g was chosen over one of %g", worst_chosen, best_left));
}

}  // namespace mla::reference
