#include "mla/merge.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"
#include "kernels/rows/shapes.h"
#include "mla/client.h"

namespace mla {

absl::StatusOr<v1::DecodeResponse> MergeShards(std::span<const v1::DecodeResponse> shards) {
  constexpr float kNoRows = -std::numeric_limits<float>::infinity();
  if (shards.empty()) return absl::InvalidArgumentError("there are no shards, expected 1 or more");
  // For each query, the highest log-sum-exp so far, and sums that are weighted relative to it. The
  // two stay apart, since a huge peak would swallow the sum of the weights.
  std::vector<double> peaks;
  std::vector<double> weights;
  std::vector<double> sums;
  size_t width = kDefaultShape.value_width;
  for (size_t i = 0; i < shards.size(); ++i) {
    if (!shards[i].has_lse()) {
      return absl::InvalidArgumentError(absl::StrCat("shards[", i, "] has no lse: set return_lse"));
    }
    MLA_ASSIGN_OR_RETURN(const std::vector<float> shard_output, ToFloats(shards[i].output()));
    MLA_ASSIGN_OR_RETURN(const std::vector<float> shard_lse, ToFloats(shards[i].lse()));
    if (i == 0) {
      for (const RowShape shape : kRowShapes) {
        if (shard_output.size() == shard_lse.size() * shape.value_width) width = shape.value_width;
      }
      peaks.assign(shard_lse.size(), kNoRows);
      weights.assign(peaks.size(), 0);
      sums.assign(peaks.size() * width, 0);
    }
    if (shard_lse.size() != peaks.size() || shard_output.size() != sums.size()) {
      return absl::InvalidArgumentError(absl::StrCat(
          "shards[", i, "] has ", shard_output.size(), " outputs and ", shard_lse.size(),
          " log-sum-exps, expected ", sums.size(), " and ", peaks.size()));
    }
    for (size_t query = 0; query < peaks.size(); ++query) {
      if (shard_lse[query] == kNoRows) continue;
      const double peak = std::max<double>(shard_lse[query], peaks[query]);
      const double kept = std::exp(peaks[query] - peak);
      const double added = std::exp(shard_lse[query] - peak);
      for (size_t at = query * width; at < (query + 1) * width; ++at) {
        sums[at] = kept * sums[at] + added * shard_output[at];
      }
      weights[query] = kept * weights[query] + added;
      peaks[query] = peak;
    }
  }
  std::vector<float> output(sums.size());
  std::vector<float> lse(peaks.size(), kNoRows);
  for (size_t query = 0; query < peaks.size(); ++query) {
    if (weights[query] == 0) continue;
    lse[query] = static_cast<float>(peaks[query] + std::log(weights[query]));
    for (size_t at = query * width; at < (query + 1) * width; ++at) {
      output[at] = static_cast<float>(sums[at] / weights[query]);
    }
  }
  v1::DecodeResponse merged;
  *merged.mutable_output() = MakeTensor(output);
  *merged.mutable_lse() = MakeTensor(lse);
  return merged;
}

}  // namespace mla
