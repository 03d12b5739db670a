// mla-client bench: a closed-loop load, timed at the caller.
#pragma once

#include <stop_token>
#include <string>
#include <vector>

#include "mla/client.h"

namespace mla::cli {

struct BenchOptions {
  int callers = 1;  // Each has its own thread, connection and sequences.
  int batch = 1;    // Sequences in each call.
  int kv_len = 1024;
  int heads = 16;
  int query_tokens = 1;
  int calls = 1000;  // By each caller, as is `warmup_calls`.
  int warmup_calls = 10;
};

struct BenchResult {
  v1::GetInfoResponse server;
  std::vector<float> latencies_us;  // Of every timed call, in rising order.
  double seconds = 0;               // From the first timed call's start to the last one's end.
  double cpu_seconds = 0;           // What this process used meanwhile.
  double error = 0;                 // The worst head's, in the answer that was checked.
};

// Fills the sequences, checks an answer against float64 attention, then times calls that rewrite
// each sequence's last rows and attend over all `kv_len`. Fails if any call does. Progress goes to
// stderr.
absl::StatusOr<BenchResult> RunBench(const std::string& target, const ClientOptions& client_options,
                                     const BenchOptions& options, const std::stop_token& stop);

}  // namespace mla::cli
