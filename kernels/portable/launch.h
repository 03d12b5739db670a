// Queues portable kernels on a device.
#pragma once

#include "kernels/base/status_macros.h"
#include "kernels/device.h"
#include "kernels/portable/catalog.h"

namespace mla::portable {

template <typename Args>
absl::Status Launch(Device& device, Stream stream, int32_t blocks, const Args& args) {
  return device.RunPortable(stream, IdOf(args), blocks, &args);
}

// For a kernel that gives each block kBlockQueries queries.
template <typename Args>
absl::Status LaunchOverQueries(Device& device, Stream stream, const Args& args) {
  return Launch(device, stream, DivideUp(args.queries, kBlockQueries), args);
}

// So many blocks score index keys on a GPU that a long token among short ones still fills it, and
// yet those that find no rows take little time. A guess.
inline constexpr int32_t kGpuScoreBlocks = 8192;

// Device::ChooseRows, for a backend whose `score` queues about `blocks` blocks of a ScoreArgs.
template <typename Score>
absl::Status ChooseRows(Device& device, Stream stream, const ChooseRowsArgs& args, int32_t blocks,
                        const Score& score) {
  if (args.tokens == 0) return absl::OkStatus();
  if (args.max_visible > args.top_k) MLA_RETURN_IF_ERROR(score(ScoreArgs::For(args, blocks)));
  const int32_t parts = KeepBest::PartsFor(args);
  if (parts > 1) {
    MLA_RETURN_IF_ERROR(
        Launch(device, stream, args.tokens * parts, KeepBest::Args{args, parts, /*heats=*/true}));
  }
  return Launch(device, stream, args.tokens, KeepBest::Args{args, parts, /*heats=*/false});
}

// Makes `attend` write float32 to `room`, and returns the launch that then gives its packed output
// and its log-sum-exps a share of `sinks`. `room` may be the output itself, if that is float32.
inline JoinResults::Args JoinAfter(AttendArgs& attend, int32_t queries, void* room,
                                   const float* sinks, int32_t sink_count) {
  const RowShape shape = attend.cache.layout.shape();
  const int64_t bytes = shape.output_bytes(attend.output_type);
  const JoinResults::Args join = {
      .output = static_cast<const Values*>(room),
      .lse = attend.lse,
      .sinks = sinks,
      .to = {static_cast<uint8_t*>(attend.output), attend.heads * bytes, bytes},
      .to_lse = attend.lse,
      .queries = queries,
      .heads = attend.heads,
      .runs = shape.value_width / kRunValues,
      .sink_count = sink_count,
      .output_type = attend.output_type};
  attend.output = room;
  attend.output_type = OutputType::kF32;
  return join;
}

}  // namespace mla::portable
