#include "client/cli/result_files.h"

#include <filesystem>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "client/cli/npy.h"
#include "client/cli/safetensors.h"
#include "kernels/base/status_macros.h"

namespace mla::cli {
namespace {

bool NamesSafetensors(const std::string& path) {
  return absl::EndsWithIgnoreCase(path, ".safetensors");
}

bool IsSameFile(const std::string& first, const std::string& second) {
  const auto resolve = [](const std::string& path) {
    std::error_code error;
    return std::filesystem::weakly_canonical(std::filesystem::absolute(path, error), error);
  };
  const std::filesystem::path path = resolve(first);
  return !path.empty() && path == resolve(second);
}

absl::Status CheckNothingIsReplaced(const DecodeOptions& options, bool results_share_a_file) {
  const std::pair<const char*, std::string> files[] = {
      {"--query", options.query_path},
      {"--rows", options.rows_path},
      {"--output", options.output_path},
      {"--lse", results_share_a_file ? "" : options.lse_path}};
  for (const auto* output : {&files[2], &files[3]}) {
    for (const auto* other = files; other != output; ++other) {
      if (!IsSameFile(output->second, other->second)) continue;
      return absl::InvalidArgumentError(
          absl::StrCat(output->first, " and ", other->first, " are both ", output->second));
    }
  }
  return absl::OkStatus();
}

// A file that lacks only the data of `tensors`.
absl::StatusOr<std::unique_ptr<OutputFile>> BeginFile(const std::string& path,
                                                      const std::vector<NamedTensor>& tensors) {
  MLA_ASSIGN_OR_RETURN(const std::string header, NamesSafetensors(path)
                                                     ? SafetensorsHeader(tensors)
                                                     : Float32NpyHeader(tensors[0].shape));
  MLA_ASSIGN_OR_RETURN(auto file, OutputFile::Create(path));
  MLA_RETURN_IF_ERROR(file->Write(header));
  return file;
}

// The `count` values of a result, as `type`. A file is bfloat16 only if the server's output is.
absl::StatusOr<std::string> BytesAs(ValueType type, const v1::Tensor& tensor, size_t count) {
  std::string bytes = tensor.data();
  if (type == ValueType::kF32) {
    MLA_ASSIGN_OR_RETURN(const std::vector<float> values, ToFloats(tensor));
    bytes.assign(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float));
  }
  if (bytes.size() == count * ValueBytes(type)) return bytes;
  return absl::InternalError(absl::StrCat("the server sent ", bytes.size() / ValueBytes(type),
                                          " values, expected ", count));
}

}  // namespace

absl::Status ResultFiles::Open(const DecodeOptions& options, Shape query_shape,
                               int64_t value_width) {
  const bool is_safetensors = NamesSafetensors(options.output_path);
  const bool shared = is_safetensors && IsSameFile(options.output_path, options.lse_path);
  MLA_RETURN_IF_ERROR(CheckNothingIsReplaced(options, shared));
  has_lse_ = !options.lse_path.empty();
  if (is_safetensors && options.output_dtype == v1::DTYPE_BF16) output_type_ = ValueType::kBf16;

  query_shape.back() = value_width_ = value_width;
  std::vector<NamedTensor> tensors = {{"output", query_shape, output_type_}};
  query_shape.pop_back();
  const NamedTensor lse = {"lse", query_shape};
  if (shared) tensors.push_back(lse);
  MLA_ASSIGN_OR_RETURN(output_, BeginFile(options.output_path, tensors));
  if (has_lse_ && !shared) {
    MLA_ASSIGN_OR_RETURN(lse_, BeginFile(options.lse_path, {lse}));
  }
  return absl::OkStatus();
}

absl::Status ResultFiles::Append(const v1::DecodeResponse& response, int64_t queries) {
  if (has_lse_) {
    MLA_ASSIGN_OR_RETURN(const std::string lse, BytesAs(ValueType::kF32, response.lse(), queries));
    lse_bytes_ += lse;
  }
  MLA_ASSIGN_OR_RETURN(const std::string output,
                       BytesAs(output_type_, response.output(), queries * value_width_));
  return output_->Write(output);
}

absl::Status ResultFiles::Commit() {
  MLA_RETURN_IF_ERROR((lse_ ? lse_ : output_)->Write(lse_bytes_));
  MLA_RETURN_IF_ERROR(output_->Flush());
  if (lse_) MLA_RETURN_IF_ERROR(lse_->Flush());
  MLA_RETURN_IF_ERROR(output_->Commit());
  return lse_ ? lse_->Commit() : absl::OkStatus();
}

}  // namespace mla::cli
