// Reserving, draining and the idle lease, stepped by hand.
#include "tests/engine/engine_fixture.h"

namespace mla {
namespace {

TEST_F(EngineTest, ReservedPagesOutlastAFullCacheAndRollbacks) {
  Do(ReserveOp{"a", 11});
  EXPECT_EQ(engine_.stats().free_pages, kPages - 3);
  FillCache();
  Do(WriteOp{"a", 0, Rows(0, std::vector<float>(12, 2))});
  Do(TruncateOp{"a", 1});
  Do(WriteOp{"a", 0, Rows(0, {})});
  EXPECT_EQ(engine_.stats().free_pages, 0);
  Do(WriteOp{"a", 1, Rows(0, std::vector<float>(12, 5))});
  EXPECT_EQ(Mean("a", 1), 5);
  EXPECT_EQ(Finish(WriteOp{"a", 1, Rows(12, {1})}).code, StatusCode::kResourceExhausted);
}

TEST_F(EngineTest, AReservationIsRefusedWholeAndGivenBackByASmallerOne) {
  Do(WriteOp{"a", 0, Rows(0, {1, 1, 1, 1, 6})});
  Do(ReserveOp{"a", 16});
  EXPECT_EQ(Finish(ReserveOp{"a", 4 * kPages + 1}).code, StatusCode::kResourceExhausted);
  EXPECT_EQ(engine_.stats().free_pages, kPages - 4);
  Do(ReserveOp{"a", 0});
  EXPECT_EQ(engine_.stats().free_pages, kPages - 2);
  EXPECT_EQ(Mean("a"), 2);
}

TEST_F(EngineTest, AReservationCopiesTheSharedPageThatItWillWrite) {
  for (int layer = 0; layer < 2; ++layer) Do(WriteOp{"a", layer, Rows(0, {1, 1, 1, 1, 6})});
  Do(ReserveOp{"a", 12});
  Do(ForkOp{"a", "d"});
  EXPECT_EQ(engine_.stats().shared_pages, 2) << "a fork does not share what is only reserved";
  Do(ReserveOp{"d", 6});
  EXPECT_EQ(engine_.stats().shared_pages, 1);
  FillCache();
  EXPECT_EQ(Finish(Decode({{"d", 1, Rows(5, {8})}})).Mean(), 3);
  EXPECT_EQ(Mean("a"), 2);
}

TEST_F(EngineTest, AReservationCoversRedoingTheLastSharedRow) {
  for (int layer = 0; layer < 2; ++layer)
    Do(WriteOp{"a", layer, Rows(0, std::vector<float>(8, 1))});
  Do(ForkOp{"a", "d"});
  Do(ReserveOp{"d", 16});
  EXPECT_EQ(engine_.stats().shared_pages, 1);
  FillCache();
  Do(TruncateOp{"d", 7});
  for (int layer = 0; layer < 2; ++layer) {
    Do(WriteOp{"d", layer, Rows(7, std::vector<float>(9, 17))});
    EXPECT_EQ(Mean("d", layer), 10);
    EXPECT_EQ(Mean("a", layer), 1);
  }
}

TEST_F(EngineTest, ADeepRollbackInAFullCacheCopiesIntoReservedPages) {
  for (int layer = 0; layer < 2; ++layer)
    Do(WriteOp{"a", layer, Rows(0, std::vector<float>(9, 1))});
  Do(ForkOp{"a", "d"});
  Do(ReserveOp{"d", 16});
  FillCache();
  Do(TruncateOp{"d", 1});
  const CacheStats before = engine_.stats();
  EXPECT_EQ(Finish(WriteOp{"d", 0, Rows(1, std::vector<float>(8))}).reason, Reason::kCacheFull);
  EXPECT_EQ(Finish(Decode({{"d", 1, Rows(1, {5})}})).Mean(), 3);
  Do(WriteOp{"d", 0, Rows(2, std::vector<float>(6, 3))});
  EXPECT_EQ(engine_.stats(), before);
  EXPECT_THAT((std::array{Mean("d", 0), Mean("d", 1), Mean("a")}), ElementsAre(3, 1, 1));

  // It has filled the two pages of its own. The shared ones serve once the parent lets go.
  EXPECT_EQ(Finish(WriteOp{"d", 0, Rows(8, {3})}).reason, Reason::kCacheFull);
  Do(ReleaseOp{"a"});
  Do(ReserveOp{"b", 4 * engine_.stats().free_pages});
  Do(WriteOp{"d", 0, Rows(8, std::vector<float>(8, 5))});
  EXPECT_EQ(Mean("d"), 4);
}

TEST_F(EngineTest, DrainingRefusesOnlyNewSequences) {
  Call& before = Submit(CreateOp{"d"});
  int32_t left = 0;
  Do(DrainOp{true, [&](int32_t sequences) { left = sequences; }});
  EXPECT_EQ(before.code, StatusCode::kOk);
  EXPECT_EQ(left, 4);
  EXPECT_EQ(Finish(CreateOp{"e"}).code, StatusCode::kFailedPrecondition);
  EXPECT_EQ(Finish(ForkOp{"a", "e"}).code, StatusCode::kFailedPrecondition);
  EXPECT_EQ(Finish(CreateOp{"d"}).code, StatusCode::kAlreadyExists) << "a retry must know";
  EXPECT_EQ(Finish(Decode({{"a", 1, Rows(0, {3})}})).Mean(), 3);
  Do(DrainOp{false});
  Do(CreateOp{"e"});
}

TEST_F(EngineTest, WithoutALeaseNothingExpires) {
  now_ += std::chrono::years(10);
  Do(GetOp{"a"});
  EXPECT_EQ(engine_.stats().sequences, 3);
}

class Leases : public EngineTest {
 protected:
  Leases() : EngineTest({.idle_lease = seconds(8)}) {}

  void Pass(int count) {
    for (int i = 0; i < count; ++i) engine_.Poll(now_ += seconds(1));
  }
};

TEST_F(Leases, OnlyWhatNobodyNamesIsReleased) {
  Do(WriteOp{"a", 0, Rows(0, {1})});
  Do(WriteOp{"b", 0, Rows(0, {2})});
  Do(ForkOp{"b", "d"});
  Pass(7);
  EXPECT_EQ(engine_.stats().sequences, 4);
  Do(GetOp{"d"});
  EXPECT_EQ(Finish(Decode({{"nobody"}, {"c"}})).code, StatusCode::kNotFound);
  Do(ListOp{.most = 9, .on_sequence = [](const SequenceSummary&, bool) {}});
  Pass(1);
  EXPECT_THAT(expired_, ::testing::UnorderedElementsAre("a", "b"));
  EXPECT_EQ(engine_.stats().free_pages, kPages - 1);
  EXPECT_EQ(Finish(GetOp{"a"}).code, StatusCode::kNotFound);
  EXPECT_EQ(Mean("d"), 2);
}

TEST_F(Leases, ACallThatIsWaitingOrRunningKeepsItsSequence) {
  Occupy(Decode({{"a"}}));
  Call& waiting = Submit(Decode({{"b"}}));
  Pass(20);
  Drain();
  EXPECT_EQ(waiting.code, StatusCode::kOk);
  EXPECT_THAT(expired_, ElementsAre("c"));
  EXPECT_EQ(engine_.stats().sequences, 2);
}

TEST_F(Leases, RenewingNeedsNoPlaceInTheQueueAndGivesAWholeLease) {
  Pass(6);
  engine_.Renew({"a", "nobody"});
  Pass(8);
  EXPECT_THAT(expired_, ::testing::UnorderedElementsAre("b", "c"));
  Pass(1);
  EXPECT_EQ(engine_.stats().sequences, 0);
}

TEST_F(Leases, ACallThatWasRefusedUnreadKeepsThemAll) {
  Pass(6);
  engine_.RenewAll();
  Pass(8);
  EXPECT_THAT(expired_, ElementsAre());
  Pass(1);
  EXPECT_EQ(expired_.size(), 3);
}

TEST_F(Leases, TimeInWhichTheServerStoodStillDoesNotCount) {
  now_ += std::chrono::hours(1);
  Pass(2);
  EXPECT_THAT(expired_, ElementsAre());
}

}  // namespace
}  // namespace mla
