// mla-client bench: a closed-loop load, timed at the caller.
#pragma once

#include <map>
#include <stop_token>
#include <string>
#include <vector>

#include "mla/client.h"

namespace mla::cli {

inline std::map<std::string, Transport> TransportsByName() {
  return {
      {"unary", Transport::kUnary}, {"stream", Transport::kStream}, {"shm", Transport::kShared}};
}

struct BenchOptions {
  Transport transport = Transport::kUnary;
  int callers = 1;      // Each has its own thread, connection and sequences.
  int batch = 1;        // Sequences in each call.
  int in_flight = 1;    // Calls of each caller, each with sequences of its own.
  int connections = 0;  // If above 0, calls go through a Decoder with this many.
  int kv_len = 1024;
  int heads = 16;
  int query_tokens = 1;
  int listed_rows = 0;  // If above 0, each query token sees only this many rows, drawn at random.
  int top_k = 0;        // If above 0, it sees this many that the server's indexer chooses.
  int index_heads = 64;
  int calls = 1000;  // Of each batch, as are `tokens` and `warmup_calls`.
  int tokens = 0;    // If above 0, times this many whole tokens in place of `calls`.
  int warmup_calls = 10;
  int pause_ms = 0;  // Before each timed call, or token.
};

// In microseconds, for every timed call. The middle five are what its reply says.
struct Samples {
  std::vector<float> call_us;
  std::vector<float> server_us;
  std::vector<float> queue_us;
  std::vector<float> copy_in_us;
  std::vector<float> kernel_us;
  std::vector<float> copy_out_us;
  std::vector<float> token_us;  // For every timed token.
};

struct BenchResult {
  v1::GetInfoResponse server;
  Samples samples;                      // Each list in rising order.
  double seconds = 0;                   // From the first timed call's start to the last one's end.
  double cpu_seconds = 0;               // What this process used meanwhile.
  double error = 0;                     // The worst head's, in the answer that was checked.
  double prefill_bytes_per_second = 0;  // Summed over the callers, each while it was in WriteKv.
};

// Fills the sequences, checks an answer against float64 attention, then times calls that rewrite
// each sequence's last rows and attend over all `kv_len`. A token is such a call for each of the
// server's layers, and the next token appends. Fails if any call does. Progress goes to stderr.
absl::StatusOr<BenchResult> RunBench(const std::string& target, const ClientOptions& client_options,
                                     const BenchOptions& options, const std::stop_token& stop);

}  // namespace mla::cli
