// Where a query's result goes: to the output, or to a partial that is merged later.
#pragma once

#include <cstdint>

#include "kernels/args.h"

namespace mla::cpu {

// The weights behind a result add up to `total` times 2 to the power of `largest`.
struct Mass {
  float largest;
  float total;
};

// Stores result `index` of a split: `values` [value_width], already divided by their weights' sum.
void StoreResult(const AttendArgs& args, const Split& split, int index, const float* values,
                 Mass mass);

// Stores the output of a merge's query `index`, once all of its partials are there.
void MergeQuery(const AttendArgs& args, const Merge& merge, int index);

}  // namespace mla::cpu
