// mla-client bench --connections: makes a batch's calls through a Decoder.
#pragma once

#include <span>
#include <stop_token>
#include <vector>

#include "client/cli/bench.h"
#include "mla/decoder.h"

namespace mla::cli {

// It calls as an engine that minds its time would: the queries lie in the Decoder's buffers, and
// so do the results.
class BenchDecoder {
 public:
  // Takes over the request's sequences, and copies its queries. Later requests have the same.
  static absl::StatusOr<BenchDecoder> Open(const Client& client, const BenchOptions& options,
                                           const v1::DecodeRequest& request);

  // A Decoder only appends, so this drops the rows that `request` would rewrite.
  absl::Status RollBack(const v1::DecodeRequest& request, const std::stop_token& stop);
  // The reply lacks its output, which is output() until the next call.
  absl::StatusOr<v1::DecodeResponse> Decode(const v1::DecodeRequest& request,
                                            const std::stop_token& stop);
  std::span<const uint8_t> output() const { return results_.output.as<const uint8_t>(); }

 private:
  explicit BenchDecoder(Decoder decoder) : decoder_(std::move(decoder)) {}

  absl::StatusOr<Decoder::Buffer> BufferWith(const v1::Tensor& tensor) const;

  Decoder decoder_;
  std::vector<TrackedSequence> sequences_;
  Decoder::Buffer query_;
  Decoder::Buffer index_query_;
  Decoder::Results results_;
};

}  // namespace mla::cli
