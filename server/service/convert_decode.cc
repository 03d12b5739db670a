// The Decode call.
#include <cmath>
#include <limits>
#include <utility>

#include "server/service/checks.h"
#include "server/service/convert_index.h"
#include "server/service/input_tensors.h"

namespace mla {
namespace {

bool IsChain(const v1::DecodeItem& item) {
  for (int i = 0; i < item.parents_size(); ++i) {
    if (item.parents(i) != i - 1) return false;
  }
  return true;
}

absl::Status CheckTree(const v1::DecodeItem& item) {
  const int tokens = item.parents_size();
  if (tokens > kMaxTreeTokens || std::cmp_less(tokens, item.query_tokens())) {
    return InvalidRequest("parents has ", tokens, " entries, expected 0, or from ",
                          item.query_tokens(), " (query_tokens) to ", kMaxTreeTokens,
                          " (max_tree_tokens)");
  }
  if (item.visible_rows_size() > 0 || item.listed_rows() > 0) {
    return InvalidRequest("parents is set, expected neither visible_rows nor listed_rows with it");
  }
  for (int i = 0; i < tokens; ++i) {
    if (item.parents(i) >= -1 && item.parents(i) < i) continue;
    return InvalidRequest("parents[", i, "] is ", item.parents(i), ", expected -1 to ", i - 1);
  }
  return absl::OkStatus();
}

// Bit i of a token's mask stands for the token i places before it.
DraftTree TreeOf(const v1::DecodeItem& item) {
  DraftTree tree = {.tokens = item.parents_size()};
  if (IsChain(item)) return tree;
  std::array<uint64_t, kMaxTreeTokens> seen;
  for (int token = 0; token < tree.tokens; ++token) {
    const int parent = item.parents(token);
    seen[token] = 1 | (parent < 0 ? 0 : seen[parent] << (token - parent));
    if (std::cmp_less_equal(tree.tokens - token, item.query_tokens())) {
      tree.hidden.push_back(~seen[token] & (UINT64_MAX >> (63 - token)));
    }
  }
  return tree;
}

absl::Status CheckDecodeItem(const v1::DecodeItem& item) {
  MLA_RETURN_IF_ERROR(CheckId("sequence_id", item.sequence_id()));
  MLA_RETURN_IF_ERROR(
      CheckCount("query_tokens", item.query_tokens(), "max_query_tokens", kMaxItemTokens));
  if (item.new_rows() > 0 && !item.has_position()) {
    return InvalidRequest("position is unset, but is required when new_rows is ", item.new_rows());
  }
  if (const uint32_t count = item.visible_rows_size(); count > 0 && count != item.query_tokens()) {
    return InvalidRequest("visible_rows has ", count, " entries, expected 0 or ",
                          item.query_tokens(), " (query_tokens)");
  }
  if (item.wait_for_length() > kMaxSequenceTokens) {
    return InvalidRequest("wait_for_length is ", item.wait_for_length(), ", expected 0 to ",
                          kMaxSequenceTokens, " (max_sequence_tokens)");
  }
  if (item.parents_size() > 0) return CheckTree(item);
  if (item.listed_rows() == 0) return absl::OkStatus();
  MLA_RETURN_IF_ERROR(
      CheckCount("listed_rows", item.listed_rows(), "max_listed_rows", kMaxListedRows));
  if (item.visible_rows_size() > 0) {
    return InvalidRequest("visible_rows has ", item.visible_rows_size(),
                          " entries, expected 0 when listed_rows is set");
  }
  return absl::OkStatus();
}

absl::StatusOr<OutputType> OutputTypeOf(const v1::DecodeRequest& request) {
  const v1::DType dtype = request.output_dtype();
  if (dtype == v1::DTYPE_UNSPECIFIED || dtype == v1::DTYPE_BF16) return OutputType::kBf16;
  if (dtype == v1::DTYPE_F32) return OutputType::kF32;
  return InvalidRequest("output_dtype is ", dtype, ", expected 1 (DTYPE_BF16) or 3 (DTYPE_F32)");
}

// Plus infinity would make a log-sum-exp that no merge can weigh.
absl::Status CheckSinks(const v1::DecodeRequest& request) {
  const int count = request.sinks_size();
  if (count > 0 && std::cmp_not_equal(count, request.heads())) {
    return InvalidRequest("sinks has ", count, " entries, expected 0 or ", request.heads(),
                          " (heads)");
  }
  for (int i = 0; i < count; ++i) {
    if (request.sinks(i) < std::numeric_limits<float>::infinity()) continue;
    return InvalidRequest("sinks[", i, "] is ", request.sinks(i),
                          ", expected finite or minus infinity");
  }
  return absl::OkStatus();
}

// A reader's call waits outside its sequences' order, so it may change nothing.
absl::Status CheckWaiting(const v1::DecodeRequest& request, bool has_readers, int64_t new_rows) {
  if (!(request.max_wait_seconds() >= 0)) {
    return InvalidRequest("max_wait_seconds is ", request.max_wait_seconds(),
                          ", expected 0 or more");
  }
  if (!has_readers || new_rows == 0) return absl::OkStatus();
  return InvalidRequest("the sum of new_rows is ", new_rows,
                        ", expected 0 when an item has wait_for_length");
}

Clock::duration MaxWaitOf(const v1::DecodeRequest& request) {
  const std::chrono::duration<double> wait(request.max_wait_seconds());
  if (wait.count() == 0 || wait > std::chrono::years(1)) return Clock::duration::max();
  return std::chrono::duration_cast<Clock::duration>(wait);
}

}  // namespace

absl::StatusOr<int64_t> Validate(const v1::DecodeRequest& request, const Conversion& call) {
  MLA_RETURN_IF_ERROR(CheckRowWidth(request.row_width(), call.layout));
  MLA_RETURN_IF_ERROR(CheckLayer("layer", request.layer(), call.layout));
  MLA_RETURN_IF_ERROR(CheckCount("heads", request.heads(), "max_heads", kMaxHeads));
  if (!std::isfinite(request.softmax_scale()) || request.softmax_scale() <= 0) {
    return InvalidRequest("softmax_scale is ", request.softmax_scale(),
                          ", expected finite and above 0");
  }
  if (!v1::Precision_IsValid(request.precision())) {
    return InvalidRequest("precision is ", request.precision(), ", expected 0 to ",
                          v1::Precision_MAX);
  }
  MLA_RETURN_IF_ERROR(CheckSinks(request));
  MLA_ASSIGN_OR_RETURN(const OutputType output_type, OutputTypeOf(request));
  int64_t queries = 0;
  int64_t new_rows = 0;
  bool has_readers = false;
  MLA_RETURN_IF_ERROR(CheckItems(request, [&](const v1::DecodeItem& item) {
    queries += int64_t{item.query_tokens()} * request.heads();
    new_rows += item.new_rows();
    has_readers |= item.has_wait_for_length();
    return CheckDecodeItem(item);
  }));
  MLA_RETURN_IF_ERROR(CheckWaiting(request, has_readers, new_rows));
  MLA_RETURN_IF_ERROR(CheckNamedOnce(
      request, "written", [](const v1::DecodeItem& item) { return item.new_rows() > 0; }));
  const int64_t all_outputs = queries * call.layout.rows().output_bytes(output_type);
  const int64_t all_lse = request.return_lse() ? queries * 4 : 0;
  int64_t index_bytes = 0;
  int64_t all_chosen = 0;
  if (request.has_index()) {
    MLA_ASSIGN_OR_RETURN(index_bytes, CheckIndex(request, queries / request.heads(), call));
    all_chosen = ChosenRowsBytes(request.index(), queries / request.heads());
  }
  const int64_t reply_bytes =
      all_outputs + all_lse + (all_chosen > 0 ? all_chosen + kTensorFramingBytes : 0);
  if (reply_bytes > kMaxReplyTensorBytes) {
    return InvalidRequest("heads times the sum of query_tokens is ", queries, ", whose results of ",
                          reply_bytes, " bytes and their framing do not fit in max_message_bytes, ",
                          kMaxMessageBytes);
  }
  MLA_ASSIGN_OR_RETURN(const InputTensor query, call.tensors.AddInput("query", request.query()));
  MLA_ASSIGN_OR_RETURN(const int64_t query_bytes,
                       CheckQuery("query", query, queries, call.layout.shape));
  MLA_ASSIGN_OR_RETURN(const InputTensor rows,
                       call.tensors.AddInput("new_rows", request.new_rows()));
  MLA_ASSIGN_OR_RETURN(const int64_t row_bytes,
                       CheckRows("new_rows", rows, new_rows, call.layout.rows()));
  const bool keyed = call.layout.HasKeys(static_cast<int32_t>(request.layer()));
  MLA_RETURN_IF_ERROR(AddKeys("new_index_keys", request.has_new_index_keys(),
                              request.new_index_keys(), keyed ? new_rows : 0, call.tensors));
  InputTensor listed;
  if (request.has_listed_rows()) {
    MLA_ASSIGN_OR_RETURN(listed, call.tensors.AddInput("listed_rows", request.listed_rows()));
  }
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
  MLA_ASSIGN_OR_RETURN(const int64_t chosen_bytes,
                       CheckOutput("index.rows_to", request.index().has_rows_to(),
                                   request.index().rows_to(), all_chosen, call.tensors));
  return output_bytes + lse_bytes + query_bytes + row_bytes + listed_bytes + index_bytes +
         chosen_bytes;
}

Operation ToOperation(const v1::DecodeRequest& request, const Conversion& call,
                      v1::DecodeResponse& response) {
  DecodeOp op = {.layer = static_cast<int32_t>(request.layer()),
                 .heads = static_cast<int32_t>(request.heads()),
                 .softmax_scale = request.softmax_scale(),
                 .precision = static_cast<Precision>(request.precision()),
                 .query = QueriesFor(call.layout.shape, request.query(), call.tensors),
                 .output_type = *OutputTypeOf(request),
                 .sinks = request.sinks().empty() ? nullptr : request.sinks().data()};
  op.items.reserve(request.items_size());
  const TensorView rows =
      RowsFor(call.layout.rows(), call.tensors.Input(request.new_rows()), call.tensors);
  if (request.has_listed_rows()) CopyListedRows(request, call.tensors);
  std::span<const ListedRows> listed = call.tensors.listed_rows();
  int64_t queries = 0;
  int64_t written = 0;
  for (const v1::DecodeItem& item : request.items()) {
    // Field by field, since copying a whole item costs as much again.
    DecodeOp::Item& added = op.items.emplace_back();
    added.id = item.sequence_id();
    added.query_tokens = static_cast<int32_t>(item.query_tokens());
    added.owner = Owner{item.owner()};
    if (item.new_rows() > 0) {
      added.write.position = item.position();
      added.write.count = item.new_rows();
      added.write.revision = item.revision();
      added.write.rows = rows.From(std::exchange(written, written + item.new_rows()));
      added.write.epoch = item.epoch();
    }
    if (item.visible_rows_size() > 0) added.visible_rows = SpanOf(item.visible_rows());
    if (item.listed_rows() > 0) {
      added.listed_rows = listed.first(item.query_tokens());
      listed = listed.subspan(item.query_tokens());
    }
    if (item.parents_size() > 0) added.tree = &call.tensors.trees().emplace_front(TreeOf(item));
    if (item.has_wait_for_length()) {
      added.awaited = {static_cast<int32_t>(item.wait_for_length()), item.epoch()};
      op.max_wait = MaxWaitOf(request);
    }
    queries += item.query_tokens() * request.heads();
  }
  if (request.has_new_index_keys()) op.new_keys = KeysFor(request.new_index_keys(), call.tensors);
  if (request.has_index())
    op.indexer = IndexerFor(request.index(), queries / op.heads, call.tensors, response);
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

}  // namespace mla
