#include "client/cli/decode.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "absl/strings/str_cat.h"
#include "client/cli/result_files.h"
#include "client/cli/sequences.h"
#include "client/cli/tensor_file.h"
#include "client/lib/chain.h"
#include "kernels/base/status_macros.h"
#include "kernels/rows/shapes.h"

namespace mla::cli {
namespace {

struct Inputs {
  TensorFile query;
  TensorFile rows;
  RowShape shape = kDefaultShape;  // By the query's last axis.
  int64_t batch = 1;
  int64_t tokens = 1;  // Query tokens of each sequence.
  int64_t heads = 0;
  int64_t length = 0;  // Rows of each sequence.
};

// The length in (length, width), (length, 1, width) or (1, length, width), or else -1.
int64_t LengthOf(const Shape& rows, int64_t width) {
  if (rows.empty() || rows.back() != width) return -1;
  if (rows.size() == 2) return rows[0];
  return rows.size() == 3 && (rows[0] == 1 || rows[1] == 1) ? rows[0] * rows[1] : -1;
}

absl::StatusOr<Inputs> OpenInputs(const DecodeOptions& options) {
  Inputs inputs;
  MLA_ASSIGN_OR_RETURN(
      inputs.query, TensorFile::Open(options.query_path, {options.query_tensor, "query", "rows"}));
  MLA_ASSIGN_OR_RETURN(inputs.rows,
                       TensorFile::Open(options.rows_path, {options.rows_tensor, "rows", "query"}));

  const Shape& query = inputs.query.shape();
  const size_t rank = query.size();
  const std::optional<RowShape> shape = rank < 2 ? std::nullopt : ShapeOfWidth(query.back());
  if (!shape || rank > 4 || std::ranges::count(query, 0) > 0) {
    return absl::InvalidArgumentError(absl::StrCat(
        options.query_path, ": the query has shape ", ShapeText(query),
        ", expected (heads, width), (tokens, heads, width) or (batch, tokens, heads, width), "
        "not empty, with a width of ",
        WidthsText()));
  }
  inputs.shape = *shape;
  const int64_t width = shape->key_width;
  inputs.heads = query[rank - 2];
  if (rank > 2) inputs.tokens = query[rank - 3];
  if (rank > 3) inputs.batch = query[0];

  const Shape& rows = inputs.rows.shape();
  if (rank < 4) {
    inputs.length = LengthOf(rows, width);
  } else {
    const bool same_batch = !rows.empty() && rows[0] == inputs.batch;
    inputs.length = same_batch ? LengthOf({rows.begin() + 1, rows.end()}, width) : -1;
  }
  if (inputs.length < 0) {
    const std::string batch = rank == 4 ? absl::StrCat(inputs.batch, ", ") : "";
    return absl::InvalidArgumentError(
        absl::StrCat(options.rows_path, ": the rows have shape ", ShapeText(rows), ", expected (",
                     batch, "length, ", width, ") or (", batch, "length, 1, ", width,
                     ") for a query of shape ", ShapeText(query)));
  }
  return inputs;
}

absl::Status CheckParents(const std::vector<int>& parents, const Inputs& inputs) {
  if (parents.empty()) return absl::OkStatus();
  if (std::ssize(parents) != inputs.tokens || inputs.tokens > inputs.length) {
    return absl::InvalidArgumentError(absl::StrCat(
        "--parents has ", parents.size(), " entries, expected one for each of the query's ",
        inputs.tokens, " tokens, whose rows are the last of the ", inputs.length));
  }
  for (int token = 0; token < inputs.tokens; ++token) {
    if (parents[token] >= -1 && parents[token] < token) continue;
    return absl::InvalidArgumentError(absl::StrCat("--parents gives token ", token, " the parent ",
                                                   parents[token], ", expected -1 to ", token - 1));
  }
  return absl::OkStatus();
}

absl::StatusOr<v1::Tensor> ReadTensor(const TensorFile& file, int64_t first, int64_t count) {
  v1::Tensor tensor;
  tensor.set_dtype(file.type() == ValueType::kBf16  ? v1::DTYPE_BF16
                   : file.type() == ValueType::kF16 ? v1::DTYPE_F16
                                                    : v1::DTYPE_F32);
  MLA_ASSIGN_OR_RETURN(*tensor.mutable_data(), file.ReadRows(first, count));
  return tensor;
}

// Adds items for query tokens [begin, end), each of which sees the rows up to its own.
void AddCausalItems(v1::DecodeRequest& request, const std::string& id, const Inputs& inputs,
                    int64_t begin, int64_t end, int64_t tokens_per_item) {
  v1::DecodeItem* item = nullptr;
  for (int64_t token = begin; token < end; ++token) {
    if ((token - begin) % tokens_per_item == 0) {
      item = request.add_items();
      item->set_sequence_id(id);
      item->set_query_tokens(std::min(tokens_per_item, end - token));
    }
    item->add_visible_rows(std::max<int64_t>(0, inputs.length - (inputs.tokens - 1 - token)));
  }
}

absl::Status DecodeSequence(ResultFiles& results, const Client& client, const Inputs& inputs,
                            int64_t index, const DecodeOptions& options,
                            const std::stop_token& stop) {
  TemporarySequences sequences(client);
  const auto rows = [&](int64_t first, int64_t count) {
    return ReadTensor(inputs.rows, index * inputs.length + first, count);
  };
  MLA_ASSIGN_OR_RETURN(const std::string id,
                       sequences.Add(inputs.length, inputs.shape, rows, stop));

  const v1::Limits& limits = client.limits();
  const int64_t tokens_per_item = std::max(1u, limits.max_query_tokens());
  const bool is_tree = !IsChain(options.parents);
  const int64_t tokens_per_call =
      is_tree ? inputs.tokens
              : std::max<int64_t>(1, std::min(VectorsPerMessage(limits) / inputs.heads,
                                              tokens_per_item * limits.max_items()));
  for (int64_t begin = 0; begin < inputs.tokens; begin += tokens_per_call) {
    const int64_t end = std::min(inputs.tokens, begin + tokens_per_call);
    const int64_t queries = (end - begin) * inputs.heads;
    v1::DecodeRequest request;
    request.set_row_width(inputs.shape.key_width);
    request.set_heads(inputs.heads);
    request.set_softmax_scale(options.softmax_scale);
    request.set_precision(options.precision);
    request.set_output_dtype(options.output_dtype);
    request.set_return_lse(!options.lse_path.empty());
    if (is_tree) {
      v1::DecodeItem& tree = *request.add_items();
      tree.set_sequence_id(id);
      tree.set_query_tokens(inputs.tokens);
      tree.mutable_parents()->Add(options.parents.begin(), options.parents.end());
    } else {
      AddCausalItems(request, id, inputs, begin, end, tokens_per_item);
    }
    MLA_ASSIGN_OR_RETURN(
        *request.mutable_query(),
        ReadTensor(inputs.query, (index * inputs.tokens + begin) * inputs.heads, queries));
    MLA_ASSIGN_OR_RETURN(const auto response, client.Decode(request, {.stop = stop}));
    MLA_RETURN_IF_ERROR(results.Append(response, queries));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status DecodeFiles(const std::string& target, const ClientOptions& client_options,
                         const DecodeOptions& options, const std::stop_token& stop) {
  if (!std::isfinite(options.softmax_scale) || options.softmax_scale <= 0) {
    return absl::InvalidArgumentError(absl::StrCat("--softmax-scale is ", options.softmax_scale,
                                                   ", expected a finite number above 0"));
  }
  MLA_ASSIGN_OR_RETURN(const Inputs inputs, OpenInputs(options));
  MLA_RETURN_IF_ERROR(CheckParents(options.parents, inputs));
  ResultFiles results;
  MLA_RETURN_IF_ERROR(results.Open(options, inputs.query.shape(), inputs.shape.value_width));

  MLA_ASSIGN_OR_RETURN(const Client client, Client::Connect(target, client_options));
  MLA_RETURN_IF_ERROR(CheckLimit(options.query_path + ": the number of heads", inputs.heads,
                                 "max_heads", client.limits().max_heads()));
  MLA_RETURN_IF_ERROR(CheckLimit(options.rows_path + ": the number of rows", inputs.length,
                                 "max_sequence_tokens", client.limits().max_sequence_tokens()));
  for (int64_t index = 0; index < inputs.batch; ++index) {
    MLA_RETURN_IF_ERROR(DecodeSequence(results, client, inputs, index, options, stop));
  }
  return results.Commit();
}

}  // namespace mla::cli
