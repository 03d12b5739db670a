// The calls that write, read and move rows.
#include <bitset>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "server/service/checks.h"
#include "server/service/input_tensors.h"

namespace mla {
namespace {

template <typename Message>
absl::Status CheckLayers(const Message& request, const BackendOptions& layout) {
  MLA_RETURN_IF_ERROR(
      CheckCount("the number of layers", request.layers_size(), "layers", layout.layers));
  std::bitset<kMaxLayers> seen;
  for (int i = 0; i < request.layers_size(); ++i) {
    const uint32_t layer = request.layers(i);
    MLA_RETURN_IF_ERROR(CheckLayer(absl::StrCat("layers[", i, "]"), layer, layout));
    if (seen[layer]) {
      return InvalidRequest("layers[", i, "] is ", layer, " again, expected each layer once");
    }
    seen[layer] = true;
  }
  return absl::OkStatus();
}

// Checks a batch's ids and layers, and returns its rows in all.
template <typename Message>
absl::StatusOr<int64_t> CountRows(const Message& request, const BackendOptions& layout) {
  int64_t rows = 0;
  MLA_RETURN_IF_ERROR(CheckItems(request, [&](const auto& item) {
    rows += item.count();
    return CheckId("sequence_id", item.sequence_id());
  }));
  MLA_RETURN_IF_ERROR(CheckLayers(request, layout));
  return rows * request.layers_size();
}

// Of a transfer's `rows`, those that have index keys.
template <typename Message>
int64_t CountKeys(const Message& request, int64_t rows, const BackendOptions& layout) {
  const auto has_keys = [&](uint32_t layer) { return layout.HasKeys(static_cast<int32_t>(layer)); };
  if constexpr (requires { request.layers(); }) {
    return rows / request.layers_size() * std::ranges::count_if(request.layers(), has_keys);
  } else {
    return has_keys(request.layer()) ? rows : 0;
  }
}

template <typename Message>
absl::StatusOr<int64_t> CheckInputs(const Message& request, const InputTensor& rows, int64_t count,
                                    const Conversion& call) {
  MLA_ASSIGN_OR_RETURN(const int64_t bytes, CheckRows("rows", rows, count, call.layout.rows()));
  MLA_RETURN_IF_ERROR(AddKeys("index_keys", request.has_index_keys(), request.index_keys(),
                              CountKeys(request, count, call.layout), call.tensors));
  return bytes;
}

// Nothing for a read that is too large: the engine refuses it, after any OUT_OF_RANGE.
int64_t ReplyRows(int64_t rows, const BackendOptions& layout) {
  return rows <= MaxReadRows(layout.rows()) ? rows : 0;
}

template <typename Message>
absl::StatusOr<int64_t> CheckReadOutputs(const Message& request, int64_t rows,
                                         const Conversion& call) {
  if (ReplyRows(rows, call.layout) != rows) return 0;
  const RowLayout stored = call.layout.rows();
  const int64_t keys = request.return_index_keys() ? CountKeys(request, rows, call.layout) : 0;
  const int64_t key_bytes = keys * kIndexKeyRows.row_bytes();
  if (keys > 0 &&
      rows * stored.row_bytes() + key_bytes > kMaxReplyTensorBytes - kTensorFramingBytes) {
    return InvalidRequest("return_index_keys is set, and ", rows, " rows with ", keys,
                          " keys do not fit in max_message_bytes, ", kMaxMessageBytes);
  }
  MLA_ASSIGN_OR_RETURN(const int64_t data_bytes,
                       CheckOutput("data_to", request.has_data_to(), request.data_to(),
                                   rows * stored.data_bytes(), call.tensors));
  MLA_ASSIGN_OR_RETURN(const int64_t scale_bytes,
                       CheckOutput("scales_to", request.has_scales_to(), request.scales_to(),
                                   rows * stored.scale_bytes(), call.tensors));
  return data_bytes + scale_bytes + key_bytes;
}

template <typename Message, typename Response>
ReadOp WithOutputs(ReadOp op, const Message& request, const Conversion& call, Response& response) {
  v1::Tensor& result = *response.mutable_rows();
  const RowLayout stored = call.layout.rows();
  const int64_t rows = ReplyRows(op.row_count(), call.layout);
  result.set_dtype(static_cast<v1::DType>(stored.format));
  op.data = call.tensors.OutputData(request.data_to(), rows * stored.data_bytes(), result);
  op.scales = call.tensors.OutputScales(request.scales_to(), rows * stored.scale_bytes(), result);
  if (const int64_t keys =
          request.return_index_keys() ? CountKeys(request, rows, call.layout) : 0) {
    v1::Tensor& tensor = *response.mutable_index_keys();
    tensor.set_dtype(v1::DTYPE_FP8_E4M3);
    const int64_t bytes = keys * kIndexKeyRows.data_bytes();
    op.keys = std::span(call.tensors.OutputInMessage({}, bytes, tensor), bytes);
    op.key_scales = call.tensors.OutputScales({}, keys * kIndexKeyRows.scale_bytes(), tensor);
  }
  return op;
}

template <typename Message>
ReadItem ReadItemFor(const Message& item) {
  return {item.sequence_id(), item.position(), item.count(), Owner{item.owner()}};
}

absl::Status CheckPathItem(const v1::KeepPathItem& item) {
  MLA_RETURN_IF_ERROR(CheckId("sequence_id", item.sequence_id()));
  for (int i = 0; i < item.path_size(); ++i) {
    if (item.path(i) >= kMaxTreeTokens) {
      return InvalidRequest("path[", i, "] is ", item.path(i), ", expected below ", kMaxTreeTokens,
                            " (max_tree_tokens)");
    }
    if (i > 0 && item.path(i) <= item.path(i - 1)) {
      return InvalidRequest("path[", i, "] is ", item.path(i), ", expected above the ",
                            item.path(i - 1), " before it");
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<int64_t> Validate(const v1::WriteKvRequest& request, const Conversion& call) {
  MLA_RETURN_IF_ERROR(CheckRowWidth(request.row_width(), call.layout));
  MLA_RETURN_IF_ERROR(CheckId("sequence_id", request.sequence_id()));
  MLA_RETURN_IF_ERROR(CheckLayer("layer", request.layer(), call.layout));
  MLA_ASSIGN_OR_RETURN(const InputTensor rows, call.tensors.AddInput("rows", request.rows()));
  return CheckInputs(request, rows, WholeRows(rows, call.layout.shape), call);
}

absl::StatusOr<int64_t> Validate(const v1::WriteKvBatchRequest& request, const Conversion& call) {
  MLA_RETURN_IF_ERROR(CheckRowWidth(request.row_width(), call.layout));
  MLA_ASSIGN_OR_RETURN(const int64_t count, CountRows(request, call.layout));
  MLA_RETURN_IF_ERROR(CheckNamedOnce(request, "written"));
  MLA_ASSIGN_OR_RETURN(const InputTensor rows, call.tensors.AddInput("rows", request.rows()));
  return CheckInputs(request, rows, count, call);
}

absl::StatusOr<int64_t> Validate(const v1::ReadKvRequest& request, const Conversion& call) {
  MLA_RETURN_IF_ERROR(CheckRowWidth(request.row_width(), call.layout));
  MLA_RETURN_IF_ERROR(CheckId("sequence_id", request.sequence_id()));
  MLA_RETURN_IF_ERROR(CheckLayer("layer", request.layer(), call.layout));
  return CheckReadOutputs(request, request.count(), call);
}

absl::StatusOr<int64_t> Validate(const v1::ReadKvBatchRequest& request, const Conversion& call) {
  MLA_RETURN_IF_ERROR(CheckRowWidth(request.row_width(), call.layout));
  MLA_ASSIGN_OR_RETURN(const int64_t count, CountRows(request, call.layout));
  return CheckReadOutputs(request, count, call);
}

absl::StatusOr<int64_t> Validate(const v1::KeepPathsRequest& request, const Conversion& call) {
  MLA_RETURN_IF_ERROR(CheckItems(request, CheckPathItem));
  MLA_RETURN_IF_ERROR(CheckNamedOnce(request, "truncated"));
  if (request.layers_size() > 0) MLA_RETURN_IF_ERROR(CheckLayers(request, call.layout));
  return 0;
}

Operation ToOperation(const v1::WriteKvRequest& request, const Conversion& call,
                      v1::WriteKvResponse& response) {
  const InputTensor rows = call.tensors.Input(request.rows());
  const NewRows write = {request.position(), WholeRows(rows, call.layout.shape), request.revision(),
                         RowsFor(call.layout.rows(), rows, call.tensors), request.epoch()};
  response.set_length(write.position + write.count);
  WriteOp op(request.sequence_id(), static_cast<int32_t>(request.layer()), write,
             Owner{request.owner()});
  op.keys = KeysFor(request.index_keys(), call.tensors);
  return op;
}

Operation ToOperation(const v1::WriteKvBatchRequest& request, const Conversion& call,
                      v1::WriteKvBatchResponse&) {
  const TensorView rows =
      RowsFor(call.layout.rows(), call.tensors.Input(request.rows()), call.tensors);
  WriteOp op;
  op.keys = KeysFor(request.index_keys(), call.tensors);
  op.layers.assign(request.layers().begin(), request.layers().end());
  for (const v1::WriteKvItem& item : request.items()) {
    op.Add(
        {item.sequence_id(),
         {item.position(), item.count(), item.revision(), rows.From(op.layer_rows), item.epoch()},
         Owner{item.owner()}});
  }
  return op;
}

Operation ToOperation(const v1::ReadKvRequest& request, const Conversion& call,
                      v1::ReadKvResponse& response) {
  return WithOutputs({ReadItemFor(request), static_cast<int32_t>(request.layer())}, request, call,
                     response);
}

Operation ToOperation(const v1::ReadKvBatchRequest& request, const Conversion& call,
                      v1::ReadKvBatchResponse& response) {
  ReadOp op;
  op.layers.assign(request.layers().begin(), request.layers().end());
  for (const v1::ReadKvItem& item : request.items()) op.Add(ReadItemFor(item));
  return WithOutputs(std::move(op), request, call, response);
}

Operation ToOperation(const v1::KeepPathsRequest& request, const Conversion& call,
                      v1::KeepPathsResponse&) {
  KeepOp op;
  op.layers.assign(request.layers().begin(), request.layers().end());
  if (op.layers.empty()) {
    op.layers.resize(call.layout.layers);
    std::iota(op.layers.begin(), op.layers.end(), 0);
  }
  for (const v1::KeepPathItem& item : request.items()) {
    op.Add({item.sequence_id(), item.position(), SpanOf(item.path()), item.revision(),
            Owner{item.owner()}, item.epoch()});
  }
  return op;
}

}  // namespace mla
