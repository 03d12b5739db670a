// One caller of mla-client bench: a thread that makes its batches' calls, and times them.
#pragma once

#include <chrono>
#include <deque>
#include <optional>

#include "client/cli/bench_batch.h"

namespace mla::cli {

class Caller {
 public:
  using Clock = std::chrono::steady_clock;

  // It has a batch for each call in flight. A *round* is a call of each, for each of the first
  // `layers` layers.
  Caller(const Client& client, const BenchOptions& options, int layers);

  absl::Status Prepare(const v1::GetInfoResponse& server, RandomVectors& vectors, Phase& phase);
  // As BenchBatch::CheckAnswer, for the first batch.
  absl::StatusOr<double> CheckAnswer(const std::stop_token& stop);
  // Replaces the samples.
  absl::Status MakeRounds(int rounds, std::chrono::milliseconds pause, Phase& phase);

  const Samples& samples() const { return samples_; }
  Clock::time_point begin() const { return begin_; }
  Clock::time_point end() const { return end_; }
  double prefill_bytes_per_second() const { return flights_[0].batch.prefill_bytes_per_second(); }

 private:
  struct Flight {
    Flight(const Client& client, const BenchOptions& options, int layers)
        : batch(client, options, layers) {}

    BenchBatch batch;
    int64_t answered = 0;  // Of this phase's calls.
    Clock::time_point call_begin;
    Clock::time_point round_begin;
  };

  // Begins the flight's next call. A lone one is not sent until Land.
  absl::Status TakeOff(size_t index, std::chrono::milliseconds pause, const std::stop_token& stop);
  // Waits for any call's reply, records its times, and says whose it was.
  absl::StatusOr<size_t> Land(const std::stop_token& stop);
  absl::StatusOr<v1::DecodeResponse> Decode(const BenchBatch::Request& request,
                                            const std::stop_token& stop);

  const Client client_;
  const BenchOptions& options_;
  const int layers_;
  std::deque<Flight> flights_;
  std::optional<DecodeStream> stream_;

  Samples samples_;
  Clock::time_point begin_;
  Clock::time_point end_;
};

}  // namespace mla::cli
