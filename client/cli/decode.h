// mla-client decode: attention from files of tensors to files of tensors.
#pragma once

#include <stop_token>
#include <string>
#include <vector>

#include "mla/client.h"

namespace mla::cli {

struct DecodeOptions {
  std::string query_path;
  std::string rows_path;
  std::string query_tensor;  // These two choose among the tensors of a .safetensors file.
  std::string rows_tensor;
  std::string output_path;
  std::string lse_path;      // Empty: no log-sum-exp is written.
  std::vector<int> parents;  // Empty, or the draft tree of each sequence's tokens.
  float softmax_scale = 0;
  v1::Precision precision = v1::PRECISION_UNSPECIFIED;
  v1::DType output_dtype = v1::DTYPE_BF16;  // What the server rounds to.
};

// Checks the files before it connects. After a failure, existing output files are as they were.
absl::Status DecodeFiles(const std::string& target, const ClientOptions& client_options,
                         const DecodeOptions& options, const std::stop_token& stop);

}  // namespace mla::cli
