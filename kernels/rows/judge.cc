#include "kernels/rows/judge.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_format.h"
#include "kernels/base/status_macros.h"

namespace mla::reference {
namespace {

absl::Status Within(double bound, double error, const char* what = "the error") {
  if (error <= bound) return absl::OkStatus();
  return absl::InternalError(absl::StrFormat("%s is %.3g, above %g", what, error, bound));
}

absl::Status JudgeEachQuery(const Answer& actual, const Answer& expected, RowShape shape,
                            double bound) {
  MLA_RETURN_IF_ERROR(Within(bound, WorstQueryError(actual.output, expected.output, shape)));
  if (std::ranges::equal(actual.lse, expected.lse, LseMatches)) return absl::OkStatus();
  return absl::InternalError("a log-sum-exp is wrong");
}

// A rounded query moves each score at random. What a score gains, its weight gains in proportion,
// so the output's bound also serves for the root mean square of the log-sum-exps' errors.
absl::Status JudgeTensor(const Answer& actual, const Answer& expected, double bound) {
  constexpr double kWorstOverTypical = 4;
  MLA_RETURN_IF_ERROR(Within(bound, RelativeError(actual.output, expected.output)));
  if (actual.lse.size() != expected.lse.size()) return absl::InternalError("the sizes differ");
  double mean_square = 0;
  for (size_t i = 0; i < expected.lse.size(); ++i) {
    if (actual.lse[i] == expected.lse[i]) continue;  // Minus infinity, for one.
    const double error = std::abs(actual.lse[i] - expected.lse[i]);
    MLA_RETURN_IF_ERROR(Within(kWorstOverTypical * bound, error, "a log-sum-exp's error"));
    mean_square += error * error / static_cast<double>(expected.lse.size());
  }
  return Within(bound, std::sqrt(mean_square), "the log-sum-exps' error");
}

}  // namespace

absl::Status Judge(const Answer& actual, const Answer& expected, Precision precision,
                   RowShape shape) {
  switch (precision) {
    case Precision::kDefault:
      return JudgeEachQuery(actual, expected, shape, kDefaultBound);
    case Precision::kBf16:
      MLA_RETURN_IF_ERROR(Within(kBf16Bound, RelativeError(actual.output, expected.output)));
      return JudgeEachQuery(actual, expected, shape, kBf16QueryBound);
    case Precision::kFp8:
      return JudgeTensor(actual, expected, kFp8Bound);
    case Precision::kMxfp4:
      return JudgeTensor(actual, expected, kMxfp4Bound);
  }
  __builtin_unreachable();
}

}  // namespace mla::reference
