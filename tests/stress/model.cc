// Random histories from concurrent callers in one small cache, checked against a model.
#include <algorithm>
#include <deque>
#include <numeric>

#include "absl/strings/str_split.h"
#include "tests/stress/commands.h"
#include "tests/stress/leaks.h"
#include "tests/stress/rounds.h"

namespace mla::stress {
namespace {

// Those of 8,000 rows take several steps to write, read or bring back, and split their attention.
constexpr std::array<Round, 11> kRounds = {{{{KvFormat::kFp8, 16, 72, true, 0b10}, 0.15},
                                            {{KvFormat::kBf16, 1, 24, true, 0b11}, 0.15},
                                            {{KvFormat::kMxfp4, 4, 40, true, 0b01}, 0.15},
                                            {{KvFormat::kBf16, 32, 100, false}, 0.05},
                                            {{KvFormat::kFlashMla, 64, 160, true}, 0.05},
                                            {{KvFormat::kMxfp4, 256, 520, false, 0b11}, 0.045},
                                            {{KvFormat::kFp8, 64, 8000, true, 0b10}, 0.003},
                                            {{KvFormat::kMxfp4, 8, 48, true, 0b01, 1}, 0.2},
                                            {{KvFormat::kBf16, 8, 40, false, 0b00, 5}, 0.1},
                                            {{KvFormat::kFp8, 16, 100, true, 0b11, 2}, 0.1},
                                            {{KvFormat::kFp8, 64, 8000, true, 0b10, 5}, 0.002}}};
constexpr int kPhases = 5;  // In a round. No call is abandoned in the first.

const Coverage kCoverage = {
    {"CreateSequence ", {"OK", "ALREADY_EXISTS"}},
    {"ForkSequence ", {"OK", "ALREADY_EXISTS", "ABORTED", "OUT_OF_RANGE"}},
    {"GetSequence ", {"OK", "NOT_FOUND"}},
    {"TruncateSequence ", {"OK", "NOT_FOUND", "ABORTED"}},
    {"AttachSequence ", {"OK", "ABORTED"}},
    {"RenewLeases ", {"OK"}},
    {"ReleaseSequence ", {"OK", "ABORTED"}},
    {"ReservePages ", {"OK", "ABORTED", "RESOURCE_EXHAUSTED"}},
    {"ListSequences ", {"OK"}},
    {"PublishPages ", {"OK", "NOT_FOUND", "ABORTED"}},
    {"FindPages ", {"OK"}},
    {"KeyPages ", {"OK"}},
    {"FetchSequences ", {"OK", "NOT_FOUND", "ABORTED"}},
    {"WriteKv ",
     {"OK", "NOT_FOUND", "ABORTED", "FAILED_PRECONDITION", "RESOURCE_EXHAUSTED",
      "in shared memory"}},
    {"ReadKv ", {"OK", "NOT_FOUND", "ABORTED", "OUT_OF_RANGE", "in shared memory"}},
    {"CreateSequences ", {"OK"}},
    {"ForkSequences ", {"OK"}},
    {"TruncateSequences ", {"OK", "NOT_FOUND", "ABORTED"}},
    {"ReleaseSequences ", {"OK"}},
    {"WriteKvBatch ",
     {"OK", "NOT_FOUND", "ABORTED", "FAILED_PRECONDITION", "RESOURCE_EXHAUSTED",
      "in shared memory"}},
    {"ReadKvBatch ", {"OK", "NOT_FOUND", "ABORTED", "OUT_OF_RANGE", "in shared memory"}},
    {"KeepPaths ", {"OK", "NOT_FOUND", "ABORTED", "OUT_OF_RANGE"}},
    {"Decode ",
     {"OK", "NOT_FOUND", "ABORTED", "FAILED_PRECONDITION", "OUT_OF_RANGE", "RESOURCE_EXHAUSTED",
      "in shared memory"}},
    {"DecodeStream ",
     {"OK", "NOT_FOUND", "FAILED_PRECONDITION", "OUT_OF_RANGE", "RESOURCE_EXHAUSTED"}},
    {"direct ", {"OK", "NOT_FOUND", "FAILED_PRECONDITION", "UNAVAILABLE"}},
    {"abandoned ", {"CANCELLED", "DEADLINE_EXCEEDED", "UNAVAILABLE", "stream"}},
    {"",
     {"dense item", "sparse item", "float32 item", "tree item", "long item", "item with sinks",
      "reader", "late reader", "reader of replaced rows", "retry", "duplicate", "duplicate, late",
      "fenced out", "ran unheard", "read of index keys", "indexed item", "indexed tree item",
      "token that chose", "token with no choice"}},
    {"keys: ",
     {"whole prefix found", "prefix gone", "prefix that outlived its sequences",
      "page published under another key", "partial page found", "uneven layers found", "moved page",
      "exact own_pages of a sharer", "cached page that gave way"}},
    {"tiers: ",
     {"page moved out", "page brought back", "published page on the host", "published page dropped",
      "no room to come back"}}};

// The server counts each answer that was heard, and at most one for each call that was sent. Until
// a call has been abandoned, that leaves it no slack.
void CheckCallCounts(const Server& server, const std::deque<RandomCaller>& callers) {
  Tally tally;
  AddTallies(callers, tally);
  Tally answered;
  for (const auto& [series, value] : ScrapeAll(server)) {
    const std::vector<std::string> parts = absl::StrSplit(series, '"');
    if (parts[0] != "mla_calls_total{method=" || parts[1] == "GetInfo") continue;
    const std::string name = parts[1] + " " + parts[3];
    const int64_t count = std::llround(value);
    Require(count >= tally[name], "mla_calls_total has ", count, " of ", name,
            ", but callers heard ", tally[name]);
    answered[parts[1]] += count;
  }
  Require(!answered.empty(), "mla_calls_total is missing");
  for (const auto& [method, count] : answered) {
    Require(count <= tally[method + " sent"], "the server answered ", method, " ", count,
            " times, but it was sent ", tally[method + " sent"], " times");
  }
}

// A page is listed once for each sequence that holds it. An abandoned call may still be on its way,
// and change the figures between two looks at them.
void CheckPages(const Server& server, std::deque<RandomCaller>& callers, int64_t total_pages) {
  double listed = 0;
  double used = 0;
  double shared = 0;
  const bool add_up = Eventually([&] {
    listed = 0;
    for (RandomCaller& caller : callers) listed += static_cast<double>(caller.CheckAll());
    const Metrics metrics = ScrapeAll(server);
    const double on_device = metrics.at("mla_pages_used");
    used = on_device + metrics.at(Resting("held", "host"));
    shared = metrics.at("mla_pages_shared");
    // These count as free, as far as the host has room for them.
    const double idle = metrics.at(Resting("held", "device"));
    return on_device + metrics.at("mla_pages_free") == static_cast<double>(total_pages) &&
           listed >= used + shared &&
           listed <= used + idle + shared * (RandomCaller::kMaxSequences - 1);
  });
  Require(add_up, "sequences list ", listed, " pages, but ", used, " are used and ", shared,
          " of those are shared");
}

void RunRound(const CacheShape& shape, int64_t steps, const ModelOptions& options,
              uint64_t first_seed, Tally& total) {
  Server server(shape.Flags(options.callers));
  const Metrics empty = ScrapeAll(server);
  const auto pages = static_cast<int64_t>(empty.at("mla_pages_free"));
  {
    std::deque<RandomCaller> callers;
    for (int i = 0; i < options.callers; ++i) callers.emplace_back(server, shape, first_seed + i);
    for (int phase = 0; phase < kPhases; ++phase) {
      InParallel(options.callers, [&](int i) {
        for (int64_t step = 0; step < steps; ++step) callers[i].Step(/*may_abandon=*/phase > 0);
      });
      CheckPages(server, callers, pages);
      CheckCallCounts(server, callers);
      if (phase > 0) continue;
      for (RandomCaller& caller : callers) caller.CheckFreePagesAlone();
    }
    for (RandomCaller& caller : callers) caller.ReleaseAll();
    CheckPages(server, callers, pages);
    CheckFreePagesCanBeTaken(server, shape, total);
    AddTallies(callers, total);
  }
  if (shape.HasHostTier()) AddTierCounts(server, total);
  CheckNothingIsHeld(server, empty);
  for (const char* gauge : {"mla_streams", "mla_shared_regions", "mla_connections"}) {
    server.AwaitMetric(gauge, 0);
  }
  server.Stop();
}

}  // namespace

void RunModel(const ModelOptions& options) {
  RunRounds(options, kRounds, kCoverage,
            [&](const CacheShape& shape, int64_t operations, uint64_t seed, Tally& total) {
              const int64_t at_once = options.callers * kPhases;
              const int64_t steps = (operations + at_once - 1) / at_once;
              RunRound(shape, steps, options, seed, total);
              return steps * at_once;
            });
}

}  // namespace mla::stress
