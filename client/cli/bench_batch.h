// One batch of mla-client bench: its sequences, its tensors and its request.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <stop_token>
#include <vector>

#include "client/cli/bench.h"
#include "client/cli/sequences.h"
#include "mla/decoder.h"

namespace mla::cli {

// N(0,1) bf16 vectors, drawn once and handed out in a cycle. Any thread may call.
class RandomVectors {
 public:
  static constexpr int64_t kVectors = 1021;  // A prime, so that no two sequences are in phase.

  explicit RandomVectors(RowShape shape);

  RowShape shape() const { return shape_; }

  // Where in the cycle the next `count` start.
  int64_t Advance(int64_t count) { return next_.fetch_add(count) % kVectors; }
  v1::Tensor Get(int64_t first, int64_t count) const;
  v1::Tensor Take(int64_t count) { return Get(Advance(count), count); }
  // Index keys or queries. Each starts anywhere among the values, so that few scores tie.
  v1::Tensor TakeIndexVectors(int64_t count);

 private:
  const RowShape shape_;
  std::vector<uint16_t> codes_;
  std::atomic<int64_t> next_ = 0;
};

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

  // With --connections, makes the request's call through a Decoder.
  absl::StatusOr<v1::DecodeResponse> DecodeTracked(const v1::DecodeRequest& request,
                                                   const std::stop_token& stop);
  // A Decoder only appends, so this drops the rows that the request would rewrite. Without one it
  // does nothing.
  absl::Status RollBackTracked(const std::stop_token& stop);

  double prefill_bytes_per_second() const { return prefill_bytes_per_second_; }

 private:
  absl::Status Prefill(RandomVectors& vectors, Phase& phase);
  absl::Status MoveToRegion(v1::Tensor& tensor);
  absl::Status AddIndex(RandomVectors& vectors);
  // Hands the sequences to a Decoder.
  absl::Status Track(int64_t output_bytes);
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

  std::optional<Decoder> decoder_;
  std::vector<TrackedSequence> tracked_;
  std::vector<std::byte> tracked_output_;

  double prefill_bytes_per_second_ = 0;
};

}  // namespace mla::cli
