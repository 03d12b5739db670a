// The engine beside a store that the test plays: what it restores, and which answers wait for
// notes.
#include "tests/engine/engine_fixture.h"

namespace mla {
namespace {

struct SlowStore : StoreLink {
  int32_t most_pages() const override { return 64; }
  void Hold(int32_t) override {}
  void LetGo(int32_t) override {}
  void Load(int32_t) override {}
  void Note(SequenceId, const Standing*) override { ++noted; }
  uint64_t notes() const override { return noted; }
  uint64_t lasting_notes() const override { return lasting; }

  uint64_t noted = 0;
  uint64_t lasting = 0;
};

// Four pages of eight tokens on the device, and 256 entries in the table.
class RestoreTest : public SlowStore, public EngineTest {
 protected:
  RestoreTest()
      : EngineTest({.format = KvFormat::kBf16,
                    .layers = 2,
                    .page_tokens = 8,
                    .pages = 4,
                    .table_entries = 256,
                    .staging_bytes = 2 << 20,
                    .docks = 4},
                   {.store = this}) {
    lasting = UINT64_MAX;
  }

  // Sequences "0", "1" and so on, which share four pages.
  absl::Status RestoreForks(int count) {
    const StoredSequence fork = {
        .standing = {.lengths = {32, 32}}, .fences = {{}, {}}, .shelves = {0, 1, 2, 3}};
    StoreContents contents;
    for (int i = 0; i < count; ++i) contents.sequences.emplace_back(absl::StrCat(i), fork);
    return engine_.Restore(contents);
  }
};

// New forks are refused long before that, but sequences may go on growing.
TEST_F(RestoreTest, StoredSequencesMayFillThePageTable) {
  EXPECT_EQ(RestoreForks(64), absl::OkStatus());
  EXPECT_EQ(engine_.stats().free_table_entries, 0);
}

TEST_F(RestoreTest, ATableThatIsTooSmallNamesItsFlags) {
  EXPECT_THAT(std::string(RestoreForks(65).message()), ::testing::HasSubstr("--cache-bytes"));
}

// The sound pages after the bad one arrive with it, and each holder then lets go of them.
TEST_F(RestoreTest, ADamagedPageThatForksShareFreesTheLaterOnesOnce) {
  constexpr int kForks = 64;
  ASSERT_EQ(RestoreForks(kForks), absl::OkStatus());
  const Call& fetch = Submit(FetchOp{"0"});
  RunSteps(1);
  const std::vector<Incoming> pages = {{0, 0, true}, {1, 1, false}, {2, 2, true}, {3, 3, true}};
  Do(StoreOp{{}, [&](Cache& cache) { cache.Import(pages); }});
  EXPECT_EQ(fetch.code, StatusCode::kNotFound);
  for (int i = 0; i < kForks; ++i) Do(ReleaseOp{absl::StrCat(i)});
  EXPECT_EQ(engine_.stats().free_pages, 4);
}

// "a" has been saved, and "b" has not.
class SlowStoreTest : public SlowStore, public EngineTest {
 protected:
  SlowStoreTest() : EngineTest({.store = this}) {
    Do(StoreOp{"a", [](Cache& cache) {
                 Outgoing none;
                 cache.ExportSequence("a", none, [](const StoredSequence&) {});
               }});
    Do(WriteOp{"b", 0, Rows(0, {2})});
  }

  const Call& Run(Operation operation) {
    const Call& call = Submit(std::move(operation));
    RunSteps(4);
    return call;
  }

  void Sync() {
    lasting = noted;
    Drain();
  }
};

TEST_F(SlowStoreTest, OnlyCallsThatCouldTellOfAChangeWaitForIt) {
  const Call* waiting[] = {&Run(WriteOp{"a", 0, Rows(0, {1})}), &Run(Decode({{"b"}, {"a"}})),
                           &Run(GetOp{"a"})};
  EXPECT_EQ(Run(Decode({{"b"}})).code, StatusCode::kOk);
  EXPECT_TRUE(engine_.waits_for_store());
  EXPECT_EQ(engine_.busy_since(), TimePoint::max());  // A slow disk is no fault of the device.
  for (const Call* call : waiting) EXPECT_FALSE(call->code);
  Sync();
  for (const Call* call : waiting) EXPECT_EQ(call->code, StatusCode::kOk);
}

TEST_F(SlowStoreTest, ANewSequenceWaitsForTheReleaseOfItsId) {
  Run(ReleaseOp{"a"});
  const Call& refused = Run(Decode({{"a"}}));
  Run(CreateOp{"a"});
  const Call& write = Run(WriteOp{"a", 0, Rows(0, {1})});
  EXPECT_FALSE(refused.code || write.code);
  Sync();
  EXPECT_EQ(refused.code, StatusCode::kNotFound);
  EXPECT_EQ(write.code, StatusCode::kOk);
}

TEST_F(SlowStoreTest, AFaultFailsTheCallsThatWait) {
  const Call& write = Run(WriteOp{"a", 0, Rows(0, {1})});
  engine_.Abandon(absl::InternalError("planted"));
  Drain();
  EXPECT_EQ(write.code, StatusCode::kUnavailable);
}

}  // namespace
}  // namespace mla
