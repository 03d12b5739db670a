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
#include <random>
#include <span>

#include "absl/strings/str_cat.h"
#include "client/cli/sequences.h"
#include "kernels/codec.h"
#include "kernels/reference/reference.h"
#include "kernels/status_macros.h"

namespace mla::cli {
namespace {

using Clock = std::chrono::steady_clock;

constexpr float kBenchSoftmaxScale = 1.0f / 24;
constexpr int64_t kMaxTimedCalls = 100'000'000;  // Each one's latency is kept.

// N(0,1) bf16 vectors, drawn once and handed out in a cycle.
class RandomVectors {
 public:
  RandomVectors() : codes_(kVectors * kRowValues) {
    std::mt19937 generator(1);
    std::normal_distribution<float> normal;
    for (uint16_t& code : codes_) code = FloatToBf16(normal(generator));
  }

  v1::Tensor Take(int64_t count) {
    v1::Tensor tensor;
    tensor.set_dtype(v1::DTYPE_BF16);
    tensor.mutable_data()->reserve(count * DataBytes(DType::kBf16));
    const int64_t first = next_.fetch_add(count);
    for (int64_t i = first; i < first + count; ++i) {
      tensor.mutable_data()->append(
          reinterpret_cast<const char*>(&codes_[i % kVectors * kRowValues]),
          DataBytes(DType::kBf16));
    }
    return tensor;
  }

 private:
  static constexpr int64_t kVectors = 1021;  // A prime, so that no two sequences are in phase.
  std::vector<uint16_t> codes_;
  std::atomic<int64_t> next_ = 0;
};

// Its request is built once, so that a timed call costs only what gRPC does.
struct Caller {
  explicit Caller(const Client& connection) : client(connection), sequences(connection) {}

  Client client;
  TemporarySequences sequences;
  v1::DecodeRequest request;
  std::vector<float> latencies_us;
  Clock::time_point begin;
  Clock::time_point end;
};

// A caller's view of one phase of the benchmark.
struct Phase {
  std::stop_token stop;
  std::atomic<int64_t>& done;  // Counts for all callers.
};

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

absl::Status CheckFits(const BenchOptions& options, const v1::GetInfoResponse& server) {
  const v1::Limits& limits = server.limits();
  const int64_t sequences = int64_t{options.callers} * options.batch;
  MLA_RETURN_IF_ERROR(CheckLimit("--batch", options.batch, "max_items", limits.max_items()));
  MLA_RETURN_IF_ERROR(CheckLimit("--heads", options.heads, "max_heads", limits.max_heads()));
  MLA_RETURN_IF_ERROR(CheckLimit("--query-tokens", options.query_tokens, "max_query_tokens",
                                 limits.max_query_tokens()));
  MLA_RETURN_IF_ERROR(
      CheckLimit("--kv-len", options.kv_len, "max_sequence_tokens", limits.max_sequence_tokens()));
  MLA_RETURN_IF_ERROR(
      CheckLimit("--callers times --batch", sequences, "max_sequences", limits.max_sequences()));
  const int64_t pages = (options.kv_len - 1) / std::max(1u, server.page_tokens()) + 1;
  return CheckLimit("the number of pages for --callers times --batch times --kv-len",
                    sequences * pages, "free_pages", static_cast<int64_t>(server.free_pages()));
}

absl::Status Prefill(Caller& caller, Phase& phase, RandomVectors& vectors,
                     const BenchOptions& options) {
  const auto rows = [&](int64_t /*first*/, int64_t count) {
    phase.done += count;
    return vectors.Take(count);
  };
  v1::DecodeRequest& request = caller.request;
  for (int i = 0; i < options.batch; ++i) {
    v1::DecodeItem& item = *request.add_items();
    MLA_ASSIGN_OR_RETURN(*item.mutable_sequence_id(),
                         caller.sequences.Add(options.kv_len, rows, phase.stop));
    item.set_query_tokens(options.query_tokens);
    item.set_new_rows(options.query_tokens);
    item.set_position(options.kv_len - options.query_tokens);
  }
  const int64_t tokens = int64_t{options.batch} * options.query_tokens;
  request.set_heads(options.heads);
  request.set_softmax_scale(kBenchSoftmaxScale);
  *request.mutable_query() = vectors.Take(tokens * options.heads);
  *request.mutable_new_rows() = vectors.Take(tokens);
  return absl::OkStatus();
}

std::vector<double> ValuesOf(const v1::Tensor& tensor, size_t max_bytes = std::string::npos) {
  const auto bytes = [](const std::string& text, size_t count) {
    return std::span(reinterpret_cast<const uint8_t*>(text.data()), std::min(text.size(), count));
  };
  return reference::Decode(static_cast<DType>(tensor.dtype()), bytes(tensor.data(), max_bytes),
                           bytes(tensor.scales(), std::string::npos));
}

// Makes the caller's call once, and returns the error of its first query token against float64
// attention over the rows as stored. To bound the work, that token sees at most 8,192 rows.
absl::StatusOr<double> CheckAnswer(const Caller& caller, const BenchOptions& options,
                                   const std::stop_token& stop) {
  v1::DecodeRequest request = caller.request;
  v1::ReadKvRequest read;
  read.set_sequence_id(request.items(0).sequence_id());
  read.set_count(std::min(options.kv_len, 8192));
  request.mutable_items(0)->mutable_visible_rows()->Resize(options.query_tokens, read.count());
  MLA_ASSIGN_OR_RETURN(const auto answer, caller.client.Decode(request, {.stop = stop}));
  MLA_ASSIGN_OR_RETURN(const auto stored, caller.client.ReadKv(read, {.stop = stop}));

  const size_t token_bytes = options.heads * sizeof(uint16_t);
  const reference::Answer expected =
      reference::Attend(ValuesOf(request.query(), token_bytes * kRowValues),
                        ValuesOf(stored.rows()), kBenchSoftmaxScale);
  const double error = reference::WorstQueryError(
      ValuesOf(answer.output(), token_bytes * kLatentValues), expected.output);
  if (error <= reference::kDefaultBound) return error;
  return absl::DataLossError(absl::StrCat("the server's answer is wrong: its error is ", error,
                                          ", above the bound of ", reference::kDefaultBound));
}

absl::Status MakeCalls(Caller& caller, Phase& phase, int calls) {
  caller.latencies_us.clear();
  caller.latencies_us.reserve(calls);
  caller.begin = caller.end = Clock::now();
  for (int call = 0; call < calls; ++call) {
    const Clock::time_point begin = caller.end;
    MLA_RETURN_IF_ERROR(caller.client.Decode(caller.request, {.stop = phase.stop}).status());
    caller.end = Clock::now();
    caller.latencies_us.push_back(
        std::chrono::duration<float, std::micro>(caller.end - begin).count());
    phase.done.fetch_add(1, std::memory_order_relaxed);
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<BenchResult> RunBench(const std::string& target, const ClientOptions& client_options,
                                     const BenchOptions& options, const std::stop_token& stop) {
  if (options.query_tokens > options.kv_len) {
    return absl::InvalidArgumentError(absl::StrCat("--query-tokens is ", options.query_tokens,
                                                   ", above --kv-len of ", options.kv_len));
  }
  const int64_t most_calls =
      int64_t{options.callers} * std::max(options.calls, options.warmup_calls);
  if (most_calls > kMaxTimedCalls) {
    return absl::InvalidArgumentError(absl::StrCat("the callers would make ", most_calls,
                                                   " calls, expected at most ", kMaxTimedCalls));
  }

  BenchResult result;
  std::deque<Caller> callers;
  while (std::ssize(callers) < options.callers) {
    MLA_ASSIGN_OR_RETURN(const Client client, Client::Connect(target, client_options));
    if (callers.empty()) {
      MLA_ASSIGN_OR_RETURN(result.server, client.GetInfo({.stop = stop}));
      MLA_RETURN_IF_ERROR(CheckFits(options, result.server));
    }
    callers.emplace_back(client);
  }

  RandomVectors vectors;
  MLA_RETURN_IF_ERROR(RunPhase(
      callers, "rows written", int64_t{options.callers} * options.batch * options.kv_len, stop,
      [&](Caller& caller, Phase& phase) { return Prefill(caller, phase, vectors, options); }));
  MLA_ASSIGN_OR_RETURN(result.error, CheckAnswer(callers.front(), options, stop));

  const auto make_calls = [&](const char* label, int calls) {
    return RunPhase(callers, label, int64_t{options.callers} * calls, stop,
                    [&](Caller& caller, Phase& phase) { return MakeCalls(caller, phase, calls); });
  };
  MLA_RETURN_IF_ERROR(make_calls("warm-up calls", options.warmup_calls));
  const std::clock_t cpu_begin = std::clock();
  MLA_RETURN_IF_ERROR(make_calls("timed calls", options.calls));
  result.cpu_seconds = static_cast<double>(std::clock() - cpu_begin) / CLOCKS_PER_SEC;

  const auto begin = std::ranges::min_element(callers, {}, &Caller::begin)->begin;
  const auto end = std::ranges::max_element(callers, {}, &Caller::end)->end;
  result.seconds = std::chrono::duration<double>(end - begin).count();
  for (const Caller& caller : callers) {
    result.latencies_us.insert(result.latencies_us.end(), caller.latencies_us.begin(),
                               caller.latencies_us.end());
  }
  std::ranges::sort(result.latencies_us);
  return result;
}

}  // namespace mla::cli
