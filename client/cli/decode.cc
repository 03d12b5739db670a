#include "client/cli/decode.h"

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <memory>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "client/cli/npy.h"
#include "client/cli/output_file.h"
#include "client/cli/sequences.h"
#include "kernels/base/status_macros.h"
#include "kernels/rows/format.h"

namespace mla::cli {
namespace {

struct Inputs {
  NpyFile query;
  NpyFile rows;
  int64_t batch = 1;
  int64_t tokens = 1;  // Query tokens of each sequence.
  int64_t heads = 0;
  int64_t length = 0;  // Rows of each sequence.
};

// The length in (length, 576), (length, 1, 576) or (1, length, 576), or else -1.
int64_t LengthOf(const Shape& rows) {
  if (rows.empty() || rows.back() != kRowValues) return -1;
  if (rows.size() == 2) return rows[0];
  return rows.size() == 3 && (rows[0] == 1 || rows[1] == 1) ? rows[0] * rows[1] : -1;
}

absl::StatusOr<Inputs> OpenInputs(const DecodeOptions& options) {
  Inputs inputs;
  MLA_ASSIGN_OR_RETURN(inputs.query, NpyFile::Open(options.query_path));
  MLA_ASSIGN_OR_RETURN(inputs.rows, NpyFile::Open(options.rows_path));

  const Shape& query = inputs.query.shape();
  const size_t rank = query.size();
  if (rank < 2 || rank > 4 || query.back() != kRowValues || std::ranges::count(query, 0) > 0) {
    return absl::InvalidArgumentError(absl::StrCat(
        options.query_path, ": the query has shape ", ShapeText(query),
        ", expected (heads, 576), (tokens, heads, 576) or (batch, tokens, heads, 576), not empty"));
  }
  inputs.heads = query[rank - 2];
  if (rank > 2) inputs.tokens = query[rank - 3];
  if (rank > 3) inputs.batch = query[0];

  const Shape& rows = inputs.rows.shape();
  if (rank < 4) {
    inputs.length = LengthOf(rows);
  } else {
    const bool same_batch = !rows.empty() && rows[0] == inputs.batch;
    inputs.length = same_batch ? LengthOf({rows.begin() + 1, rows.end()}) : -1;
  }
  if (inputs.length < 0) {
    const std::string batch = rank == 4 ? absl::StrCat(inputs.batch, ", ") : "";
    return absl::InvalidArgumentError(absl::StrCat(
        options.rows_path, ": the rows have shape ", ShapeText(rows), ", expected (", batch,
        "length, 576) or (", batch, "length, 1, 576) for a query of shape ", ShapeText(query)));
  }
  return inputs;
}

absl::Status CheckOutputsAreDistinct(const DecodeOptions& options) {
  const std::pair<const char*, std::string> files[] = {{"--query", options.query_path},
                                                       {"--rows", options.rows_path},
                                                       {"--output", options.output_path},
                                                       {"--lse", options.lse_path}};
  const auto resolve = [](const std::string& path) {
    std::error_code error;
    return std::filesystem::weakly_canonical(std::filesystem::absolute(path, error), error);
  };
  for (const auto* output : {&files[2], &files[3]}) {
    const std::filesystem::path path = resolve(output->second);
    for (const auto* other = files; other != output && !path.empty(); ++other) {
      if (path != resolve(other->second)) continue;
      return absl::InvalidArgumentError(
          absl::StrCat(output->first, " and ", other->first, " are both ", output->second));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<v1::Tensor> ReadTensor(const NpyFile& file, int64_t first, int64_t count) {
  v1::Tensor tensor;
  tensor.set_dtype(file.is_float16() ? v1::DTYPE_F16 : v1::DTYPE_F32);
  MLA_ASSIGN_OR_RETURN(*tensor.mutable_data(), file.ReadRows(first, count));
  return tensor;
}

// The output file, and the log-sum-exp file if there is one.
class ResultFiles {
 public:
  absl::Status Open(const DecodeOptions& options, Shape query_shape) {
    query_shape.back() = kLatentValues;
    MLA_RETURN_IF_ERROR(Add(options.output_path, query_shape));
    query_shape.pop_back();
    return options.lse_path.empty() ? absl::OkStatus() : Add(options.lse_path, query_shape);
  }

  bool has_lse() const { return files_.size() > 1; }

  // `queries` is the call's tokens times its heads.
  absl::Status Append(const v1::DecodeResponse& response, int64_t queries) {
    MLA_RETURN_IF_ERROR(Append(*files_[0], response.output(), queries * kLatentValues));
    return has_lse() ? Append(*files_[1], response.lse(), queries) : absl::OkStatus();
  }

  absl::Status Commit() {
    for (const auto& file : files_) MLA_RETURN_IF_ERROR(file->Flush());
    for (const auto& file : files_) MLA_RETURN_IF_ERROR(file->Commit());
    return absl::OkStatus();
  }

 private:
  absl::Status Add(const std::string& path, const Shape& shape) {
    MLA_ASSIGN_OR_RETURN(auto file, OutputFile::Create(path));
    return files_.emplace_back(std::move(file))->Write(Float32NpyHeader(shape));
  }

  static absl::Status Append(OutputFile& file, const v1::Tensor& tensor, size_t expected) {
    MLA_ASSIGN_OR_RETURN(const std::vector<float> values, ToFloats(tensor));
    if (values.size() != expected) {
      return absl::InternalError(
          absl::StrCat("the server sent ", values.size(), " values, expected ", expected));
    }
    return file.Write({reinterpret_cast<const char*>(values.data()), expected * sizeof(float)});
  }

  std::vector<std::unique_ptr<OutputFile>> files_;
};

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
  MLA_ASSIGN_OR_RETURN(const std::string id, sequences.Add(inputs.length, rows, stop));

  const v1::Limits& limits = client.limits();
  const int64_t tokens_per_item = std::max(1u, limits.max_query_tokens());
  const int64_t tokens_per_call = std::max<int64_t>(
      1, std::min(VectorsPerMessage(limits) / inputs.heads, tokens_per_item * limits.max_items()));
  for (int64_t begin = 0; begin < inputs.tokens; begin += tokens_per_call) {
    const int64_t end = std::min(inputs.tokens, begin + tokens_per_call);
    const int64_t queries = (end - begin) * inputs.heads;
    v1::DecodeRequest request;
    request.set_heads(inputs.heads);
    request.set_softmax_scale(options.softmax_scale);
    request.set_precision(options.precision);
    request.set_output_dtype(options.output_dtype);
    request.set_return_lse(results.has_lse());
    AddCausalItems(request, id, inputs, begin, end, tokens_per_item);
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
  MLA_RETURN_IF_ERROR(CheckOutputsAreDistinct(options));
  ResultFiles results;
  MLA_RETURN_IF_ERROR(results.Open(options, inputs.query.shape()));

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
