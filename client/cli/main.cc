// mla-client: flags, and the exit status.
#include <malloc.h>

#include <CLI/CLI.hpp>
#include <chrono>
#include <cstdlib>
#include <iostream>
#include <limits>

#include "absl/synchronization/mutex.h"
#include "client/cli/bench.h"
#include "client/cli/decode.h"
#include "client/cli/interrupt.h"
#include "client/cli/report.h"
#include "kernels/names.h"
#include "kernels/status_macros.h"

namespace mla::cli {
namespace {

constexpr int kUsageExit = 2;

struct Flags {
  std::string target = "127.0.0.1:50051";
  int timeout_ms = static_cast<int>(ClientOptions().call_timeout.count());
  int connect_timeout_ms = static_cast<int>(ClientOptions().connect_timeout.count());
  bool json = false;
  std::string precision = "default";
  std::string transport = "unary";
  DecodeOptions decode;
  BenchOptions bench;
};

void AddCount(CLI::App& app, const char* name, int& count, const char* help, int least = 1) {
  app.add_option(name, count, help)
      ->capture_default_str()
      ->check(CLI::Range(least, std::numeric_limits<int>::max()).description(""));
}

CLI::App& AddCommand(CLI::App& app, Flags& flags, const char* name, const char* help) {
  CLI::App& command = *app.add_subcommand(name, help);
  command.add_option("--target", flags.target, "The server: HOST:PORT or unix:PATH")
      ->capture_default_str();
  AddCount(command, "--timeout-ms", flags.timeout_ms, "The deadline of each call");
  AddCount(command, "--connect-timeout-ms", flags.connect_timeout_ms,
           "How long to wait for the server's first answer");
  return command;
}

void DeclareFlags(CLI::App& app, Flags& flags) {
  app.set_version_flag("--version", "mla-client " MLA_VERSION);
  app.require_subcommand(0, 1);
  app.add_option("--target", flags.target)->group("");  // It may also precede the command.

  AddCommand(app, flags, "info", "Show a server's backend, cache and limits")
      .add_flag("--json", flags.json, "Print one JSON object");

  CLI::App& decode = AddCommand(app, flags, "decode", "Attend from .npy files to .npy files");
  decode
      .add_option("--query", flags.decode.query_path,
                  "(heads, 576), (tokens, heads, 576) or (batch, tokens, heads, 576). Tokens are "
                  "causal: the last sees every row")
      ->required();
  decode
      .add_option("--rows", flags.decode.rows_path,
                  "(length, 576) or (length, 1, 576), after the batch axis if the query has one")
      ->required();
  decode
      .add_option("--softmax-scale", flags.decode.softmax_scale,
                  "The model's own; DeepSeek-V3's is 0.135234")
      ->required();
  decode.add_option("--output", flags.decode.output_path, "float32 (..., heads, 512)")->required();
  decode.add_option("--lse", flags.decode.lse_path, "Also the log-sum-exp: float32 (..., heads)");
  decode.add_option("--precision", flags.precision, "How coarsely the server may round")
      ->capture_default_str()
      ->check(CLI::IsMember(PrecisionsByName()));

  CLI::App& bench = AddCommand(app, flags, "bench", "Measure latency and throughput under load");
  bench
      .add_option("--transport", flags.transport,
                  "A call for each decode, a stream, or a stream with shared memory")
      ->capture_default_str()
      ->check(CLI::IsMember(TransportsByName()));
  AddCount(bench, "--callers", flags.bench.callers, "Concurrent callers, each with a connection");
  AddCount(bench, "--batch", flags.bench.batch, "Sequences in each call");
  AddCount(bench, "--kv-len", flags.bench.kv_len, "Rows of each sequence");
  AddCount(bench, "--heads", flags.bench.heads, "Query heads");
  AddCount(bench, "--query-tokens", flags.bench.query_tokens, "Tokens of each sequence in a call");
  AddCount(bench, "--calls", flags.bench.calls, "Timed calls by each caller");
  AddCount(bench, "--tokens", flags.bench.tokens,
           "In place of --calls, time whole tokens: a call for each of the server's layers", 0);
  bench.get_option("--tokens")->excludes("--calls");
  AddCount(bench, "--pause-ms", flags.bench.pause_ms, "Idle time before each timed call or token",
           0);
  AddCount(bench, "--warmup-calls", flags.bench.warmup_calls, "Untimed calls by each caller", 0);
  bench.add_flag("--json", flags.json, "Print one JSON object");
}

absl::Status RunCommand(const std::string& command, Flags& flags, const std::stop_token& stop) {
  const ClientOptions options = {
      .connect_timeout = std::chrono::milliseconds(flags.connect_timeout_ms),
      .call_timeout = std::chrono::milliseconds(flags.timeout_ms)};
  const ReportStyle style = flags.json ? ReportStyle::kJson : ReportStyle::kText;
  if (command == "decode") {
    flags.decode.precision = static_cast<v1::Precision>(PrecisionsByName().at(flags.precision));
    return DecodeFiles(flags.target, options, flags.decode, stop);
  }
  if (command == "bench") {
    flags.bench.transport = TransportsByName().at(flags.transport);
    MLA_ASSIGN_OR_RETURN(const auto result, RunBench(flags.target, options, flags.bench, stop));
    std::cout << BenchReport(flags.bench, result, style);
  } else {
    MLA_ASSIGN_OR_RETURN(const Client client, Client::Connect(flags.target, options));
    MLA_ASSIGN_OR_RETURN(const auto info, client.GetInfo({.stop = stop}));
    std::cout << InfoReport(info, style);
  }
  return std::cout.flush() ? absl::OkStatus() : absl::DataLossError("cannot write to stdout");
}

// Keeps the client's own cost out of its measurements.
void TuneProcess() {
  // Debian's Abseil otherwise records every lock that gRPC takes in one global graph.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
#ifdef __GLIBC__
  // Otherwise each large message is mapped, faulted in and unmapped again.
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 1 << 30);
  mallopt(M_TOP_PAD, 64 << 20);
#endif
}

int Main(int argc, char** argv) {
  CLI::App app("Calls an mla-server", "mla-client");
  Flags flags;
  DeclareFlags(app, flags);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? EXIT_SUCCESS : kUsageExit;
  }
  if (app.get_subcommands().empty()) {
    std::cerr << app.help();
    return kUsageExit;
  }

  TuneProcess();
  absl::Status status;
  try {
    status = RunCommand(app.get_subcommands()[0]->get_name(), flags, StopOnInterrupt());
  } catch (const std::bad_alloc&) {  // Uncaught, it would skip the release of the sequences.
    status = absl::ResourceExhaustedError("out of memory");
  }
  DieIfInterrupted();
  if (status.ok()) return EXIT_SUCCESS;
  std::cerr << "mla-client: " << status << "\n";
  return EXIT_FAILURE;
}

}  // namespace
}  // namespace mla::cli

int main(int argc, char** argv) { return mla::cli::Main(argc, argv); }
