// Holds a whole answer to the bound of its precision.
#pragma once

#include "absl/status/status.h"
#include "kernels/rows/reference.h"

namespace mla::reference {

// INTERNAL, with the error and the bound, if `actual` is too far from `expected`. The log-sum-exps
// count only at the default precision.
absl::Status Judge(const Answer& actual, const Answer& expected, Precision precision);

}  // namespace mla::reference
