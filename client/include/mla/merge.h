// Attention over the union of disjoint sets of rows, from the attention over each.
#pragma once

#include <span>

#include "absl/status/statusor.h"
#include "mla/v1/decode.pb.h"

namespace mla {

// `shards` answer the same queries, with return_lse. Ask for them with output_dtype F32: where
// their values cancel, the rounding of bf16 outputs is large beside the result.
//
// A log-sum-exp counts its call's sinks, so give those to exactly one shard.
//
// The result's output and lse are F32, and can be merged again. A shard that saw no row counts for
// nothing; if none saw any, the result is zeros and minus infinity.
absl::StatusOr<v1::DecodeResponse> MergeShards(std::span<const v1::DecodeResponse> shards);

}  // namespace mla
