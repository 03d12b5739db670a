#include "kernels/cpu/results.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numbers>

#include "kernels/rows/codec.h"

namespace mla::cpu {
namespace {

// A partial is its values in column order, and then its Mass.
float* PartialAt(const AttendArgs& args, int64_t partial) {
  return args.plan.scratch + partial * PartialFloats(args.cache.layout);
}

void StoreOutput(const AttendArgs& args, int64_t query, const float* values, Mass mass) {
  const int width = args.cache.layout.value_width;
  args.lse[query] = (mass.largest + std::log2(mass.total)) * std::numbers::ln2_v<float>;
  switch (args.output_type) {
    case OutputType::kBf16:
      std::transform(values, values + width, static_cast<uint16_t*>(args.output) + query * width,
                     [](float value) { return FloatToBf16(value); });
      return;
    case OutputType::kF32:
      std::copy_n(values, width, static_cast<float*>(args.output) + query * width);
      return;
  }
}

}  // namespace

void StoreResult(const AttendArgs& args, const Split& split, int index, const float* values,
                 Mass mass) {
  if (split.partial == kUnsplit) return StoreOutput(args, split.query_begin + index, values, mass);
  float* end =
      std::copy_n(values, args.cache.layout.value_width, PartialAt(args, split.partial + index));
  end[0] = mass.largest;
  end[1] = mass.total;
}

void MergeQuery(const AttendArgs& args, const Merge& merge, int index) {
  const int width = args.cache.layout.value_width;
  const auto partial = [&](int64_t split) {
    return PartialAt(args, merge.partial_begin + split * merge.query_count + index);
  };
  Mass mass = {std::numeric_limits<float>::lowest(), 0};
  for (int split = 0; split < merge.split_count; ++split) {
    mass.largest = std::max(mass.largest, partial(split)[width]);
  }
  std::array<float, kMaxKeyWidth> sum = {};
  for (int split = 0; split < merge.split_count; ++split) {
    const float* values = partial(split);
    const float weight = std::exp2(values[width] - mass.largest) * values[width + 1];
    for (int c = 0; c < width; ++c) sum[c] += weight * values[c];
    mass.total += weight;
  }
  const float inverse = mass.total == 0 ? 0 : 1 / mass.total;
  for (float& value : sum) value *= inverse;
  StoreOutput(args, merge.query_begin + index, sum.data(), mass);
}

}  // namespace mla::cpu
