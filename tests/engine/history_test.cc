// Random histories, many calls at a time.
#include "tests/engine/history.h"

#include <future>
#include <thread>

#include "server/engine/engine.h"
#include "server/engine/engine_thread.h"
#include "server/store/store.h"
#include "tests/engine/held_backend.h"
#include "tests/support/scratch_folder.h"

namespace mla {
namespace {

void ExpectEverythingComesBack(Engine& engine, const BackendOptions& layout,
                               const std::vector<std::string>& ids) {
  for (const std::string& id : ids) {
    Request release = {.operation = ReleaseOp{id}, .on_done = [](const absl::Status&) {}};
    engine.Submit(release, {});
    ASSERT_FALSE(engine.Poll({}));
  }
  const CacheStats stats = engine.stats();
  EXPECT_EQ(stats.free_pages, layout.pages);
  EXPECT_EQ(stats.free_table_entries, layout.table_entries);
  EXPECT_EQ(stats.shared_pages + stats.sequences, 0);
  EXPECT_EQ(stats.tiers.idle_pages + stats.tiers.host_held_pages, 0);
}

BackendOptions WithHost(int32_t pages, int32_t host_pages) {
  return {.layers = kHistoryLayers,
          .page_tokens = 8,
          .pages = pages,
          .table_entries = 1024,
          .staging_bytes = 2 << 20,
          .host_pages = host_pages};
}

class RandomHistory : public ::testing::TestWithParam<BackendOptions> {};

TEST_P(RandomHistory, MatchesTheModel) {
  const BackendOptions& layout = GetParam();
  HeldBackend backend(layout);
  const bool tiers = layout.host_pages > 0;
  Engine engine(backend, layout, {},
                {.park_after = std::chrono::seconds(tiers ? 1 : 0),
                 .prefix_cache = layout.format == KvFormat::kFp8});
  History history(layout, layout.page_tokens);
  TimePoint now;
  std::mt19937 random(layout.pages);
  for (int round = 0; round < 4000 && !HasFailure(); ++round) {
    for (int calls = static_cast<int>(random() % 12); calls > 0; --calls) {
      HistoryCall& call = history.MakeCall();
      call.request.on_done = [&call](const absl::Status& status) { call.code = status.code(); };
      engine.Submit(call.request, {});
    }
    for (int polls = static_cast<int>(random() % 8); polls > 0; --polls) {
      backend.allowed = static_cast<int>(random() % 3);
      engine.Poll(now += std::chrono::milliseconds(700));
    }
    history.CheckAnswers();
  }
  backend.allowed = HeldBackend::kAll;
  while (engine.Poll(now)) history.CheckAnswers();
  history.CheckAnswers();

  EXPECT_EQ(history.outcomes().size(), 8) << "the history did not reach every status";
  EXPECT_GT(history.outcomes().at(StatusCode::kOk), 5000);
  const auto steps_with = [&](auto list) {
    return std::ranges::count_if(backend.steps,
                                 [&](const Step& step) { return !(step.*list).empty(); });
  };
  EXPECT_GT(steps_with(&Step::page_copies), 50);
  EXPECT_GT(steps_with(&Step::moves), 50);
  const auto writes_early = [](const Step& step) {
    return step.spares_last_attention && !step.writes.empty();
  };
  EXPECT_GT(std::ranges::count_if(backend.steps, writes_early), 0);
  EXPECT_GE(steps_with(&Step::pages_in), tiers ? 200 : 0);
  EXPECT_TRUE(history.found_rows() > 0 || layout.page_tokens == 16);  // Those seldom fill.
  ExpectEverythingComesBack(engine, layout, history.ids());
}

INSTANTIATE_TEST_SUITE_P(
    Layouts, RandomHistory,
    ::testing::Values(BackendOptions{KvFormat::kBf16, kHistoryLayers, 1, 70, 256, 2 << 20},
                      BackendOptions{KvFormat::kFp8, kHistoryLayers, 2, 30, 1024, 2 << 20},
                      BackendOptions{KvFormat::kMxfp4, kHistoryLayers, 4, 16, 32, 2 << 20},
                      BackendOptions{KvFormat::kFp8, kHistoryLayers, 16, 6, 1024, 2 << 20},
                      WithHost(6, 4), WithHost(6, 16)),
    [](const auto& info) {
      return absl::StrCat("PagesOf", info.param.page_tokens, "Host", info.param.host_pages);
    });

// Each history goes on for some rounds, on a thread of its own.
void RunConcurrently(Engine& engine, std::deque<History>& histories, int rounds,
                     const std::function<void()>& after_round) {
  std::vector<std::jthread> callers;
  callers.reserve(histories.size());
  for (History& history : histories) {
    callers.emplace_back([&] {
      for (int round = 0; round < rounds; ++round) {
        std::vector<std::pair<HistoryCall*, std::future<StatusCode>>> answers;
        for (int i = 0; i < 5; ++i) {
          HistoryCall& call = history.MakeCall();
          const auto answer = std::make_shared<std::promise<StatusCode>>();
          answers.emplace_back(&call, answer->get_future());
          call.request.on_done = [answer](const absl::Status& status) {
            answer->set_value(status.code());
          };
          engine.Submit(call.request, Clock::now());
        }
        for (auto& [call, answer] : answers) call->code = answer.get();
        history.CheckAnswers();
        after_round();
      }
    });
  }
}

TEST(EngineThread, ConcurrentCallersEachSeeTheirOwnHistory) {
  const BackendOptions layout = {KvFormat::kFp8, kHistoryLayers, 4, 64, 1024, 2 << 20};
  HeldBackend backend(layout);
  Engine engine(backend, layout);
  const EngineThread engine_thread(engine);
  std::deque<History> histories;
  for (uint32_t seed = 0; seed < 4; ++seed) histories.emplace_back(layout, seed);
  RunConcurrently(engine, histories, 200, [] {});
  for (const History& history : histories) EXPECT_GT(history.outcomes().at(StatusCode::kOk), 100);
}

TEST(EngineThread, HistoriesGoOnThroughSavesAndRestarts) {
  BackendOptions layout = WithHost(14, 12);
  layout.docks = 16;
  const ScratchFolder scratch;
  std::deque<History> histories;
  for (uint32_t seed = 0; seed < 3; ++seed) histories.emplace_back(layout, seed);
  const auto fail = [](const absl::Status& error) { ADD_FAILURE() << error; };
  int64_t pages_loaded = 0;
  for (int life = 0; life < 12 && !::testing::Test::HasFailure(); ++life) {
    layout.host_pages = life % 3 * 6;
    HeldBackend backend(layout);
    Store store(OpenedStore::Open(scratch / "store", layout).value(), 64,
                {[&](const char*, const absl::Status& error) { fail(error); }, fail});
    Engine engine(
        backend, layout, {},
        {.park_after = std::chrono::microseconds(100), .prefix_cache = true, .store = &store});
    ASSERT_EQ(store.Start(engine, backend, layout), absl::OkStatus());
    const EngineThread engine_thread(engine);
    RunConcurrently(engine, histories, 25, [&] { store.saver().Start(); });
    engine.Close(TimePoint::max());
    store.saver().SaveUntil(TimePoint::max());
    pages_loaded += store.totals().bytes_read / layout.page_bytes();
  }
  EXPECT_GT(pages_loaded, 20);
}

}  // namespace
}  // namespace mla
