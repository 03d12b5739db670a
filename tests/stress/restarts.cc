// The random histories of `model` on a server with all three tiers, which is stopped and killed.
#include <atomic>
#include <csignal>
#include <deque>
#include <filesystem>
#include <thread>

#include "absl/strings/match.h"
#include "tests/stress/commands.h"
#include "tests/stress/leaks.h"
#include "tests/stress/rounds.h"
#include "tests/support/scratch_folder.h"

namespace mla::stress {
namespace {

// The smaller stores often lack room for a save, and the larger leave some for prefixes. Beside
// the small host tier, sequences' saved pages give way.
constexpr std::array<Round, 6> kStoreRounds = {
    {{{KvFormat::kMxfp4, 8, 48, true, 0b01, 1, 1.0}, 0.25},
     {{KvFormat::kFlashMla, 8, 40, true, 0b10, 2, 0.3}, 0.2},
     {{KvFormat::kFp8, 8, 48, false, 0b10, 1, 3.0, 0.1}, 0.15},
     {{KvFormat::kBf16, 8, 40, false, 0b00, 5, 0.6}, 0.2},
     {{KvFormat::kFp8, 16, 100, true, 0b11, 2, 0.6}, 0.197},
     {{KvFormat::kFp8, 64, 4000, true, 0b10, 5, 1.0}, 0.003}}};

const Coverage kStoreCoverage = {
    {"store: ",
     {"whole save", "save that lacked room", "sequence that was never saved",
      "sequence that was behind", "sequence unchanged since a save", "other whole sequence",
      "page saved", "page loaded", "published page on the disk", "audit"}},
    {"stop: ", {"SIGTERM", "SIGKILL", "SIGKILL just after a save", "SIGKILL as a save runs"}},
    {"tiers: ", {"page moved out", "page brought back", "published page dropped"}}};

enum class Ending { kKillAfterSave, kKill, kTerminate, kKillDuringSave, kTerminateAndKill, kAudit };
constexpr int kEndings = 6;
constexpr int64_t kMostInAStretch = 1000;  // Operations.
// Callers that all wait for room would never finish a stretch.
constexpr Seconds kLongestStretch(2);

class StoreRound {
 public:
  StoreRound(const CacheShape& shape, int callers, uint64_t seed, Tally& total)
      : shape_(shape),
        flags_(shape.Flags(callers, folder_.path())),
        server_(flags_),
        empty_(ScrapeAll(server_)),
        random_(seed),
        total_(total) {
    for (int i = 0; i < callers; ++i) callers_.emplace_back(server_, shape, seed + i);
  }

  // Returns how many operations there were, which is at least `operations`.
  int64_t Run(int64_t operations) {
    for (int stretch = 0; done_ < operations || stretch < kEndings; ++stretch) {
      const int64_t most = std::min(kMostInAStretch, 2 * operations / kEndings);
      RunStretch(UpTo(most), stretch < kEndings ? static_cast<Ending>(stretch) : PickEnding());
    }
    RunStretch(0, Ending::kAudit);
    AddTallies(callers_, total_);
    callers_.clear();
    CheckStoreHoldsOnlyPrefixes();
    return done_;
  }

 private:
  int64_t UpTo(int64_t most) { return std::uniform_int_distribution<int64_t>(0, most)(random_); }
  // An audit starts every sequence anew, so it is the rarest.
  Ending PickEnding() {
    return UpTo(11) == 0 ? Ending::kAudit : static_cast<Ending>(UpTo(kEndings - 2));
  }
  void PauseUpTo(int64_t microseconds) {
    std::this_thread::sleep_for(std::chrono::microseconds(UpTo(microseconds)));
  }
  void ForEachCaller(const std::function<void(RandomCaller&)>& work) {
    InParallel(static_cast<int>(callers_.size()), [&](int i) { work(callers_[i]); });
  }

  // Calls go on until the server is gone, or the audit begins.
  void RunStretch(int64_t operations, Ending ending) {
    std::atomic<bool> save_now = false;
    std::atomic<size_t> have_saved = 0;
    std::jthread work([&] {
      ForEachCaller([&](RandomCaller& caller) {
        try {
          for (bool has_saved = false; ending != Ending::kAudit || !server_.interrupted();) {
            if (save_now && !std::exchange(has_saved, true)) {
              caller.Save();
              ++have_saved;
            }
            caller.Step(/*may_abandon=*/true);
            ++done_;
          }
        } catch (const Interrupted&) {
          return;
        }
      });
    });
    const auto await = [](const std::function<bool()>& holds) {
      for (const Clock::time_point start = Clock::now();
           !holds() && Clock::now() - start < kLongestStretch;) {
        std::this_thread::sleep_for(std::chrono::microseconds(500));
      }
    };
    await([&, end = done_ + operations] { return done_ >= end; });
    AddCounts();
    if (ending == Ending::kKillAfterSave) {
      save_now = true;
      await([&] { return have_saved >= callers_.size() / 2; });
    }
    End(ending);
    work.join();
    ending == Ending::kAudit ? Audit() : Restart(ending);
  }

  void End(Ending ending) {
    if (ending == Ending::kKillDuringSave) {
      const Client client = server_.Connect();
      v1::SaveCacheRequest request;
      request.set_save(Must(client.SaveCache(request)).save());
      PauseUpTo(10'000);
      if (!Must(client.SaveCache(request)).done()) ++total_["stop: SIGKILL as a save runs"];
    }
    server_.Interrupt();
    if (ending == Ending::kAudit) return;
    if (ending == Ending::kTerminate) {
      ++total_["stop: SIGTERM"];
      return server_.Stop();
    }
    if (ending == Ending::kTerminateAndKill) {
      server_.process().Signal(SIGTERM);
      PauseUpTo(20'000);
      ++total_["stop: SIGKILL after SIGTERM"];
    }
    if (ending == Ending::kKillAfterSave) ++total_["stop: SIGKILL just after a save"];
    ++total_["stop: SIGKILL"];
    server_.process().Signal(SIGKILL);
  }

  void Restart(Ending ending) {
    const std::string log = server_.process().Log();
    const bool all_were_saved =
        ending == Ending::kTerminate &&
        !absl::StrContains(log.substr(log.rfind(R"("stopping")")), "left something out");
    if (all_were_saved) ++total_["stop: SIGTERM that saved all"];
    StartAgain();
    if (UpTo(5) == 0) {
      ForEachCaller(&RandomCaller::ResumeAndNoMore);
      if (UpTo(1) == 0) server_.Stop();
      StartAgain();
    }
    ForEachCaller([&](RandomCaller& caller) { caller.Recover(all_were_saved); });
  }

  void StartAgain() {
    server_.Restart(flags_);
    counted_.clear();
    restored_ = server_.Metric(Resting("held", "disk"));
    Require(server_.Metric(kDamages) == 0, "a restart has found damage");
    total_["store: published page on the disk"] +=
        std::llround(server_.Metric(Resting("published", "disk")));
  }

  // What this process has done since it was last asked.
  void AddCounts() {
    Tally now;
    AddTierCounts(server_, now);
    const Metrics metrics = ScrapeAll(server_);
    const auto pages = [&](const char* direction) {
      const std::string series =
          absl::StrCat("mla_store_bytes_total{direction=\"", direction, "\"}");
      return std::llround(metrics.at(series) / metrics.at("mla_page_bytes"));
    };
    now["store: page saved"] = pages("out");
    now["store: page loaded"] = pages("in");
    for (const auto& [name, count] : now)
      total_[name] += count - std::exchange(counted_[name], count);
    // With prefixes, a new sequence could hold more on the disk too.
    total_["store: held page that gave way"] +=
        !shape_.prefix_cache && metrics.at(Resting("held", "disk")) > restored_;
    Require(metrics.at(kDamages) == 0, "the server has found damage");
    Require(metrics.at("mla_store_pages") <= metrics.at("mla_store_limit_pages"),
            "the store is past its bound");
  }

  void Save() const {
    const Client client = server_.Connect();
    v1::SaveCacheRequest request;
    v1::SaveCacheResponse save;
    Require(Eventually([&] {
              request.set_save((save = Must(client.SaveCache(request))).save());
              return save.done();
            }) &&
                save.error().empty(),
            "with no sequence, a save gave ", save.ShortDebugString());
  }

  // A restart would hide a leak, so this is of a process that has been serving.
  void Audit() {
    server_.GoOn();
    Metrics metrics;
    double published = 0;
    // An abandoned create may still be on its way.
    const bool adds_up = Eventually([&] {
      ForEachCaller(&RandomCaller::GiveUpAll);
      Save();
      metrics = ScrapeAll(server_);
      published = 0;
      for (const char* tier : {"device", "host", "disk"}) {
        published += metrics.at(Resting("published", tier));
      }
      return metrics.at("mla_sequences") == 0 && metrics.at("mla_store_pages") <= published;
    });
    Require(adds_up, "the store has ", metrics.at("mla_store_pages"), " pages for ", published,
            " that are published and ", metrics.at("mla_sequences"), " sequences");
    CheckFreePagesCanBeTaken(server_, shape_, total_);
    CheckNothingIsHeld(server_, empty_);
    Save();
    shelves_ = server_.Metric("mla_store_pages");
    ++total_["store: audit"];
  }

  void CheckStoreHoldsOnlyPrefixes() {
    server_.Restart(flags_);
    server_.AwaitMetric("mla_sequences", 0);
    server_.AwaitMetric("mla_store_pages", shelves_);
    server_.AwaitMetric(Resting("published", "disk"), shelves_);
    std::erase(flags_, "--prefix-cache");
    server_.Restart(flags_);
    Save();
    server_.AwaitMetric("mla_store_pages", 0);
    server_.Stop();
    Require(std::filesystem::file_size(folder_.path() + "/mla-pages") == 0,
            "mla-pages is not empty");
  }

  static constexpr const char* kDamages = R"(mla_store_errors_total{kind="damage"})";

  const CacheShape shape_;
  const ScratchFolder folder_;
  std::vector<std::string> flags_;
  Server server_;
  const Metrics empty_;
  std::mt19937_64 random_;
  Tally& total_;
  Tally counted_;
  std::deque<RandomCaller> callers_;
  std::atomic<int64_t> done_ = 0;
  double restored_ = 0;  // The held pages on the disk when this process started.
  double shelves_ = 0;   // In use after the last audit.
};

}  // namespace

void RunRestarts(const ModelOptions& options) {
  RunRounds(options, kStoreRounds, kStoreCoverage,
            [&](const CacheShape& shape, int64_t operations, uint64_t seed, Tally& total) {
              return StoreRound(shape, options.callers, seed, total).Run(operations);
            });
}

}  // namespace mla::stress
