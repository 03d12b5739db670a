// Holds a whole answer to the bound of its precision.
#pragma once

#include "absl/status/status.h"
#include "kernels/rows/reference.h"

namespace mla::reference {

// INTERNAL, with the error and the bound, if `actual` is too far from `expected`. At every
// precision but the default, the data must be of the kind that the bound is stated for: N(0,1).
absl::Status Judge(const Answer& actual, const Answer& expected, Precision precision,
                   RowShape shape = kDefaultShape);

}  // namespace mla::reference
