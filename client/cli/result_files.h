// The files that mla-client decode writes.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "client/cli/decode.h"
#include "client/cli/output_file.h"
#include "client/cli/stored_tensor.h"

namespace mla::cli {

// The output and, if it is asked for, the log-sum-exp. A path that ends in .safetensors gets that
// format, and may hold both. Any other gets a .npy.
class ResultFiles {
 public:
  // Refuses to replace an input. Until Commit, existing files are as they were.
  absl::Status Open(const DecodeOptions& options, Shape query_shape, int64_t value_width);
  // `queries` is the call's tokens times its heads.
  absl::Status Append(const v1::DecodeResponse& response, int64_t queries);
  absl::Status Commit();

 private:
  std::unique_ptr<OutputFile> output_;
  ValueType output_type_ = ValueType::kF32;
  std::unique_ptr<OutputFile> lse_;  // Null unless it has a file of its own.
  int64_t value_width_ = 0;
  bool has_lse_ = false;
  std::string lse_bytes_;  // Kept until the end, since they may follow the output in its file.
};

}  // namespace mla::cli
