#include "server/service/convert.h"

#include <random>

#include "absl/strings/str_cat.h"
#include "server/service/checks.h"

namespace mla {

absl::Status CheckItemCount(int64_t items) {
  return CheckCount("the number of items", items, "max_items", kMaxItems);
}

void DescribeTimes(const Request& work, Clock::duration since_arrival, v1::CallTimes& times) {
  times.set_queue_seconds(Seconds(work.queue_wait.value_or(Clock::duration::zero())));
  times.set_copy_in_seconds(work.times.copy_in_seconds);
  times.set_kernel_seconds(work.times.kernel_seconds);
  times.set_copy_out_seconds(work.times.copy_out_seconds);
  times.set_server_seconds(Seconds(since_arrival));
}

v1::GetInfoResponse DescribeServer(const DeviceInfo& device, const BackendOptions& layout) {
  v1::GetInfoResponse info;
  info.set_version(MLA_VERSION);
  std::random_device random;
  for (int i = 0; i < 4; ++i) {
    absl::StrAppend(info.mutable_instance_id(), absl::Hex(random(), absl::kZeroPad8));
  }
  info.set_backend(device.backend);
  info.set_device_name(device.device_name);
  info.set_kernels(device.kernels);
  info.set_fallback_reason(device.fallback_reason);
  info.set_kv_format(static_cast<v1::DType>(layout.format));
  info.set_row_width(layout.shape.key_width);
  info.set_value_width(layout.shape.value_width);
  info.set_layers(layout.layers);
  info.set_page_tokens(layout.page_tokens);
  info.set_total_pages(layout.pages);
  info.mutable_index_layers()->Add(layout.index_layers.begin(), layout.index_layers.end());
  info.set_host_pages(layout.host_pages);
  info.set_batch_invariant(layout.plan_mode == PlanMode::kBatchInvariant);
  for (const v1::Feature feature :
       {v1::FEATURE_OWNERS, v1::FEATURE_RENEW_LEASES, v1::FEATURE_F32_OUTPUT,
        v1::FEATURE_PRECISION_BF16, v1::FEATURE_BATCH_CALLS, v1::FEATURE_KEEP_PATHS,
        v1::FEATURE_READERS, v1::FEATURE_SINKS, v1::FEATURE_ROW_WIDTHS, v1::FEATURE_PAGE_KEYS,
        v1::FEATURE_FETCH_SEQUENCES, v1::FEATURE_INDEXER, v1::FEATURE_DRAFT_TREES}) {
    info.add_features(feature);
  }
  v1::Limits& limits = *info.mutable_limits();
  limits.set_max_heads(kMaxHeads);
  limits.set_max_query_tokens(kMaxItemTokens);
  limits.set_max_tree_tokens(kMaxTreeTokens);
  limits.set_max_items(kMaxItems);
  limits.set_max_sequence_tokens(kMaxSequenceTokens);
  limits.set_max_sequences(kMaxSequences);
  limits.set_max_message_bytes(kMaxMessageBytes);
  limits.set_max_listed_rows(kMaxListedRows);
  limits.set_max_index_heads(kMaxIndexHeads);
  limits.set_max_page_keys(kMaxPageKeys);
  return info;
}

}  // namespace mla
