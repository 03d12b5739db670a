// Where a split leaves a query's result. A partial is a normalised float32 output in column order,
// and a log-sum-exp in base 2.
#pragma once

#include "kernels/args.h"
#include "kernels/hip/gfx950/lanes.h"

namespace mla::gfx950 {

MLA_DEVICE float* PartialOutput(const AttendArgs& args, int partial) {
  return args.partial_output + int64_t{partial} * kLatentValues;
}

MLA_DEVICE uint16_t* FinalOutput(const AttendArgs& args, int query) {
  return args.output + int64_t{query} * kLatentValues;
}

// `index` counts from the split's first query, and `lse` is in base 2.
MLA_DEVICE void StoreLse(const AttendArgs& args, const Split& split, int index, float lse) {
  if (split.partial == kUnsplit) {
    Store(args.lse + split.query_begin + index, lse * kLogOf2);
  } else {
    Store(args.partial_lse + split.partial + index, lse);
  }
}

// What a query's dot products are multiplied by to give scores in base 2.
MLA_DEVICE float ScoreFactor(const AttendArgs& args, int query) {
  const float scale = args.query_scales != nullptr ? Load<float>(args.query_scales + query) : 1;
  return args.softmax_scale * kLog2OfE * scale;
}

// The end of the split's rows that a query sees.
MLA_DEVICE int VisibleEnd(const AttendArgs& args, const Split& split, int query) {
  const uint32_t token = static_cast<uint32_t>(query) / args.heads;
  return Lesser(split.row_end, Load<int32_t>(args.visible + token));
}

}  // namespace mla::gfx950
