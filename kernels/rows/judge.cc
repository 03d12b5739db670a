#include "kernels/rows/judge.h"

#include <algorithm>

#include "absl/strings/str_format.h"

namespace mla::reference {

absl::Status Judge(const Answer& actual, const Answer& expected, Precision precision) {
  const bool exact = precision == Precision::kDefault;
  const double error = exact ? WorstQueryError(actual.output, expected.output)
                             : RelativeError(actual.output, expected.output);
  const double bound = exact                          ? kDefaultBound
                       : precision == Precision::kFp8 ? kFp8Bound
                                                      : kMxfp4Bound;
  if (error > bound) {
    return absl::InternalError(absl::StrFormat("the error is %.3g, above %g", error, bound));
  }
  if (exact && !std::ranges::equal(actual.lse, expected.lse, LseMatches)) {
    return absl::InternalError("a log-sum-exp is wrong");
  }
  return absl::OkStatus();
}

}  // namespace mla::reference
