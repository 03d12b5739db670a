// The reduce: from a split query's partials to its output.
#pragma once

#include "kernels/args.h"

namespace mla::cpu {

// Stores the output of a merge's query `index`, once all of its partials are there.
void MergeQuery(const AttendArgs& args, const Merge& merge, int index);

}  // namespace mla::cpu
