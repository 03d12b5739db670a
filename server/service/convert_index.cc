#include "server/service/convert_index.h"

#include "server/service/checks.h"
#include "server/service/input_tensors.h"

namespace mla {
namespace {

absl::Status CheckWeights(const InputTensor& weights, int64_t count) {
  if (weights.dtype != v1::DTYPE_F32) {
    return InvalidRequest("index.weights.dtype is ", weights.dtype, ", expected 3 (DTYPE_F32)");
  }
  if (!weights.scales.empty()) {
    return InvalidRequest("index.weights.scales has ", weights.scales.size(), " bytes, expected 0");
  }
  if (std::ssize(weights.data) == count * 4) return absl::OkStatus();
  return InvalidRequest("index.weights.data has ", weights.data.size(), " bytes, expected ",
                        count * 4, " for index.heads times the sum of query_tokens");
}

}  // namespace

int64_t ChosenRowsBytes(const v1::Index& index, int64_t tokens) {
  return index.return_rows() ? tokens * index.top_k() * 4 : 0;
}

absl::StatusOr<int64_t> CheckIndex(const v1::DecodeRequest& request, int64_t tokens,
                                   const Conversion& call) {
  const v1::Index& index = request.index();
  if (!call.layout.HasKeys(static_cast<int32_t>(request.layer()))) {
    return InvalidRequest("index is set, but layer ", request.layer(),
                          " has no index keys (--index-keys)");
  }
  MLA_RETURN_IF_ERROR(CheckCount("index.heads", index.heads(), "max_index_heads", kMaxIndexHeads));
  MLA_RETURN_IF_ERROR(CheckCount("index.top_k", index.top_k(), "max_listed_rows", kMaxListedRows));
  MLA_RETURN_IF_ERROR(CheckItems(request, [](const v1::DecodeItem& item) {
    if (item.listed_rows() == 0) return absl::OkStatus();
    return InvalidRequest("listed_rows is ", item.listed_rows(), ", expected 0 when index is set");
  }));
  if (index.has_rows_to() && !index.return_rows()) {
    return InvalidRequest("index.rows_to is set, but index.return_rows is false");
  }
  const int64_t queries = tokens * index.heads();
  // They may be converted, even from shared memory.
  if (queries * kIndexKeyRows.query_bytes() > kMaxMessageBytes) {
    return InvalidRequest("index.heads times the sum of query_tokens is ", queries,
                          ", whose bf16 queries do not fit in max_message_bytes, ",
                          kMaxMessageBytes);
  }
  MLA_ASSIGN_OR_RETURN(const InputTensor weights,
                       call.tensors.AddInput("index.weights", index.weights()));
  MLA_RETURN_IF_ERROR(CheckWeights(weights, queries));
  MLA_ASSIGN_OR_RETURN(const InputTensor query,
                       call.tensors.AddInput("index.query", index.query()));
  return CheckQuery("index.query", query, queries, kIndexKeyRows, v1::DTYPE_FP8_E4M3);
}

Indexer IndexerFor(const v1::Index& index, int64_t tokens, CallTensors& tensors,
                   v1::DecodeResponse& response) {
  Indexer indexer = {.heads = static_cast<int32_t>(index.heads()),
                     .top_k = static_cast<int32_t>(index.top_k()),
                     .query = QueriesFor(kIndexKeyRows, index.query(), tensors),
                     .weights = tensors.Input(index.weights()).data.data()};
  if (index.return_rows()) {
    v1::Tensor& rows = *response.mutable_chosen_rows();
    rows.set_dtype(v1::DTYPE_I32);
    indexer.positions =
        tensors.OutputInMessage(index.rows_to(), ChosenRowsBytes(index, tokens), rows);
  }
  return indexer;
}

}  // namespace mla
