// mla-client: runs the command, and gives the exit status.
#include <malloc.h>

#include <cstdlib>
#include <iostream>

#include "absl/synchronization/mutex.h"
#include "client/cli/admin.h"
#include "client/cli/flags.h"
#include "client/cli/interrupt.h"
#include "client/cli/report.h"
#include "client/cli/save.h"
#include "kernels/base/status_macros.h"

namespace mla::cli {
namespace {

// Returns the exit status of a command that got its answer.
absl::StatusOr<int> RunCommand(const Flags& flags, const std::stop_token& stop) {
  const ReportStyle style = flags.json ? ReportStyle::kJson : ReportStyle::kText;
  if (flags.command == "decode") {
    MLA_RETURN_IF_ERROR(DecodeFiles(flags.target, flags.client, flags.decode, stop));
    return EXIT_SUCCESS;
  }
  if (flags.command == "bench") {
    MLA_ASSIGN_OR_RETURN(const auto result,
                         RunBench(flags.target, flags.client, flags.bench, stop));
    std::cout << BenchReport(flags.bench, result, style);
    return EXIT_SUCCESS;
  }
  if (flags.command == "health") {
    MLA_ASSIGN_OR_RETURN(const bool serving,
                         Client::CheckHealthAt(flags.target, flags.service, flags.client));
    std::cout << (serving ? "SERVING\n" : "NOT_SERVING\n");
    return serving ? EXIT_SUCCESS : EXIT_FAILURE;
  }

  MLA_ASSIGN_OR_RETURN(const Client client, Client::Connect(flags.target, flags.client));
  if (flags.command == "drain") {
    MLA_ASSIGN_OR_RETURN(uint32_t left, SetDraining(client, !flags.resume, stop));
    if (flags.wait && left > 0) {
      MLA_RETURN_IF_ERROR(WaitUntilDrained(client, flags.client.connect_timeout, stop));
      left = 0;
    }
    std::cout << DrainReport(!flags.resume, left);
  } else if (flags.command == "save") {
    MLA_ASSIGN_OR_RETURN(const auto save, SaveAndWait(client, flags.client.connect_timeout, stop));
    std::cout << SaveReport(save, style) << std::flush;
    if (!save.error().empty()) return absl::DataLossError("the save is not whole: " + save.error());
  } else if (flags.command == "list") {
    MLA_ASSIGN_OR_RETURN(const auto sequences, ListAll(client, flags.prefix, stop));
    std::cout << ListReport(client, sequences, style);
  } else if (flags.command == "release") {
    const auto [sequences, outcome] = ReleaseChosen(client, flags.release, stop);
    if (outcome.ok() || !sequences.empty()) {
      std::cout << ListReport(client, sequences, style) << std::flush;
    }
    MLA_RETURN_IF_ERROR(outcome);
  } else {
    MLA_ASSIGN_OR_RETURN(const auto info, client.GetInfo({.stop = stop}));
    std::cout << InfoReport(info, style);
  }
  return EXIT_SUCCESS;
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
  const std::variant<Flags, int> parsed = ParseFlags(argc, argv);
  if (const int* exit_status = std::get_if<int>(&parsed)) return *exit_status;

  TuneProcess();
  absl::StatusOr<int> result;
  try {
    result = RunCommand(std::get<Flags>(parsed), StopOnInterrupt());
  } catch (const std::bad_alloc&) {  // Uncaught, it would skip the release of the sequences.
    result = absl::ResourceExhaustedError("out of memory");
  }
  if (result.ok() && !std::cout.flush()) result = absl::DataLossError("cannot write to stdout");
  DieIfInterrupted();
  if (!result.ok()) {
    std::cerr << "mla-client: "
              << result.status().ToString(absl::StatusToStringMode::kWithNoExtraData) << "\n";
  }
  return result.value_or(EXIT_FAILURE);
}

}  // namespace
}  // namespace mla::cli

int main(int argc, char** argv) { return mla::cli::Main(argc, argv); }
