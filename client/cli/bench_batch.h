// One batch of mla-client bench: its sequences, its tensors and its request.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <stop_token>
#include <vector>

#include "client/cli/bench.h"
#include "client/cli/bench_decoder.h"
#include "client/cli/random_vectors.h"
#include "client/cli/sequences.h"

namespace mla::cli {

// A caller's view of one phase of the benchmark.
struct Phase {
  std::stop_token stop;
  std::atomic<int64_t>& done;  // Counts for all callers.
};

// Its request is built once, so that a timed call costs only what the transport does.
class BenchBatch {
 public:
  using Request = std::shared_ptr<const v1::DecodeRequest>;
  using Call = std::function<absl::StatusOr<v1::DecodeResponse>(const Request&)>;

  // It fills the first `layers` layers.
  BenchBatch(const Client& client, const BenchOptions& options, int layers)
      : client_(client), options_(options), layers_(layers), sequences_(client) {}

  // Fills its sequences and builds its request.
  absl::Status Prepare(const v1::GetInfoResponse& server, RandomVectors& vectors, Phase& phase);
  // Makes its call once, and returns the error of its first query token against float64 attention
  // over the rows as stored. To bound the work, that token sees at most 8,192 rows, or else
  // those that it lists. An indexer's choice among them is checked too.
  absl::StatusOr<double> CheckAnswer(const Call& call, const std::stop_token& stop);

  // These two change the request, so its last call must have been answered.
  void NextCall(int layer);
  void NextToken();
  Request request() const { return request_; }

  BenchDecoder* decoder() { return decoder_ ? &*decoder_ : nullptr; }  // With --connections.
  double prefill_bytes_per_second() const { return prefill_bytes_per_second_; }

 private:
  absl::Status Prefill(RandomVectors& vectors, Phase& phase);
  absl::Status MoveToRegion(v1::Tensor& tensor);
  absl::Status AddIndex(RandomVectors& vectors);
  // The request's tensors are in the region.
  bool is_in_place() const { return region_ && options_.connections == 0; }
  int64_t vector_bytes() const { return shape_.query_bytes(); }
  int64_t head_output_bytes() const { return shape_.output_bytes(OutputType::kBf16); }
  int64_t PrefillRowsPerCall() const;
  // Gives the request the next call's share of `lists_`.
  void ListNextRows();
  // Rows [position, position + count) of the first sequence's last layer.
  absl::StatusOr<v1::ReadKvResponse> ReadStored(int position, int count,
                                                const std::stop_token& stop) const;
  // The rows that the first token was given in `answer`, if they are the best of the first
  // `visible`.
  absl::StatusOr<std::vector<int32_t>> CheckedChoice(const v1::DecodeResponse& answer, int visible,
                                                     const std::stop_token& stop) const;

  Client client_;
  const BenchOptions& options_;
  const int layers_;
  v1::GetInfoResponse server_;  // These two are set by Prepare.
  RowShape shape_ = kDefaultShape;
  TemporarySequences sequences_;
  std::optional<SharedRegion> region_;
  std::optional<SharedBuffer> output_;
  const std::shared_ptr<v1::DecodeRequest> request_ = std::make_shared<v1::DecodeRequest>();
  std::vector<double> first_query_;  // Of the first token's heads.
  v1::Tensor lists_;                 // The listed rows of several calls, which take turns.
  size_t next_list_offset_ = 0;
  std::vector<int32_t> first_list_;        // Of the first call's first token.
  v1::Tensor new_index_keys_;              // For the layers that have them.
  std::vector<double> first_index_query_;  // Of the first token's index heads, as is the next.
  std::vector<double> first_index_weights_;

  std::optional<BenchDecoder> decoder_;
  double prefill_bytes_per_second_ = 0;
};

}  // namespace mla::cli
