// Where a query's result goes: to the output, or to a partial that is merged later. Include inside
// a target.
#pragma once

#include "kernels/cpu/target.h"

namespace mla::cpu {
namespace {  // NOLINT: each target needs its own copy.

// A query's output, already divided by the sum of its weights. A partial is one of these.
template <int kWidth>
struct Result {
  float values[kWidth];
  float largest;  // The weights add up to `total` times 2 to the power of this.
  float total;
};

template <int kWidth>
Result<kWidth>& PartialAt(const AttendArgs& args, int64_t partial) {
  return *reinterpret_cast<Result<kWidth>*>(args.plan.scratch +
                                            partial * PartialFloats(args.cache.layout));
}

template <int kWidth>
void StoreOutput(const AttendArgs& args, int64_t query, const Result<kWidth>& result) {
  args.lse[query] =
      StoredLse(args, (result.largest + std::log2(result.total)) * std::numbers::ln2_v<float>);
  switch (args.output_type) {
    case OutputType::kBf16: {
      uint16_t* output = static_cast<uint16_t*>(args.output) + query * kWidth;
      for (int c = 0; c < kWidth; ++c) output[c] = FloatToBf16(result.values[c]);
      return;
    }
    case OutputType::kF32:
      std::copy_n(result.values, kWidth, static_cast<float*>(args.output) + query * kWidth);
      return;
  }
}

}  // namespace
}  // namespace mla::cpu
