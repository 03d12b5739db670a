#include "mla/merge.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"
#include "kernels/rows/format.h"
#include "mla/client.h"

namespace mla {

absl::StatusOr<v1::DecodeResponse> MergeShards(std::span<const v1::DecodeResponse> shards) {
  constexpr float kNoRows = -std::numeric_limits<float>::infinity();
  if (shards.empty()) return absl::InvalidArgumentError("there are no shards, expected 1 or more");
  std::vector<float> output;
  std::vector<float> lse;
  for (size_t i = 0; i < shards.size(); ++i) {
    if (!shards[i].has_lse()) {
      return absl::InvalidArgumentError(absl::StrCat("shards[", i, "] has no lse: set return_lse"));
    }
    MLA_ASSIGN_OR_RETURN(const std::vector<float> shard_output, ToFloats(shards[i].output()));
    MLA_ASSIGN_OR_RETURN(const std::vector<float> shard_lse, ToFloats(shards[i].lse()));
    if (i == 0) {
      lse.assign(shard_lse.size(), kNoRows);
      output.assign(lse.size() * kLatentValues, 0);
    }
    if (shard_lse.size() != lse.size() || shard_output.size() != output.size()) {
      return absl::InvalidArgumentError(absl::StrCat(
          "shards[", i, "] has ", shard_output.size(), " outputs and ", shard_lse.size(),
          " log-sum-exps, expected ", output.size(), " and ", lse.size()));
    }
    for (size_t query = 0; query < lse.size(); ++query) {
      if (shard_lse[query] == kNoRows) continue;
      const double peak = std::max(shard_lse[query], lse[query]);
      const double so_far = std::exp(lse[query] - peak);
      const double added = std::exp(shard_lse[query] - peak);
      const double share = added / (so_far + added);
      for (size_t at = query * kLatentValues; at < (query + 1) * kLatentValues; ++at) {
        output[at] = static_cast<float>((1 - share) * output[at] + share * shard_output[at]);
      }
      lse[query] = static_cast<float>(peak + std::log(so_far + added));
    }
  }
  v1::DecodeResponse merged;
  *merged.mutable_output() = MakeTensor(output);
  *merged.mutable_lse() = MakeTensor(lse);
  return merged;
}

}  // namespace mla
