#include "tests/stress/leaks.h"

#include <cmath>

#include "absl/strings/str_split.h"

namespace mla::stress {

Metrics ScrapeAll(const Server& server) {
  Metrics values;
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
  const Metrics metrics = ScrapeAll(server);
  const auto add = [&](const char* name, const std::string& series, double unit = 1) {
    tally[absl::StrCat("tiers: ", name)] += std::llround(metrics.at(series) / unit);
  };
  const double page = metrics.at("mla_page_bytes");
  add("page moved out", R"(mla_host_tier_bytes_total{direction="out"})", page);
  add("page brought back", R"(mla_host_tier_bytes_total{direction="in"})", page);
  add("published page on the host", Resting("published", "host"));
  add("published page dropped", "mla_prefix_pages_evicted_total");
}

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

void CheckNothingIsHeld(const Server& server, const Metrics& empty) {
  for (const std::string& series : {Resting("held", "host"), Resting("held", "disk")})
    server.AwaitMetric(series, 0);
  for (const char* series : {"mla_pages_free", "mla_page_table_entries_free", "mla_sequences",
                             "mla_queue_bytes", "mla_waiting_readers"}) {
    server.AwaitMetric(series, empty.at(series));
  }
}

}  // namespace mla::stress
