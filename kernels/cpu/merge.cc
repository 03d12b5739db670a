#include "kernels/cpu/merge.h"

#include "kernels/cpu/results.h"

namespace mla::cpu {
namespace {

template <int kWidth>
void MergeColumns(const AttendArgs& args, const Merge& merge, int index) {
  const auto partial = [&](int64_t split) -> const Result<kWidth>& {
    return PartialAt<kWidth>(args, merge.partial_begin + split * merge.query_count + index);
  };
  Result<kWidth> sum = {.largest = std::numeric_limits<float>::lowest()};
  for (int split = 0; split < merge.split_count; ++split) {
    sum.largest = std::max(sum.largest, partial(split).largest);
  }
  for (int split = 0; split < merge.split_count; ++split) {
    const Result<kWidth>& part = partial(split);
    const float weight = std::exp2(part.largest - sum.largest) * part.total;
    for (int c = 0; c < kWidth; ++c) sum.values[c] += weight * part.values[c];
    sum.total += weight;
  }
  const float inverse = sum.total == 0 ? 0 : 1 / sum.total;
  for (float& value : sum.values) value *= inverse;
  StoreOutput(args, merge.query_begin + index, sum);
}

}  // namespace

void MergeQuery(const AttendArgs& args, const Merge& merge, int index) {
  WithShape(args.cache.layout,
            [&]<RowShape kShape>() { MergeColumns<kShape.value_width>(args, merge, index); });
}

}  // namespace mla::cpu
