// Random histories from concurrent callers in one small cache, checked against a model.
#include <algorithm>
#include <deque>
#include <numeric>

#include "absl/strings/str_split.h"
#include "kernels/rows/names.h"
#include "tests/stress/commands.h"
#include "tests/stress/random_caller.h"

namespace mla::stress {
namespace {

struct Round {
  CacheShape shape;
  double share;  // Of all operations.
};

// Those of 8,000 rows take several steps to write, read or bring back, and split their attention.
constexpr std::array<Round, 11> kRounds = {{{{KvFormat::kFp8, 16, 72, true, 0b10}, 0.15},
                                            {{KvFormat::kBf16, 1, 24, true, 0b11}, 0.15},
                                            {{KvFormat::kMxfp4, 4, 40, true, 0b01}, 0.15},
                                            {{KvFormat::kBf16, 32, 100, false}, 0.05},
                                            {{KvFormat::kFp8, 64, 160, true}, 0.05},
                                            {{KvFormat::kMxfp4, 256, 520, false, 0b11}, 0.045},
                                            {{KvFormat::kFp8, 64, 8000, true, 0b10}, 0.003},
                                            {{KvFormat::kMxfp4, 8, 48, true, 0b01, 1}, 0.2},
                                            {{KvFormat::kBf16, 8, 40, false, 0b00, 5}, 0.1},
                                            {{KvFormat::kFp8, 16, 100, true, 0b11, 2}, 0.1},
                                            {{KvFormat::kFp8, 64, 8000, true, 0b10, 5}, 0.002}}};
constexpr int kPhases = 5;  // In a round. No call is abandoned in the first.

// Each of these must have happened, or the run has not shown what it claims to.
const std::map<std::string, std::vector<std::string>> kCoverage = {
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

// Every series, as of one moment.
std::map<std::string, double> ScrapeAll(const Server& server) {
  std::map<std::string, double> values;
  for (const std::string& line :
       std::vector<std::string>(absl::StrSplit(Must(server.process().Scrape()), '\n'))) {
    if (!line.starts_with("mla_")) continue;
    const size_t space = line.rfind(' ');
    values[line.substr(0, space)] = std::stod(line.substr(space));
  }
  return values;
}

std::string Resting(const char* kind, const char* tier) {
  return absl::StrFormat(R"(mla_resting_pages{kind="%s",tier="%s"})", kind, tier);
}

void AddTierCounts(const Server& server, Tally& tally) {
  const std::map<std::string, double> metrics = ScrapeAll(server);
  const auto add = [&](const char* name, const std::string& series, double unit = 1) {
    tally[absl::StrCat("tiers: ", name)] += std::llround(metrics.at(series) / unit);
  };
  const double page = metrics.at("mla_page_bytes");
  add("page moved out", R"(mla_host_tier_bytes_total{direction="out"})", page);
  add("page brought back", R"(mla_host_tier_bytes_total{direction="in"})", page);
  add("published page on the host", Resting("published", "host"));
  add("published page dropped", "mla_prefix_pages_evicted_total");
}

void AddTallies(const std::deque<RandomCaller>& callers, Tally& total) {
  for (const RandomCaller& caller : callers) {
    for (const auto& [name, count] : caller.tally()) total[name] += count;
  }
}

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
    const std::map<std::string, double> metrics = ScrapeAll(server);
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

// Published pages that no sequence holds must give way, to the last one, and so none has leaked.
void CheckFreePagesCanBeTaken(const Server& server, const CacheShape& shape, Tally& tally) {
  const Client client = server.Connect();
  Must(client.CreateSequence("hog"));
  v1::GetInfoResponse before;
  const bool taken = Eventually([&] {
    Must(client.ReservePages("hog", 0));
    before = Must(client.GetInfo());
    if (!client.ReservePages("hog", before.free_pages() * shape.page_tokens).ok()) return false;
    const v1::GetInfoResponse after = Must(client.GetInfo());
    return after.free_pages() == 0 && after.cached_pages() == 0;
  });
  Require(taken, "of ", before.free_pages(), " free pages, some cannot be reserved");
  Require(shape.prefix_cache || before.cached_pages() == 0, "pages are cached without the flag");
  tally["keys: cached page that gave way"] += static_cast<int64_t>(before.cached_pages());
  Must(client.ReleaseSequence("hog"));
}

void RunRound(const CacheShape& shape, int64_t steps, const ModelOptions& options,
              uint64_t first_seed, Tally& total) {
  Server server(shape.Flags(options.callers));
  const auto pages = static_cast<int64_t>(server.Metric("mla_pages_free"));
  const double table_entries = server.Metric("mla_page_table_entries_free");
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
  server.AwaitMetric(Resting("held", "host"), 0);
  server.AwaitMetric("mla_pages_free", static_cast<double>(pages));
  server.AwaitMetric("mla_page_table_entries_free", table_entries);
  for (const char* gauge : {"mla_sequences", "mla_queue_bytes", "mla_streams", "mla_shared_regions",
                            "mla_connections", "mla_waiting_readers"}) {
    server.AwaitMetric(gauge, 0);
  }
  server.Stop();
}

}  // namespace

void RunModel(const ModelOptions& options) {
  Tally total;
  int64_t operations = 0;
  uint64_t seed = options.seed * 1'000'000;
  for (const auto& [shape, share] : kRounds) {
    const Clock::time_point start = Clock::now();
    const int64_t at_once = options.callers * kPhases;
    const auto steps = static_cast<int64_t>(
        std::ceil(share * static_cast<double>(options.operations) / static_cast<double>(at_once)));
    RunRound(shape, steps, options, seed += options.callers, total);
    operations += steps * at_once;
    Print("%-5s pages of %3d, up to %4d rows%s: %d operations in %.1f s", NameOf(shape.format),
          shape.page_tokens, shape.max_length, shape.HasHostTier() ? ", a host tier" : "",
          steps * at_once, SecondsSince(start));
  }
  int64_t calls = 0;
  for (const auto& [name, count] : total) {
    Print("%10d  %s", count, name);
    if (name.ends_with(" sent")) calls += count;
  }
  for (const auto& [prefix, names] : kCoverage) {
    for (const std::string& name : names) {
      Promise(total[prefix + name] > 0, absl::StrCat("this never happened: ", prefix, name));
    }
  }
  Print("%d operations by %d callers, in %d calls, agreed with the model (seed %d)", operations,
        options.callers, calls, options.seed);
}

}  // namespace mla::stress
