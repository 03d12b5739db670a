#include "server/service/convert.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <random>
#include <string>

#include "absl/hash/hash.h"
#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"
#include "server/base/errors.h"
#include "server/cache/cache_layout.h"
#include "server/service/input_tensors.h"

namespace mla {
namespace {

constexpr int64_t kSummaryBytes = 768;  // The most that a listed sequence takes, parsed and not.

absl::Status CheckCount(absl::string_view field, int64_t value, absl::string_view limit_name,
                        int64_t limit) {
  if (value >= 1 && value <= limit) return absl::OkStatus();
  return InvalidRequest(field, " is ", value, ", expected 1 to ", limit, " (", limit_name, ")");
}

absl::Status CheckId(absl::string_view field, const std::string& id) {
  if (!id.empty() && id.size() <= kMaxSequenceIdBytes) return absl::OkStatus();
  return InvalidRequest(field, " has ", id.size(), " bytes, expected 1 to ", kMaxSequenceIdBytes);
}

absl::Status CheckLayer(int64_t layer, const BackendOptions& layout) {
  if (layer < layout.layers) return absl::OkStatus();
  return InvalidRequest("layer is ", layer, ", expected 0 to ", layout.layers - 1, " (layers is ",
                        layout.layers, ")");
}

// Its message starts with the name of one of the item's fields.
absl::Status CheckItem(const v1::DecodeItem& item) {
  MLA_RETURN_IF_ERROR(CheckId("sequence_id", item.sequence_id()));
  MLA_RETURN_IF_ERROR(
      CheckCount("query_tokens", item.query_tokens(), "max_query_tokens", kMaxQueryTokens));
  if (item.new_rows() > 0 && !item.has_position()) {
    return InvalidRequest("position is unset, but is required when new_rows is ", item.new_rows());
  }
  if (const uint32_t count = item.visible_rows_size(); count > 0 && count != item.query_tokens()) {
    return InvalidRequest("visible_rows has ", count, " entries, expected 0 or ",
                          item.query_tokens(), " (query_tokens)");
  }
  if (item.listed_rows() == 0) return absl::OkStatus();
  MLA_RETURN_IF_ERROR(
      CheckCount("listed_rows", item.listed_rows(), "max_listed_rows", kMaxListedRows));
  if (item.visible_rows_size() > 0) {
    return InvalidRequest("visible_rows has ", item.visible_rows_size(),
                          " entries, expected 0 when listed_rows is set");
  }
  return absl::OkStatus();
}

// Of a request with at most kMaxItems.
absl::Status CheckWrittenOnce(const v1::DecodeRequest& request) {
  // An open-addressed table of item numbers, at most a quarter full: a map would take four times as
  // long, on every call's path.
  std::array<int16_t, 4 * kMaxItems> table;
  const size_t size = 4 * std::bit_ceil<size_t>(request.items_size());
  std::fill_n(table.begin(), size, -1);
  for (int i = 0; i < request.items_size(); ++i) {
    const v1::DecodeItem& item = request.items(i);
    size_t bucket = absl::Hash<SequenceId>()(item.sequence_id()) & (size - 1);
    while (table[bucket] >= 0 && request.items(table[bucket]).sequence_id() != item.sequence_id()) {
      bucket = (bucket + 1) & (size - 1);
    }
    if (table[bucket] < 0) table[bucket] = static_cast<int16_t>(i);
    const int first = table[bucket];
    if (first != i && (item.new_rows() > 0 || request.items(first).new_rows() > 0)) {
      return InvalidRequest("items[", i, "].sequence_id ", Quoted(item.sequence_id()),
                            " is also in items[", first,
                            "], but a sequence that is written may appear only once");
    }
  }
  return absl::OkStatus();
}

template <typename Message>
absl::StatusOr<int64_t> ValidateId(const Message& request) {
  MLA_RETURN_IF_ERROR(CheckId("sequence_id", request.sequence_id()));
  return 0;
}

// Returns how many of a result's `bytes` the reply will carry: all, unless they go to `span`.
absl::StatusOr<int64_t> CheckOutput(const char* field, bool is_set, const v1::RegionSpan& span,
                                    int64_t bytes, CallTensors& tensors) {
  if (!is_set) return bytes;
  MLA_RETURN_IF_ERROR(tensors.AddOutput(field, span, bytes));
  return 0;
}

absl::StatusOr<OutputType> OutputTypeOf(const v1::DecodeRequest& request) {
  const v1::DType dtype = request.output_dtype();
  if (dtype == v1::DTYPE_UNSPECIFIED || dtype == v1::DTYPE_BF16) return OutputType::kBf16;
  if (dtype == v1::DTYPE_F32) return OutputType::kF32;
  return InvalidRequest("output_dtype is ", dtype, ", expected 1 (DTYPE_BF16) or 3 (DTYPE_F32)");
}

// Nothing for a read that is too large: the engine refuses it, after any OUT_OF_RANGE.
int64_t ReplyRows(const v1::ReadKvRequest& request, const BackendOptions& layout) {
  return request.count() <= MaxReadRows(layout.rows()) ? request.count() : 0;
}

int32_t PageSize(const v1::ListSequencesRequest& request) {
  return request.page_size() == 0 ? kMaxListedSequences : static_cast<int32_t>(request.page_size());
}

template <typename Response>
void Describe(const SequenceState& state, Response& response) {
  response.mutable_lengths()->Add(state.lengths.begin(), state.lengths.end());
  response.set_revision(state.revision);
}

}  // namespace

absl::StatusOr<int64_t> Validate(const v1::CreateSequenceRequest& request, const Conversion&) {
  return ValidateId(request);
}

absl::StatusOr<int64_t> Validate(const v1::GetSequenceRequest& request, const Conversion&) {
  return ValidateId(request);
}

absl::StatusOr<int64_t> Validate(const v1::AttachSequenceRequest& request, const Conversion&) {
  if (request.owner() == 0) return InvalidRequest("owner is 0, expected any other number");
  return ValidateId(request);
}

absl::StatusOr<int64_t> Validate(const v1::RenewLeasesRequest& request, const Conversion&) {
  if (request.sequence_ids_size() > kMaxItems) {
    return InvalidRequest("sequence_ids has ", request.sequence_ids_size(),
                          " entries, expected at most ", kMaxItems, " (max_items)");
  }
  for (int i = 0; i < request.sequence_ids_size(); ++i) {
    MLA_RETURN_IF_ERROR(CheckId(absl::StrCat("sequence_ids[", i, "]"), request.sequence_ids(i)));
  }
  return 0;
}

absl::StatusOr<int64_t> Validate(const v1::ForkSequenceRequest& request, const Conversion&) {
  MLA_RETURN_IF_ERROR(CheckId("parent_id", request.parent_id()));
  return ValidateId(request);
}

absl::StatusOr<int64_t> Validate(const v1::TruncateSequenceRequest& request, const Conversion&) {
  return ValidateId(request);
}

absl::StatusOr<int64_t> Validate(const v1::ReleaseSequenceRequest& request, const Conversion&) {
  return ValidateId(request);
}

absl::StatusOr<int64_t> Validate(const v1::ReservePagesRequest& request, const Conversion&) {
  if (request.tokens() > kMaxSequenceTokens) {
    return InvalidRequest("tokens is ", request.tokens(), ", expected 0 to ", kMaxSequenceTokens,
                          " (max_sequence_tokens)");
  }
  return ValidateId(request);
}

absl::StatusOr<int64_t> Validate(const v1::ListSequencesRequest& request, const Conversion&) {
  if (request.page_size() > kMaxListedSequences) {
    return InvalidRequest("page_size is ", request.page_size(), ", expected 0 to ",
                          kMaxListedSequences);
  }
  if (!request.page_token().empty())
    MLA_RETURN_IF_ERROR(CheckId("page_token", request.page_token()));
  if (!request.prefix().empty()) MLA_RETURN_IF_ERROR(CheckId("prefix", request.prefix()));
  return PageSize(request) * kSummaryBytes;
}

absl::StatusOr<int64_t> Validate(const v1::DrainRequest&, const Conversion&) { return 0; }

absl::StatusOr<int64_t> Validate(const v1::WriteKvRequest& request, const Conversion& call) {
  MLA_RETURN_IF_ERROR(CheckId("sequence_id", request.sequence_id()));
  MLA_RETURN_IF_ERROR(CheckLayer(request.layer(), call.layout));
  MLA_ASSIGN_OR_RETURN(const InputTensor rows, call.tensors.AddInput("rows", request.rows()));
  return CheckRows("rows", rows, WholeRows(rows), call.layout.rows());
}

absl::StatusOr<int64_t> Validate(const v1::ReadKvRequest& request, const Conversion& call) {
  MLA_RETURN_IF_ERROR(CheckId("sequence_id", request.sequence_id()));
  MLA_RETURN_IF_ERROR(CheckLayer(request.layer(), call.layout));
  const RowLayout stored = call.layout.rows();
  const int64_t rows = ReplyRows(request, call.layout);
  if (rows != request.count()) return 0;
  MLA_ASSIGN_OR_RETURN(const int64_t data_bytes,
                       CheckOutput("data_to", request.has_data_to(), request.data_to(),
                                   rows * stored.data_bytes(), call.tensors));
  MLA_ASSIGN_OR_RETURN(const int64_t scale_bytes,
                       CheckOutput("scales_to", request.has_scales_to(), request.scales_to(),
                                   rows * stored.scale_bytes(), call.tensors));
  return data_bytes + scale_bytes;
}

absl::StatusOr<int64_t> Validate(const v1::DecodeRequest& request, const Conversion& call) {
  MLA_RETURN_IF_ERROR(CheckLayer(request.layer(), call.layout));
  MLA_RETURN_IF_ERROR(CheckCount("heads", request.heads(), "max_heads", kMaxHeads));
  if (!std::isfinite(request.softmax_scale()) || request.softmax_scale() <= 0) {
    return InvalidRequest("softmax_scale is ", request.softmax_scale(),
                          ", expected finite and above 0");
  }
  if (!v1::Precision_IsValid(request.precision())) {
    return InvalidRequest("precision is ", request.precision(), ", expected 0 to ",
                          v1::Precision_MAX);
  }
  MLA_ASSIGN_OR_RETURN(const OutputType output_type, OutputTypeOf(request));
  MLA_RETURN_IF_ERROR(CheckItemCount(request.items_size()));
  int64_t queries = 0;
  int64_t new_rows = 0;
  for (int i = 0; i < request.items_size(); ++i) {
    const v1::DecodeItem& item = request.items(i);
    if (const absl::Status status = CheckItem(item); !status.ok()) {
      return InvalidRequest("items[", i, "].", status.message());
    }
    queries += item.query_tokens() * request.heads();
    new_rows += item.new_rows();
  }
  MLA_RETURN_IF_ERROR(CheckWrittenOnce(request));
  const int64_t all_outputs = queries * call.layout.rows().output_bytes(output_type);
  const int64_t all_lse = request.return_lse() ? queries * 4 : 0;
  const int64_t reply_bytes = all_outputs + all_lse;
  if (reply_bytes > kMaxReplyTensorBytes) {
    return InvalidRequest("heads times the sum of query_tokens is ", queries, ", whose results of ",
                          reply_bytes, " bytes and their framing do not fit in max_message_bytes, ",
                          kMaxMessageBytes);
  }
  MLA_ASSIGN_OR_RETURN(const InputTensor query, call.tensors.AddInput("query", request.query()));
  MLA_ASSIGN_OR_RETURN(const int64_t query_bytes, CheckQuery("query", query, queries));
  MLA_ASSIGN_OR_RETURN(const InputTensor rows,
                       call.tensors.AddInput("new_rows", request.new_rows()));
  MLA_ASSIGN_OR_RETURN(const int64_t row_bytes,
                       CheckRows("new_rows", rows, new_rows, call.layout.rows()));
  MLA_ASSIGN_OR_RETURN(const InputTensor listed,
                       call.tensors.AddInput("listed_rows", request.listed_rows()));
  MLA_ASSIGN_OR_RETURN(const int64_t listed_bytes, CheckListedRows(request, listed));
  if (request.has_lse_to() && !request.return_lse()) {
    return InvalidRequest("lse_to is set, but return_lse is false");
  }
  MLA_ASSIGN_OR_RETURN(const int64_t output_bytes,
                       CheckOutput("output_to", request.has_output_to(), request.output_to(),
                                   all_outputs, call.tensors));
  MLA_ASSIGN_OR_RETURN(
      const int64_t lse_bytes,
      CheckOutput("lse_to", request.has_lse_to(), request.lse_to(), all_lse, call.tensors));
  return output_bytes + lse_bytes + query_bytes + row_bytes + listed_bytes;
}

Operation ToOperation(const v1::CreateSequenceRequest& request, const Conversion&,
                      v1::CreateSequenceResponse&) {
  return CreateOp{request.sequence_id(), Owner{request.owner()}};
}

Operation ToOperation(const v1::GetSequenceRequest& request, const Conversion&,
                      v1::GetSequenceResponse& response) {
  const auto describe = [&response](const SequenceState& state) {
    Describe(state, response);
    response.set_owner(static_cast<uint64_t>(state.owner));
  };
  return GetOp{request.sequence_id(), describe};
}

Operation ToOperation(const v1::AttachSequenceRequest& request, const Conversion&,
                      v1::AttachSequenceResponse& response) {
  return AttachOp{request.sequence_id(), Owner{request.owner()}, Owner{request.previous_owner()},
                  [&response](const SequenceState& state) { Describe(state, response); }};
}

Operation ToOperation(const v1::ForkSequenceRequest& request, const Conversion&,
                      v1::ForkSequenceResponse&) {
  ForkOp op = {.parent_id = request.parent_id(),
               .id = request.sequence_id(),
               .owner = Owner{request.owner()},
               .parent_owner = Owner{request.parent_owner()}};
  if (request.has_length()) op.length = request.length();
  return op;
}

Operation ToOperation(const v1::TruncateSequenceRequest& request, const Conversion&,
                      v1::TruncateSequenceResponse&) {
  return TruncateOp{request.sequence_id(), request.length(), request.revision(),
                    Owner{request.owner()}};
}

Operation ToOperation(const v1::ReleaseSequenceRequest& request, const Conversion&,
                      v1::ReleaseSequenceResponse&) {
  return ReleaseOp{request.sequence_id(), Owner{request.owner()}};
}

Operation ToOperation(const v1::ReservePagesRequest& request, const Conversion&,
                      v1::ReservePagesResponse&) {
  return ReserveOp{request.sequence_id(), request.tokens(), Owner{request.owner()}};
}

// The token is the last id of the page.
Operation ToOperation(const v1::ListSequencesRequest& request, const Conversion&,
                      v1::ListSequencesResponse& response) {
  const auto add = [&response](const SequenceSummary& sequence, bool more) {
    v1::SequenceSummary& summary = *response.add_sequences();
    summary.set_sequence_id(std::string(sequence.id));
    summary.set_length(sequence.length);
    summary.set_pages(sequence.pages);
    summary.set_idle_seconds(Seconds(sequence.idle));
    if (more) response.set_next_page_token(summary.sequence_id());
  };
  return ListOp{request.prefix(), request.page_token(), PageSize(request), add};
}

Operation ToOperation(const v1::DrainRequest& request, const Conversion&,
                      v1::DrainResponse& response) {
  return DrainOp{!request.resume(), [&response](int32_t left) { response.set_sequences(left); }};
}

Operation ToOperation(const v1::WriteKvRequest& request, const Conversion& call,
                      v1::WriteKvResponse& response) {
  const InputTensor rows = call.tensors.Input(request.rows());
  const NewRows write = {request.position(), WholeRows(rows), request.revision(),
                         RowsFor(call.layout.rows(), rows, call.tensors)};
  response.set_length(write.position + write.count);
  return WriteOp{request.sequence_id(), static_cast<int32_t>(request.layer()), write,
                 Owner{request.owner()}};
}

Operation ToOperation(const v1::ReadKvRequest& request, const Conversion& call,
                      v1::ReadKvResponse& response) {
  v1::Tensor& tensor = *response.mutable_rows();
  const RowLayout stored = call.layout.rows();
  tensor.set_dtype(static_cast<v1::DType>(stored.format));
  const int64_t rows = ReplyRows(request, call.layout);
  return ReadOp{
      .id = request.sequence_id(),
      .layer = static_cast<int32_t>(request.layer()),
      .position = request.position(),
      .count = request.count(),
      .data = call.tensors.OutputData(request.data_to(), rows * stored.data_bytes(), tensor),
      .scales = call.tensors.OutputScales(request.scales_to(), rows * stored.scale_bytes(), tensor),
      .owner = Owner{request.owner()}};
}

Operation ToOperation(const v1::DecodeRequest& request, const Conversion& call,
                      v1::DecodeResponse& response) {
  DecodeOp op = {.layer = static_cast<int32_t>(request.layer()),
                 .heads = static_cast<int32_t>(request.heads()),
                 .softmax_scale = request.softmax_scale(),
                 .precision = static_cast<Precision>(request.precision()),
                 .query = QueriesFor(request.query(), call.tensors),
                 .output_type = *OutputTypeOf(request)};
  op.items.reserve(request.items_size());
  TensorView rows =
      RowsFor(call.layout.rows(), call.tensors.Input(request.new_rows()), call.tensors);
  if (request.has_listed_rows()) CopyListedRows(request, call.tensors);
  std::span<const ListedRows> listed = call.tensors.listed_rows();
  int64_t queries = 0;
  for (const v1::DecodeItem& item : request.items()) {
    op.items.push_back(
        {.id = item.sequence_id(),
         .query_tokens = static_cast<int32_t>(item.query_tokens()),
         .write = {item.position(), item.new_rows(), item.revision(), rows},
         .visible_rows = {item.visible_rows().data(),
                          static_cast<size_t>(item.visible_rows_size())},
         .listed_rows = listed.first(item.listed_rows() > 0 ? item.query_tokens() : 0),
         .owner = Owner{item.owner()}});
    listed = listed.subspan(op.items.back().listed_rows.size());
    rows = rows.From(item.new_rows());
    queries += item.query_tokens() * request.heads();
  }
  response.mutable_output()->set_dtype(static_cast<v1::DType>(ToDType(op.output_type)));
  op.output = call.tensors.OutputData(request.output_to(),
                                      queries * call.layout.rows().output_bytes(op.output_type),
                                      *response.mutable_output());
  if (request.return_lse()) {
    response.mutable_lse()->set_dtype(v1::DTYPE_F32);
    op.lse = call.tensors.OutputInMessage(request.lse_to(), queries * 4, *response.mutable_lse());
  }
  return op;
}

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
  info.set_layers(layout.layers);
  info.set_page_tokens(layout.page_tokens);
  info.set_total_pages(layout.pages);
  for (const v1::Feature feature : {v1::FEATURE_OWNERS, v1::FEATURE_RENEW_LEASES,
                                    v1::FEATURE_F32_OUTPUT, v1::FEATURE_PRECISION_BF16}) {
    info.add_features(feature);
  }
  v1::Limits& limits = *info.mutable_limits();
  limits.set_max_heads(kMaxHeads);
  limits.set_max_query_tokens(kMaxQueryTokens);
  limits.set_max_items(kMaxItems);
  limits.set_max_sequence_tokens(kMaxSequenceTokens);
  limits.set_max_sequences(kMaxSequences);
  limits.set_max_message_bytes(kMaxMessageBytes);
  limits.set_max_listed_rows(kMaxListedRows);
  return info;
}

}  // namespace mla
