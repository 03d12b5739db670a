// Decodes that wait for another caller's rows.
#include <random>

#include "server/engine/queue_budget.h"
#include "tests/engine/engine_fixture.h"

namespace mla {
namespace {

class Readers : public EngineTest {
 protected:
  Readers() : EngineTest({.idle_lease = seconds(8)}) {}

  Call& Follow(SequenceId id, AwaitedRows rows, int layer = 0,
               Clock::duration max_wait = Clock::duration::max()) {
    DecodeOp op = Decode({{.id = id, .awaited = rows}}, 1, layer);
    op.max_wait = max_wait;
    return Finish(op);
  }

  void Write(int64_t position, const std::vector<float>& values, uint32_t epoch, int layer = 0) {
    NewRows rows = Rows(position, values, ++revision_);
    rows.epoch = epoch;
    Do(WriteOp{"a", layer, rows});
  }

  uint64_t revision_ = 0;
};

TEST_F(Readers, WaitWithoutHoldingUpAnyoneAndSeeNoLaterRows) {
  const Call& reader = Follow("a", {2});
  Write(0, {1}, 0);
  Write(0, {9, 9}, 0, /*layer=*/1);
  EXPECT_EQ(Mean("a"), 1);
  EXPECT_FALSE(reader.code);
  EXPECT_EQ(engine_.waiting_readers(), 1);
  Write(1, {3, 100}, 0);
  EXPECT_EQ(reader.Mean(), 2);
  EXPECT_EQ(Follow("a", {2}).Mean(), 2);
  EXPECT_EQ(engine_.waiting_readers(), 0);
}

TEST_F(Readers, ACallWaitsForAllItsItems) {
  DecodeOp op = Decode({{.id = "a", .awaited = {{1}}}, {"c"}, {.id = "b", .awaited = {{1}}}});
  op.max_wait = seconds(1);
  const Call& reader = Finish(op);
  Write(0, {4}, 0);
  EXPECT_FALSE(reader.code);
  Do(WriteOp{"b", 0, Rows(0, {6})});
  EXPECT_THAT((std::array{reader.Mean(0), reader.Mean(2)}), ElementsAre(4, 6));
}

TEST_F(Readers, NeverTakeRejectedDraftsForTheRowsThatReplaceThem) {
  for (int layer = 0; layer < 2; ++layer) Write(0, {1, 100, 100}, 0, layer);
  const Call& first = Follow("a", {2, 1});
  const Call& second = Follow("a", {2, 1}, /*layer=*/1);
  Write(1, {3}, 1);
  EXPECT_EQ(first.Mean(), 2);
  EXPECT_FALSE(second.code) << "its own layer has not been rolled back";
  Write(1, {5}, 1, /*layer=*/1);
  EXPECT_EQ(second.Mean(), 3);
}

TEST_F(Readers, ThatFallBehindAreRefusedOnlyTheRowsThatAreGone) {
  Write(0, {1, 3, 5, 100}, 0);
  const std::array<uint32_t, 2> path = {0, 2};
  Do(Keep({{.id = "a", .position = 1, .path = path, .revision = ++revision_, .epoch = 1}}));
  EXPECT_EQ(Follow("a", {3, 0}).reason, Reason::kRowsReplaced);
  EXPECT_EQ(Follow("a", {2, 0}).Mean(), 2);
  const Call& too_far = Follow("a", {4, 1});
  Do(TruncateOp{.id = "a", .length = 1, .revision = ++revision_, .epoch = 2});
  EXPECT_EQ(too_far.reason, Reason::kRowsReplaced);
  EXPECT_EQ(Follow("a", {1, 0}).Mean(), 1);
}

TEST_F(Readers, AreRefusedRowsThatAreAppendedInALaterEpoch) {
  Write(0, {1}, 0);
  const Call& waiting = Follow("a", {2, 0});
  Write(1, {3, 5}, 1);
  EXPECT_EQ(waiting.reason, Reason::kRowsReplaced);
  EXPECT_EQ(Follow("a", {1, 0}).Mean(), 1);
  EXPECT_EQ(Follow("a", {2, 1}).Mean(), 2);
}

TEST_F(Readers, OutliveARetryButNotARollbackThatKeepsItsEpoch) {
  Write(0, {1, 3}, 4);
  --revision_;
  Write(0, {1, 3}, 4);
  EXPECT_EQ(Follow("a", {2, 4}).Mean(), 2);
  Write(1, {7}, 4);
  EXPECT_EQ(Follow("a", {2, 4}).reason, Reason::kRowsReplaced);
  Do(TruncateOp{.id = "a", .length = 2, .revision = ++revision_, .epoch = 5});
  EXPECT_EQ(Follow("a", {2, 5}).Mean(), 4);
}

TEST_F(Readers, StopWaitingWhenTheyMust) {
  const Call& impatient = Follow("a", {1}, 0, seconds(1));
  Call& late = Follow("a", {1});
  late.request.deadline = now_ + seconds(1);
  Call& cancelled = Follow("a", {1});
  cancelled.request.cancelled = true;
  const Call& released = Follow("b", {1});
  const Call& closed = Follow("c", {1});
  now_ += seconds(1);
  Do(ReleaseOp{"b"});
  EXPECT_EQ(impatient.reason, Reason::kRowsNotWritten);
  EXPECT_EQ(late.code, StatusCode::kDeadlineExceeded);
  EXPECT_EQ(cancelled.code, StatusCode::kCancelled);
  EXPECT_EQ(released.code, StatusCode::kNotFound);
  EXPECT_FALSE(closed.code);
  engine_.Close(TimePoint::max());
  ASSERT_TRUE(engine_.WaitForRequests());
  Drain();
  EXPECT_EQ(closed.reason, Reason::kNotServing);
  EXPECT_FALSE(engine_.WaitForRequests());
}

TEST_F(Readers, HearOfADeviceFault) {
  const Call& reader = Follow("a", {1});
  engine_.Abandon(absl::InternalError("stuck"));
  Drain();
  EXPECT_EQ(reader.reason, Reason::kDeviceFailed);
}

TEST_F(Readers, KeepTheirSequencesLeases) {
  const Call& reader = Follow("a", {1});
  for (int i = 0; i < 20; ++i) engine_.Poll(now_ += seconds(1));
  EXPECT_THAT(expired_, ::testing::UnorderedElementsAre("b", "c"));
  Write(0, {3}, 0);
  EXPECT_EQ(reader.Mean(), 3);
}

TEST_F(Readers, AreLimitedInNumber) {
  DecodeOp op = Decode({{.id = "a", .awaited = {{1}}}});
  op.max_wait = seconds(1);
  for (size_t i = 0; i < WaitingReaders::kMost; ++i) Submit(op);
  EXPECT_EQ(Finish(op).reason, Reason::kOverloaded);
  EXPECT_EQ(engine_.waiting_readers(), WaitingReaders::kMost);
}

TEST(QueueBudget, ReadersCannotShutOutTheirWriter) {
  QueueBudget budget(100);
  const auto reader = budget.ReserveForReader(50);
  EXPECT_FALSE(budget.ReserveForReader(1).ok());
  EXPECT_TRUE(budget.Reserve(1000).ok());
  const auto writer = budget.Reserve(40);
  EXPECT_EQ(budget.used_bytes(), 90);
  EXPECT_FALSE(budget.Reserve(11).ok());
}

TEST(Rollbacks, AreExactForRecentEpochsAndNeverTooHopeful) {
  std::mt19937 random(1);
  Rollbacks rollbacks;
  std::vector<int32_t> first_dropped;  // By epoch.
  int forgotten = 0;
  for (int32_t position = 0; first_dropped.size() < 300; position += 2) {
    const auto dropped = position + static_cast<int32_t>(random() % 8);
    rollbacks.Note(first_dropped.size(), dropped);
    first_dropped.push_back(dropped);
    for (uint32_t epoch = 0; epoch < first_dropped.size(); ++epoch) {
      const int32_t exact = first_dropped[epoch] = std::min(first_dropped[epoch], dropped);
      if (rollbacks.FirstDropped(epoch) == exact) continue;
      ASSERT_LT(rollbacks.FirstDropped(epoch), exact);
      ASSERT_GT(first_dropped.size() - epoch, Rollbacks::kRemembered);
      ++forgotten;
    }
  }
  EXPECT_GT(forgotten, 0);
}

}  // namespace
}  // namespace mla
