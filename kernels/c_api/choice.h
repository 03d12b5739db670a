// The indexer over a caller's cache, in the caller's memory.
#pragma once

#include "kernels/c_api/include/mla_kernels.h"
#include "kernels/device.h"

namespace mla::c_api {

// All that follows from the sizes in an mla_choose_args. Made anew for each call.
class Choice {
 public:
  static absl::StatusOr<Choice> Parse(const mla_choose_args* from);

  size_t workspace_bytes() const { return offsets_.end; }

  absl::Status Run(Device& device, const mla_step_tables* from, Stream stream) const;

 private:
  // Of the workspace's arrays, after the scratch. The most aligned come first.
  struct Offsets {
    size_t query;
    size_t query_scales;
    size_t maps;
    size_t visible;
    size_t page_table;
    size_t end;
  };

  explicit Choice(const mla_choose_args& args);

  int32_t tokens() const { return static_cast<int32_t>(args_.items * args_.query_tokens); }
  int32_t max_rows() const { return static_cast<int32_t>(args_.columns * args_.page_tokens); }
  template <typename T>
  T* InWorkspace(size_t offset) const {
    return reinterpret_cast<T*>(static_cast<uint8_t*>(args_.workspace) + offset);
  }

  // The indexer's arguments, with the caller's query, and with tables that are yet to be filled.
  absl::StatusOr<ChooseRowsArgs> Describe() const;

  mla_choose_args args_;
  Offsets offsets_;
};

}  // namespace mla::c_api
