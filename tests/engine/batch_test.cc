// Operations on many sequences and layers at once, and the keeping of a draft tree's path.
#include <numeric>

#include "tests/engine/engine_fixture.h"

namespace mla {
namespace {

using Numbers = std::vector<uint32_t>;

class Batches : public EngineTest {
 protected:
  // The same rows in both layers.
  void Fill(SequenceId id, const std::vector<float>& values, uint64_t revision = 1) {
    for (int layer = 0; layer < 2; ++layer) Do(WriteOp{id, layer, Rows(0, values, revision)});
  }
};

TEST_F(Batches, OneThatFailsAtItsLastItemChangesNothing) {
  Fill("a", {1, 2, 3});
  Fill("b", {4}, 5);
  FillCache();
  const CacheStats before = engine_.stats();
  WriteOp writes;
  writes.layers = {1, 0};
  writes.Add({"a", Rows(0, {}, 9)});
  writes.Add({"b", Rows(1, std::vector<float>(16), 9)});
  const Numbers second = {1};
  for (const auto& [operation, reason] : std::vector<std::pair<Operation, Reason>>{
           {All<CreateOp>({{"d"}, {"a"}}), Reason::kSequenceExists},
           {All<ForkOp>({{"a", "d"}, {"b", "e", 2}}), Reason::kPastLength},
           {All<ForkOp>({{"a", "d"}, {"d", "e"}}), Reason::kSequenceNotFound},
           {All<TruncateOp>({{"a", 0, 9}, {"b", 0, 4}}), Reason::kStaleRevision},
           {writes, Reason::kCacheFull},
           {Keep({{"a", 0, second, 9}, {"b", 0, second, 9}}), Reason::kPastLength}}) {
    EXPECT_EQ(Finish(operation).reason, reason) << operation.index();
    EXPECT_EQ(engine_.stats(), before);
    EXPECT_THAT(Values("a"), ElementsAre(1, 2, 3));
  }
  Do(WriteOp{"a", 0, Rows(3, {}, 1)});  // Its fence has not moved.
}

TEST_F(Batches, ForksThatOverfillThePageTableAreAllUndone) {
  Fill("a", std::vector<float>(4 * kPages, 7));
  const CacheStats before = engine_.stats();
  std::deque<std::string> ids;
  std::vector<ForkOp> forks;
  while (ids.size() < 16) forks.push_back({"a", ids.emplace_back(std::to_string(ids.size()))});
  const Call& refused = Submit(All(forks));
  Submit(ForkOp{"a", "d"});  // In the same step, and with entries that those had taken.
  EXPECT_EQ(Mean("d"), 7);
  EXPECT_EQ(refused.reason, Reason::kCacheFull);
  Do(ReleaseOp{"d"});
  EXPECT_EQ(engine_.stats(), before);
}

TEST_F(Batches, AFloodOfThemDoesNotHoldUpADecode) {
  const auto releases = All(std::vector<ReleaseOp>(1000, {"nobody"}));
  for (int i = 0; i < 9; ++i) Submit(releases);
  const Call& last = Submit(releases);
  const Call& decode = Submit(Decode({{"a"}}));
  engine_.Poll(now_);
  EXPECT_EQ(decode.code, StatusCode::kOk);
  EXPECT_FALSE(last.code);
  Drain();
}

TEST_F(Batches, AWriteToAllLayersUsesThePagesThatItGivesUp) {
  Fill("a", std::vector<float>(8, 1));
  FillCache();
  const NewRows rows = Rows(0, {2, 3, 4, 5});
  WriteOp op;
  op.layers = {1, 0};
  op.Add({"b", {0, 1, 1, rows.rows}});
  op.Add({"a", {1, 1, 1, rows.rows.From(1)}});
  Do(op);
  EXPECT_THAT(Values("b", 1), ElementsAre(2));
  EXPECT_THAT(Values("a", 1), ElementsAre(1, 3));
  EXPECT_THAT(Values("b", 0), ElementsAre(4));
  EXPECT_THAT(Values("a", 0), ElementsAre(1, 5));
}

TEST_F(Batches, LengthsForEachLayerUndoAStepWhoseDraftLayerIsBehind) {
  Do(WriteOp{"a", 0, Rows(0, {1, 2, 3, 4, 5})});
  Do(WriteOp{"a", 1, Rows(0, {1})});
  const Numbers before_the_step = {4, 2};
  Do(TruncateOp{.id = "a", .layer_lengths = before_the_step});
  EXPECT_THAT(Lengths("a"), ElementsAre(4, 1));
  EXPECT_EQ(engine_.stats().free_pages, kPages - 1);
}

TEST_F(Batches, APathIsKeptOnceHoweverOftenItIsSent) {
  Fill("a", {9, 0, 1, 2, 3, 4, 5, 6, 7});
  const Numbers path = {1, 2, 7};
  EXPECT_EQ(Finish(Keep({{"a", 1, path, 1}})).reason, Reason::kStaleRevision);
  for (int attempt = 0; attempt < 2; ++attempt) {
    Do(Keep({{"a", 1, path, 2}}));
    EXPECT_THAT(Values("a", attempt), ElementsAre(9, 1, 2, 7));
    EXPECT_EQ(engine_.stats().free_pages, kPages - 1);
  }
  Do(WriteOp{"a", 0, Rows(4, {0, 0, 0, 0, 0}, 2)});
  EXPECT_EQ(Finish(Keep({{"a", 1, path, 2}})).reason, Reason::kStaleRevision);
}

TEST_F(Batches, ALayerKeepsAsMuchOfThePathAsItHolds) {
  const Numbers path = {1, 3};
  for (const auto& [held, kept] : std::vector<std::pair<std::vector<float>, std::vector<float>>>{
           {{8}, {8}}, {{8, 9, 0}, {8, 9}}, {{8, 9, 0, 1, 2}, {8, 9, 1}}}) {
    const uint64_t revision = 2 * held.size();
    Do(WriteOp{"a", 0, Rows(0, {8, 9, 0, 1, 2, 3}, revision)});
    Do(WriteOp{"a", 1, Rows(0, held, revision)});
    Do(Keep({{"a", 2, path, revision + 1}}));
    EXPECT_THAT(Values("a", 0), ElementsAre(8, 9, 1, 3));
    EXPECT_EQ(Values("a", 1), kept);
  }
  Fill("b", {0, 1, 2, 3});
  Do(Keep({{"b", 0, path, 2}}, {1}));
  EXPECT_THAT(Lengths("b"), ElementsAre(4, 2));
}

TEST_F(Batches, APathMovesIntoACopyOfASharedPage) {
  Fill("a", {0, 1, 2, 3, 4, 5});
  Do(ForkOp{"a", "d"});
  FillCache();
  const Numbers path = {0, 4};
  EXPECT_EQ(Finish(Keep({{"d", 1, path, 1}})).reason, Reason::kCacheFull);
  Do(ReleaseOp{"c"});
  Do(Keep({{"d", 1, path, 1}}));
  EXPECT_THAT(Values("d", 1), ElementsAre(0, 1, 5));
  EXPECT_THAT(Values("a", 1), ElementsAre(0, 1, 2, 3, 4, 5));
  EXPECT_EQ(engine_.stats().shared_pages, 0);
}

TEST_F(Batches, APageThatRowsLeaveIsNotReusedInThatStep) {
  Fill("a", {0, 1, 2, 3, 4});
  Fill("b", {7});
  Do(ForkOp{"b", "d"});
  const Numbers path = {4};
  Submit(Keep({{"a", 0, path, 2}}));
  Submit(WriteOp{"d", 0, Rows(1, {8})});  // Its copy would run before the move.
  EXPECT_THAT(Values("a"), ElementsAre(4));
}

class ManyPaths : public EngineTest {
 protected:
  ManyPaths() : EngineTest({KvFormat::kBf16, 2, 64, 150, 1024, 2 << 20}, {}) {}
};

TEST_F(ManyPaths, PassThroughSeveralStepsAndChunks) {
  std::vector<float> values(64);
  std::iota(values.begin(), values.end(), 0);
  const Numbers path(values.begin() + 1, values.end());
  for (int layer = 0; layer < 2; ++layer) Do(WriteOp{"a", layer, Rows(0, values)});
  std::deque<std::string> ids;
  std::vector<KeptPath> items;
  while (ids.size() < 140) {
    Do(ForkOp{"a", ids.emplace_back(std::to_string(ids.size()))});
    items.push_back({ids.back(), 0, path, 1});
  }
  reports_.clear();
  Do(Keep(items));
  ASSERT_EQ(reports_.size(), 2);
  EXPECT_EQ(reports_[0].rows_moved + reports_[1].rows_moved, 2 * 140 * 63);
  values.erase(values.begin());
  for (const std::string& id : ids) {
    for (int layer = 0; layer < 2; ++layer) ASSERT_EQ(Values(id, layer), values) << id;
  }
}

}  // namespace
}  // namespace mla
