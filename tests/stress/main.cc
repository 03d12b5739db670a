// mla-stress: puts a real mla-server under load, and exits with 1 if it breaks a promise.
#include <grpc/grpc.h>
#include <sys/resource.h>

#include <CLI/CLI.hpp>
#include <csignal>

#include "absl/synchronization/mutex.h"
#include "tests/stress/commands.h"
#include "tests/stress/harness.h"

namespace mla::stress {
namespace {

// A subcommand, and the options that it is run with.
template <typename Options>
class Command {
 public:
  Command(CLI::App& app, const char* name, const char* help, void (*run)(const Options&))
      : command_(app.add_subcommand(name, help)) {
    command_->callback([run, options = options_] { run(*options); });
  }

  template <typename Value>
  Command& Number(const char* name, Value Options::* field, const char* help) {
    command_->add_option(name, (*options_).*field, help)
        ->capture_default_str()
        ->check(CLI::Range(1e-3, 1e12).description(""));
    return *this;
  }

  Command& Text(const char* name, std::string Options::* field, const char* help) {
    command_->add_option(name, (*options_).*field, help);
    return *this;
  }

  Command& Switch(const char* name, bool Options::* field, const char* help) {
    command_->add_flag(name, (*options_).*field, help);
    return *this;
  }

 private:
  CLI::App* command_;
  std::shared_ptr<Options> options_ = std::make_shared<Options>();
};

void AddCommands(CLI::App& app) {
  for (Command command :
       {Command(app, "model", "Check random histories from concurrent callers against a model",
                RunModel),
        Command(app, "restarts", "The same on a server with a store, which is stopped and killed",
                RunRestarts)}) {
    command.Number("--operations", &ModelOptions::operations, "Of all callers together")
        .Number("--callers", &ModelOptions::callers, "Each has a thread and a connection")
        .Number("--seed", &ModelOptions::seed,
                "Fixes the dice, but not how the callers interleave");
  }
  Command(app, "memory", "Check the bound on memory under the most costly requests", RunMemory)
      .Number("--callers", &MemoryOptions::callers, "That send at once")
      .Number("--connections", &MemoryOptions::connections, "That they share")
      .Number("--volleys", &MemoryOptions::volleys, "How often all send the largest message")
      .Number("--queue-mib", &MemoryOptions::queue_mib, "The server's --queue-bytes")
      .Number("--receive-mib", &MemoryOptions::receive_mib, "The server's --receive-bytes")
      .Number("--rpc-threads", &MemoryOptions::rpc_threads, "The server's --rpc-threads")
      .Text("--only", &MemoryOptions::only, "Run just the cases whose names have this in them");
  Command(app, "limits", "Check refusals of streams, watches, connections and sequences", RunLimits)
      .Number("--prompt-seconds", &LimitsOptions::prompt_seconds, "The most a refusal may take");
  Command(app, "scaling", "Check time and memory at ten times the rows and sequences", RunScaling)
      .Number("--rows", &ScalingOptions::rows, "The shorter length")
      .Number("--sequences", &ScalingOptions::sequences, "The smaller number")
      .Number("--repeats", &ScalingOptions::repeats, "Each time is the best of this many");
  Command(app, "overload", "Check useful throughput and refusals above capacity", RunOverload)
      .Number("--seconds", &OverloadOptions::seconds, "Of each measurement")
      .Number("--rounds", &OverloadOptions::rounds, "The median round is judged")
      .Number("--load", &OverloadOptions::load, "What is offered, as a multiple of the capacity")
      .Number("--deadline-ms", &OverloadOptions::deadline_ms, "A later answer is of no use")
      .Number("--least-share", &OverloadOptions::least_share,
              "Of the capacity, to be kept. 0 is 0.9, or 0.8 with --small-calls")
      .Switch("--by-device-time", &OverloadOptions::by_device_time,
              "Judge the useful share of the device's time, for a cpu that has other work")
      .Switch("--small-calls", &OverloadOptions::small_calls,
              "Overload two RPC threads and not the device, through the C++ client's own limit");
  Command(app, "starvation", "Check a small caller's latency beside huge calls", RunStarvation)
      .Number("--seconds", &StarvationOptions::seconds, "For each kind of huge call")
      .Number("--most-ms", &StarvationOptions::most_ms, "For nine in ten of the small calls");
  Command(app, "soak", "Check that memory, descriptors and latency stay flat under churn", RunSoak)
      .Number("--minutes", &SoakOptions::minutes, "How long to run")
      .Number("--callers", &SoakOptions::callers, "Each has a thread and a connection")
      .Number("--rate", &SoakOptions::rate, "Operations a second, of all callers together")
      .Switch("!--ignore-latency", &SoakOptions::judge_latency,
              "For a machine that has other work");
}

void PrepareProcess() {
  std::signal(SIGPIPE, SIG_IGN);
  rlimit files = {};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  grpc_init();  // Or gRPC would stop and start again between one server and the next.
}

}  // namespace
}  // namespace mla::stress

int main(int argc, char** argv) {
  CLI::App app("Stresses the mla-server that lies beside it, on $MLA_TEST_BACKEND or else cpu.",
               "mla-stress");
  app.require_subcommand(1);
  mla::stress::AddCommands(app);
  mla::stress::PrepareProcess();
  CLI11_PARSE(app, argc, argv);
  return mla::stress::PromisesHeld() ? EXIT_SUCCESS : EXIT_FAILURE;
}
