#include "client/cli/report.h"

#include "kernels/rows/format.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "absl/strings/str_format.h"
#include "kernels/rows/names.h"

namespace mla::cli {
namespace {

using Fields = nlohmann::ordered_json;

std::string Render(const Fields& fields, ReportStyle style) {
  if (style == ReportStyle::kJson) return fields.dump() + "\n";
  std::string text;
  for (const auto& field : fields.items()) {
    const std::string value = field.value().dump();  // Escapes control characters.
    absl::StrAppendFormat(&text, "%-24s%s\n", field.key(),
                          field.value().is_string() ? value.substr(1, value.size() - 2) : value);
  }
  return text;
}

std::string FormatName(v1::DType format) {
  for (const auto& [name, known] : KvFormatsByName()) {
    if (static_cast<int>(known) == format) return name;
  }
  return std::to_string(format);
}

std::vector<std::string> FeatureNames(const v1::GetInfoResponse& info) {
  std::vector<std::string> names;
  for (const int feature : info.features()) {
    names.emplace_back(v1::Feature_IsValid(feature) ? v1::Feature_Name(feature)
                                                    : std::to_string(feature));
  }
  return names;
}

std::string TransportName(Transport transport) {
  for (const auto& [name, known] : TransportsByName()) {
    if (known == transport) return name;
  }
  return "";
}

double Rounded(double value, int decimals) {
  const double factor = std::pow(10, decimals);
  return std::round(value * factor) / factor;
}

// By nearest rank: the least sample with `percent` of all samples at or below it.
double Percentile(const std::vector<float>& sorted, size_t percent) {
  return Rounded(sorted[(sorted.size() * percent + 99) / 100 - 1], 1);
}

}  // namespace

std::string InfoReport(const v1::GetInfoResponse& info, ReportStyle style) {
  const v1::Limits& limits = info.limits();
  return Render(
      {{"version", info.version()},
       {"instance_id", info.instance_id()},
       {"backend", info.backend()},
       {"device_name", info.device_name()},
       {"kernels", info.kernels()},
       {"fallback_reason", info.fallback_reason()},
       {"kv_format", FormatName(info.kv_format())},
       {"row_width", info.row_width() == 0 ? uint32_t{kRowValues} : info.row_width()},
       {"layers", info.layers()},
       {"index_layers", std::vector(info.index_layers().begin(), info.index_layers().end())},
       {"page_tokens", info.page_tokens()},
       {"total_pages", info.total_pages()},
       {"free_pages", info.free_pages()},
       {"cached_pages", info.cached_pages()},
       {"host_pages", info.host_pages()},
       {"held_host_pages", info.held_host_pages()},
       {"sequences", info.sequences()},
       {"draining", info.draining()},
       {"idle_lease_seconds", info.idle_lease_seconds()},
       {"batch_invariant", info.batch_invariant()},
       {"max_heads", limits.max_heads()},
       {"max_query_tokens", limits.max_query_tokens()},
       {"max_items", limits.max_items()},
       {"max_sequence_tokens", limits.max_sequence_tokens()},
       {"max_sequences", limits.max_sequences()},
       {"max_message_bytes", limits.max_message_bytes()},
       {"max_shared_bytes", limits.max_shared_bytes()},
       {"max_regions", limits.max_regions()},
       {"max_listed_rows", limits.max_listed_rows()},
       {"max_index_heads", limits.max_index_heads()},
       {"max_page_keys", limits.max_page_keys()},
       {"max_tree_tokens", limits.max_tree_tokens()},
       {"max_streams", limits.max_streams()},
       {"max_connections", limits.max_connections()},
       {"features", FeatureNames(info)}},
      style);
}

std::string DrainReport(bool draining, uint32_t sequences) {
  return Render({{"draining", draining}, {"sequences", sequences}}, ReportStyle::kText);
}

std::string SaveReport(const v1::SaveCacheResponse& save, ReportStyle style) {
  Fields fields = {{"sequences", save.sequences()},
                   {"pages_written", save.pages_written()},
                   {"bytes_written", save.bytes_written()}};
  if (style == ReportStyle::kJson) fields["error"] = save.error();
  return Render(fields, style);
}

std::string ListReport(const Client& client, const std::vector<v1::SequenceSummary>& sequences,
                       ReportStyle style) {
  const bool knows_own = client.Supports(v1::FEATURE_PAGE_KEYS);  // Or its 0 would mislead.
  if (style == ReportStyle::kJson) {
    Fields list = Fields::array();
    for (const v1::SequenceSummary& sequence : sequences) {
      list.push_back({{"sequence_id", sequence.sequence_id()},
                      {"length", sequence.length()},
                      {"pages", sequence.pages()},
                      {"own_pages", knows_own ? Fields(sequence.own_pages()) : Fields()},
                      {"idle_seconds", Rounded(sequence.idle_seconds(), 3)}});
    }
    return Render({{"sequences", std::move(list)}}, style);
  }
  std::string text = "  length    pages  idle_seconds  sequence_id  own_pages\n";
  for (const v1::SequenceSummary& sequence : sequences) {
    // Another caller chose the id, so nothing in it may reach the terminal as a control character.
    const std::string id = Fields(sequence.sequence_id()).dump(-1, ' ', /*ensure_ascii=*/true);
    absl::StrAppendFormat(&text, "%8d %8d %13.1f  %s  %s\n", sequence.length(), sequence.pages(),
                          sequence.idle_seconds(), id,
                          knows_own ? std::to_string(sequence.own_pages()) : "-");
  }
  return text;
}

std::string BenchReport(const BenchOptions& options, const BenchResult& result, ReportStyle style) {
  const Samples& samples = result.samples;
  const auto calls = static_cast<double>(samples.call_us.size());
  const double tokens = calls * options.batch * options.query_tokens;
  Fields fields = {{"backend", result.server.backend()},
                   {"device_name", result.server.device_name()},
                   {"kv_format", FormatName(result.server.kv_format())},
                   {"transport", TransportName(options.transport)},
                   {"callers", options.callers},
                   {"in_flight", options.in_flight},
                   {"connections", options.connections},
                   {"batch", options.batch},
                   {"kv_len", options.kv_len},
                   {"heads", options.heads},
                   {"query_tokens", options.query_tokens},
                   {"listed_rows", options.listed_rows},
                   {"top_k", options.top_k},
                   {"index_heads", options.top_k > 0 ? options.index_heads : 0},
                   {"total_calls", samples.call_us.size()},
                   {"seconds", Rounded(result.seconds, 6)},
                   {"checked_error", Rounded(result.error, 5)},
                   {"prefill_gb_per_second", Rounded(result.prefill_bytes_per_second / 1e9, 2)},
                   {"client_cpu_us_per_call", Rounded(result.cpu_seconds * 1e6 / calls, 1)},
                   {"server_p50_us", Percentile(samples.server_us, 50)},
                   {"queue_p50_us", Percentile(samples.queue_us, 50)},
                   {"copy_in_p50_us", Percentile(samples.copy_in_us, 50)},
                   {"kernel_p50_us", Percentile(samples.kernel_us, 50)},
                   {"copy_out_p50_us", Percentile(samples.copy_out_us, 50)},
                   {"p50_us", Percentile(samples.call_us, 50)},
                   {"p99_us", Percentile(samples.call_us, 99)},
                   {"max_us", Percentile(samples.call_us, 100)},
                   {"calls_per_second", Rounded(calls / result.seconds, 1)},
                   {"tokens_per_second", Rounded(tokens / result.seconds, 1)}};
  if (options.tokens > 0) {
    fields["layers"] = result.server.layers();
    fields["token_p50_us"] = Percentile(samples.token_us, 50);
    fields["token_p99_us"] = Percentile(samples.token_us, 99);
  }
  return Render(fields, style);
}

}  // namespace mla::cli
