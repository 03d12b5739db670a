#include "client/cli/bench.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <ctime>
#include <deque>
#include <functional>
#include <future>
#include <iostream>
#include <latch>

#include "absl/strings/str_cat.h"
#include "client/cli/bench_caller.h"
#include "client/lib/row_shape.h"
#include "kernels/base/status_macros.h"

namespace mla::cli {
namespace {

using Clock = Caller::Clock;

constexpr int64_t kMaxTimedCalls = 100'000'000;  // Each one's times are kept.

// Runs `work` for all callers at once and reports `done` of `total`. The first failure stops all.
absl::Status RunPhase(std::deque<Caller>& callers, const char* label, int64_t total,
                      const std::stop_token& stop,
                      const std::function<absl::Status(Caller&, Phase&)>& work) {
  std::stop_source source;
  const std::stop_callback forward(stop, [&source] { source.request_stop(); });
  std::atomic<int64_t> done = 0;
  absl::Status failure = absl::CancelledError("interrupted");
  std::latch start(1);
  std::vector<std::future<void>> threads;
  const auto fail = [&](const absl::Status& status) {
    if (source.request_stop()) failure = status;
  };
  const auto run = [&](Caller& caller) {
    // Each call locks its stop token, so the callers must not share one.
    std::stop_source own;
    const std::stop_callback relay(source.get_token(), [&own] { own.request_stop(); });
    Phase phase{own.get_token(), done};
    start.wait();
    if (const absl::Status status = work(caller, phase); !status.ok()) fail(status);
  };
  try {
    for (Caller& caller : callers) {
      threads.push_back(std::async(std::launch::async, run, std::ref(caller)));
    }
  } catch (const std::system_error& error) {
    fail(absl::ResourceExhaustedError(absl::StrCat("cannot start a caller: ", error.what())));
  }
  start.count_down();

  const bool terminal = isatty(STDERR_FILENO) != 0;
  const auto interval = std::chrono::milliseconds(terminal ? 200 : 2000);
  const auto report = [&](char end) {
    std::cerr << absl::StrCat(label, ": ", done.load(), " of ", total) + end;
  };
  auto next_report = Clock::now() + interval;
  for (std::future<void>& thread : threads) {
    for (; thread.wait_until(next_report) == std::future_status::timeout; next_report += interval) {
      report(terminal ? '\r' : '\n');
    }
    thread.get();
  }
  report('\n');
  return source.stop_requested() ? failure : absl::OkStatus();
}

// Each sequence grows by `appended` rows.
absl::Status CheckFits(const BenchOptions& options, int64_t appended,
                       const v1::GetInfoResponse& server) {
  const v1::Limits& limits = server.limits();
  const int64_t sequences = int64_t{options.callers} * options.in_flight * options.batch;
  MLA_RETURN_IF_ERROR(CheckLimit("--batch", options.batch, "max_items", limits.max_items()));
  MLA_RETURN_IF_ERROR(CheckLimit("--heads", options.heads, "max_heads", limits.max_heads()));
  if (options.connections == 0) {  // A Decoder cuts what is longer.
    MLA_RETURN_IF_ERROR(CheckLimit("--query-tokens", options.query_tokens, "max_query_tokens",
                                   limits.max_query_tokens()));
  }
  MLA_RETURN_IF_ERROR(CheckLimit("--listed-rows", options.listed_rows, "max_listed_rows",
                                 limits.max_listed_rows()));
  const int64_t length = options.kv_len + appended;
  MLA_RETURN_IF_ERROR(CheckLimit(appended > 0 ? "--kv-len plus the appended tokens" : "--kv-len",
                                 length, "max_sequence_tokens", limits.max_sequence_tokens()));
  MLA_RETURN_IF_ERROR(
      CheckLimit("the number of sequences", sequences, "max_sequences", limits.max_sequences()));
  const int64_t pages = (length - 1) / std::max(1u, server.page_tokens()) + 1;
  return CheckLimit("the number of pages for all the sequences", sequences * pages, "free_pages",
                    static_cast<int64_t>(server.free_pages()));
}

absl::Status CheckIndexFits(const BenchOptions& options, int layers,
                            const v1::GetInfoResponse& server) {
  if (options.top_k == 0) return absl::OkStatus();
  if (options.listed_rows > 0) return absl::InvalidArgumentError("--top-k excludes --listed-rows");
  for (int layer = 0; layer < layers; ++layer) {
    if (HasIndexKeys(server, layer)) continue;
    return absl::InvalidArgumentError(absl::StrCat("--top-k needs index keys in layer ", layer,
                                                   ": start the server with --index-keys"));
  }
  const v1::Limits& limits = server.limits();
  MLA_RETURN_IF_ERROR(
      CheckLimit("--top-k", options.top_k, "max_listed_rows", limits.max_listed_rows()));
  return CheckLimit("--index-heads", options.index_heads, "max_index_heads",
                    limits.max_index_heads());
}

Samples MergeSamples(const std::deque<Caller>& callers) {
  Samples all;
  for (const auto list :
       {&Samples::call_us, &Samples::server_us, &Samples::queue_us, &Samples::copy_in_us,
        &Samples::kernel_us, &Samples::copy_out_us, &Samples::token_us}) {
    for (const Caller& caller : callers) {
      std::ranges::copy(caller.samples().*list, std::back_inserter(all.*list));
    }
    std::ranges::sort(all.*list);
  }
  return all;
}

}  // namespace

absl::StatusOr<BenchResult> RunBench(const std::string& target, const ClientOptions& client_options,
                                     const BenchOptions& options, const std::stop_token& stop) {
  if (options.query_tokens > options.kv_len) {
    return absl::InvalidArgumentError(absl::StrCat("--query-tokens is ", options.query_tokens,
                                                   ", above --kv-len of ", options.kv_len));
  }
  // Inline, the server could stop reading until a reply is taken, while the caller is still
  // sending.
  if (options.in_flight > 1 && (options.transport != Transport::kShared ||
                                options.connections > 0 || options.pause_ms > 0)) {
    return absl::InvalidArgumentError(
        "--in-flight above 1 needs --transport=shm, and neither --connections nor --pause-ms");
  }

  BenchResult result;
  MLA_ASSIGN_OR_RETURN(const Client first, Client::Connect(target, client_options));
  MLA_ASSIGN_OR_RETURN(result.server, first.GetInfo({.stop = stop}));
  const int layers = options.tokens > 0 ? std::max(1, static_cast<int>(result.server.layers())) : 1;
  const int rounds = options.tokens > 0 ? options.tokens : options.calls;
  const auto warmup_rounds =
      static_cast<int>((int64_t{options.warmup_calls} + layers - 1) / layers);
  const int64_t appended =
      options.tokens > 0 ? (int64_t{warmup_rounds} + rounds - 1) * options.query_tokens : 0;
  MLA_RETURN_IF_ERROR(CheckFits(options, appended, result.server));
  MLA_RETURN_IF_ERROR(CheckIndexFits(options, layers, result.server));
  const int64_t round_calls = int64_t{options.callers} * options.in_flight * layers;
  if (const int64_t most = round_calls * std::max(rounds, warmup_rounds); most > kMaxTimedCalls) {
    return absl::InvalidArgumentError(
        absl::StrCat("the callers would make ", most, " calls, expected at most ", kMaxTimedCalls));
  }

  std::deque<Caller> callers;
  callers.emplace_back(first, options, layers);
  while (std::ssize(callers) < options.callers) {
    MLA_ASSIGN_OR_RETURN(const Client client, Client::Connect(target, client_options));
    callers.emplace_back(client, options, layers);
  }

  MLA_ASSIGN_OR_RETURN(const RowShape shape, RowShapeOf(result.server));
  RandomVectors vectors(shape);
  MLA_RETURN_IF_ERROR(RunPhase(
      callers, "rows written", round_calls * options.batch * options.kv_len, stop,
      [&](Caller& caller, Phase& phase) { return caller.Prepare(result.server, vectors, phase); }));
  MLA_ASSIGN_OR_RETURN(result.error, callers.front().CheckAnswer(stop));

  const auto make_rounds = [&](const char* label, int count, int pause_ms) {
    return RunPhase(callers, label, round_calls * count, stop, [&](Caller& caller, Phase& phase) {
      return caller.MakeRounds(count, std::chrono::milliseconds(pause_ms), phase);
    });
  };
  MLA_RETURN_IF_ERROR(make_rounds("warm-up calls", warmup_rounds, 0));
  const std::clock_t cpu_begin = std::clock();
  MLA_RETURN_IF_ERROR(make_rounds("timed calls", rounds, options.pause_ms));
  result.cpu_seconds = static_cast<double>(std::clock() - cpu_begin) / CLOCKS_PER_SEC;

  const auto begin = std::ranges::min_element(callers, {}, &Caller::begin)->begin();
  const auto end = std::ranges::max_element(callers, {}, &Caller::end)->end();
  result.seconds = std::chrono::duration<double>(end - begin).count();
  result.samples = MergeSamples(callers);
  for (const Caller& caller : callers) {
    result.prefill_bytes_per_second += caller.prefill_bytes_per_second();
  }
  return result;
}

}  // namespace mla::cli
