// The batcher and the cache's rules, stepped by hand.
#include "server/cache/cache_layout.h"
#include "server/engine/queue_budget.h"
#include "tests/engine/engine_fixture.h"

namespace mla {
namespace {

TEST_F(EngineTest, CallsThatWaitShareOneStepWhateverTheirLayer) {
  Call& a = Submit(Decode({{"a", 1, Rows(0, {1, 3})}}));
  Call& bad = Submit(Decode({{"b", 1, Rows(5, {9})}}));
  Call& b = Submit(Decode({{"b", 2, Rows(0, {4, 8})}}, 1, 1));
  Drain();
  EXPECT_EQ(a.Mean(), 2);
  EXPECT_EQ(bad.code, StatusCode::kFailedPrecondition);
  EXPECT_EQ(b.Mean(0), 4);
  EXPECT_EQ(b.Mean(1), 6);
  ASSERT_EQ(reports_.size(), 1);
  EXPECT_EQ(reports_[0].decode_calls, 2);
  EXPECT_EQ(reports_[0].rows_read, 4);
  EXPECT_EQ(reports_[0].rows_written, 4);
}

TEST_F(EngineTest, ABatchGathersBehindARunningStepAndAtMostTwoRun) {
  Occupy(Decode({{"a"}}));
  Submit(Decode({{"b"}}));
  engine_.Poll(now_);
  EXPECT_EQ(backend_.unreported, 1);
  Submit(Decode({{"c"}}));
  engine_.Poll(now_);
  EXPECT_EQ(backend_.unreported, 2);
  for (int i = 0; i < 10; ++i) {
    Submit(Decode({{"a"}}));
    engine_.Poll(now_);
  }
  Drain();
  ASSERT_EQ(reports_.size(), 3);
  EXPECT_EQ(reports_[1].items, 2);
  EXPECT_EQ(reports_[2].items, 10);
}

TEST_F(EngineTest, CallsWithDifferentSinksShareAStepButNotWithThoseThatHaveNone) {
  const float sinks[] = {1, 2};
  for (const float* sink : {&sinks[0], static_cast<const float*>(nullptr), &sinks[1]}) {
    DecodeOp op = Decode({{sink == nullptr ? "b" : "a"}});
    op.sinks = sink;
    Submit(op);
  }
  Drain();
  ASSERT_EQ(backend_.steps.size(), 2);
  ASSERT_EQ(backend_.steps[0].items.size(), 2);
  EXPECT_EQ(backend_.steps[0].items[1].sinks, &sinks[1]);
  EXPECT_FALSE(backend_.steps[1].has_sinks);
}

TEST_F(EngineTest, OnlyCallsOnOtherSequencesOvertake) {
  DecodeOp other_scale = Decode({{"c"}});
  other_scale.softmax_scale = 2;
  DecodeOp other_precision = Decode({{"c"}});
  other_precision.precision = Precision::kFp8;
  Submit(Decode({{"a"}}));
  Submit(Decode({{"b", 1, Rows(0, {5})}}, 2));
  Submit(ForkOp{"b", "d"});
  Call& behind_fork = Submit(Decode({{"d"}}));
  Submit(other_scale);
  Submit(other_precision);
  Call& overtaker = Submit(Decode({{"a"}}));
  engine_.Poll(now_);
  EXPECT_EQ(overtaker.code, StatusCode::kOk);
  EXPECT_EQ(backend_.steps[0].items.size(), 2);
  Drain();
  EXPECT_EQ(behind_fork.Mean(), 5);
  EXPECT_EQ(backend_.steps.size(), 5);
}

TEST_F(EngineTest, Float32OutputsAreNotRoundedAndTakeAStepOfTheirOwn) {
  DecodeOp wide = Decode({{"a", 2, Rows(0, {1, 0, 0})}});
  wide.output_type = OutputType::kF32;
  const Call& unrounded = Submit(wide);
  const Call& rounded = Finish(Decode({{"a"}}));
  EXPECT_FLOAT_EQ(LoadF32(&unrounded.output[kLatentValues * sizeof(float)]), 1.0f / 3);
  EXPECT_EQ(rounded.Mean(), Bf16ToFloat(FloatToBf16(1.0f / 3)));
  EXPECT_EQ(reports_.size(), 2);
}

TEST_F(EngineTest, AStreamOfCompatibleCallsStarvesNobody) {
  Submit(Decode({{"a"}}));
  Call& odd = Submit(Decode({{"b"}}, 3));
  for (int i = 0; i < 2; ++i) {
    Submit(Decode({{"a"}}));
    engine_.Poll(now_);
  }
  EXPECT_EQ(odd.code, StatusCode::kOk);
}

TEST_F(EngineTest, NothingTellsOfAStepBeforeItFinishes) {
  Occupy(WriteOp{"a", 0, Rows(0, {1})});
  Call& get = Submit(GetOp{"a"});
  Call& refused = Submit(WriteOp{"a", 0, Rows(2, {1})});
  engine_.Poll(now_);
  EXPECT_FALSE(get.code || refused.code);
  EXPECT_EQ(engine_.stats().free_pages, kPages);
  Drain();
  EXPECT_THAT(get.lengths, ElementsAre(1, 0));
  EXPECT_EQ(engine_.stats().free_pages, kPages - 1);
}

TEST_F(EngineTest, APageThatAStepReadsIsNotRewrittenInIt) {
  Do(WriteOp{"a", 0, Rows(0, {1})});
  Call& read = Submit(Decode({{"a"}}));
  Submit(ReleaseOp{"a"});
  Submit(WriteOp{"b", 0, Rows(0, {7})});
  Drain();
  EXPECT_EQ(read.Mean(), 1);
}

TEST_F(EngineTest, AStepSparesTheLastAttentionOnlyIfItCannotReachItsRows) {
  const auto spares = [&](SequenceId id, int64_t position) {
    Do(Decode({{.id = id, .write = Rows(position, {7})}}));
    return backend_.steps.back().spares_last_attention;
  };
  for (const char* id : {"a", "b"}) Do(WriteOp{id, 0, Rows(0, {1, 2})});
  Mean("a");
  EXPECT_TRUE(spares("b", 2));
  EXPECT_TRUE(spares("a", 2));
  EXPECT_FALSE(spares("a", 2));
  EXPECT_TRUE(spares("b", 3));
  EXPECT_TRUE(spares("a", 3));
  EXPECT_FALSE(spares("b", 4));  // It takes a page.

  Do(ForkOp{"a", "fork"});
  Mean("fork");
  Do(ReleaseOp{"fork"});
  EXPECT_FALSE(spares("a", 3));  // The page that the fork reads is now its own again.
}

TEST_F(EngineTest, AForkKeepsWhatWasWrittenJustBeforeIt) {
  Submit(WriteOp{"a", 0, Rows(0, {2})});
  Submit(ForkOp{"a", "d"});
  Call& child = Submit(Decode({{"d", 1, Rows(1, {4})}}));
  Call& parent = Submit(Decode({{"a", 1, Rows(1, {8})}}));
  Drain();
  EXPECT_EQ(child.Mean(), 3);
  EXPECT_EQ(parent.Mean(), 5);
}

TEST_F(EngineTest, TheSourceOfACopyDoesNotBecomeADestination) {
  Do(WriteOp{"a", 0, Rows(0, {2})});
  Do(WriteOp{"b", 0, Rows(0, {10})});
  Do(ForkOp{"a", "a2"});
  Do(ForkOp{"b", "b2"});
  Call& a = Submit(Decode({{"a", 1, Rows(1, {4})}}));
  Submit(ReleaseOp{"a2"});
  Call& b = Submit(Decode({{"b", 1, Rows(1, {20})}}));
  Drain();
  EXPECT_EQ(a.Mean(), 3);
  EXPECT_EQ(b.Mean(), 15);
}

TEST_F(EngineTest, CopyOnWriteKeepsTheOtherLayers) {
  Do(WriteOp{"a", 0, Rows(0, {1, 1, 1, 1, 6})});
  Do(WriteOp{"a", 1, Rows(0, {3})});
  Do(ForkOp{"a", "d"});
  EXPECT_EQ(engine_.stats().shared_pages, 2);
  Do(WriteOp{"d", 1, Rows(0, {9, 9, 9, 9, 9})});
  EXPECT_EQ(engine_.stats().shared_pages, 0);
  EXPECT_EQ(Mean("d", 0), 2);
  EXPECT_EQ(Mean("d", 1), 9);
  EXPECT_EQ(Mean("a", 1), 3);
}

TEST_F(EngineTest, APageStaysWhileAnyLayerNeedsIt) {
  Do(WriteOp{"a", 0, Rows(0, std::vector<float>(9))});
  Do(WriteOp{"a", 1, Rows(0, std::vector<float>(5))});
  Do(WriteOp{"a", 0, Rows(1, {})});
  EXPECT_THAT(Lengths("a"), ElementsAre(1, 5));
  EXPECT_EQ(engine_.stats().free_pages, kPages - 2);
  Do(TruncateOp{"a", 4});
  EXPECT_THAT(Lengths("a"), ElementsAre(1, 4));
  EXPECT_EQ(engine_.stats().free_pages, kPages - 1);
}

TEST_F(EngineTest, AFullCacheStillTakesRetriesRollbacksAndLaterLayers) {
  Do(WriteOp{"b", 0, Rows(0, {1, 1, 1, 1})});
  Do(ForkOp{"b", "d"});
  Do(WriteOp{"d", 0, Rows(4, {6})});
  Do(WriteOp{"a", 0, Rows(0, {1})});
  FillCache();
  Do(WriteOp{"d", 0, Rows(4, {6})});
  Do(WriteOp{"a", 1, Rows(0, {1})});
  Do(WriteOp{"d", 0, Rows(1, {5})});  // The page that it gives up takes the copy.
  EXPECT_EQ(Mean("d"), 3);
  EXPECT_EQ(Mean("b"), 1);
  EXPECT_EQ(Finish(WriteOp{"b", 0, Rows(4, {1})}).code, StatusCode::kResourceExhausted);
}

TEST_F(EngineTest, ADecodeThatFailsAtItsLastItemChangesNothing) {
  Do(WriteOp{"a", 0, Rows(0, {2, 4})});
  Do(WriteOp{"b", 0, Rows(0, {1, 1, 1, 1}, 5)});
  FillCache();
  const CacheStats before = engine_.stats();
  const std::array<uint32_t, 1> too_many = {5};
  const std::vector<std::pair<DecodeOp::Item, StatusCode>> failures = {
      {{"b", 1, Rows(4, {1}, 6)}, StatusCode::kResourceExhausted},
      {{"b", 1, Rows(3, {1}, 4)}, StatusCode::kAborted},
      {{"b", 1, Rows(9, {1}, 6)}, StatusCode::kFailedPrecondition},
      {{"b", 1, {}, too_many}, StatusCode::kOutOfRange},
      {{"nobody"}, StatusCode::kNotFound}};
  for (const auto& [item, code] : failures) {
    EXPECT_EQ(Finish(Decode({{"a", 1, Rows(0, {9}, 7)}, item})).code, code);
    EXPECT_EQ(engine_.stats(), before);
    EXPECT_EQ(Mean("a"), 3);
  }
  Do(WriteOp{"a", 0, Rows(2, {}, 0)});  // Neither fence has moved.
  Do(WriteOp{"b", 0, Rows(4, {}, 5)});
}

TEST_F(EngineTest, ExpiredAndCancelledCallsAreDroppedBeforeTheyTakePages) {
  Call& running = Occupy(Decode({{"c"}}));
  running.request.cancelled = true;
  Call& expired = Submit(WriteOp{"a", 0, Rows(0, {1})});
  expired.request.deadline = now_ + seconds(1);
  Call& cancelled = Submit(WriteOp{"b", 0, Rows(0, {1})});
  cancelled.request.cancelled = true;
  Call& live = Submit(Decode({{"a"}}));
  live.request.deadline = now_ + seconds(3);
  now_ += seconds(2);
  Drain();
  EXPECT_EQ(running.code, StatusCode::kOk);
  EXPECT_EQ(expired.code, StatusCode::kDeadlineExceeded);
  EXPECT_EQ(cancelled.code, StatusCode::kCancelled);
  EXPECT_EQ(live.code, StatusCode::kOk);
  EXPECT_EQ(live.request.queue_wait, seconds(2));
  EXPECT_EQ(engine_.stats().free_pages, kPages);
}

TEST_F(EngineTest, AFaultFailsAllThatIsUnansweredAndAllThatFollows) {
  Call& running = Occupy(WriteOp{"a", 0, Rows(0, {1})});
  Call& get = Submit(GetOp{"a"});
  Submit(GetOp{"b"});
  engine_.Poll(now_);
  Call& waiting = Submit(CreateOp{"d"});
  backend_.fault = absl::InternalError("injected");
  EXPECT_FALSE(engine_.Poll(now_));
  backend_.fault = absl::OkStatus();
  for (const Call* call : {&running, &get, &waiting, &Finish(GetOp{"a"})}) {
    EXPECT_EQ(call->code, StatusCode::kUnavailable);
  }
  EXPECT_EQ(faults_, 1);
  EXPECT_FALSE(engine_.WaitForRequests());
}

TEST_F(EngineTest, AFaultAtLaunchIsLatchedToo) {
  backend_.fault = absl::ResourceExhaustedError("injected");
  EXPECT_EQ(Finish(Decode({{"a"}})).code, StatusCode::kUnavailable);
  EXPECT_FALSE(engine_.serving().ok());
}

TEST_F(EngineTest, ClosingRunsWhatWaitsUntilTheDeadline) {
  Occupy(Decode({{"c"}}));
  Call& first = Submit(WriteOp{"a", 0, Rows(0, {1})});
  Call& second = Submit(WriteOp{"a", 0, Rows(1, {1})});
  engine_.Close(now_ + seconds(5));
  EXPECT_EQ(Submit(GetOp{"a"}).code, StatusCode::kUnavailable);
  engine_.Poll(now_);
  now_ += seconds(5);
  Drain();
  EXPECT_EQ(first.code, StatusCode::kOk);
  EXPECT_EQ(second.code, StatusCode::kUnavailable);
}

TEST_F(EngineTest, ALongRunOfCallsOnOneSequenceKeepsItsOrder) {
  for (int i = 0; i < 600; ++i) Submit(WriteOp{"a", 0, Rows(i % 30, {1}, i)});
  Drain();
  for (const Call& call : calls_) ASSERT_EQ(call.code, StatusCode::kOk);
}

TEST_F(EngineTest, SequencesAreLimited) {
  CostModel costs(backend_);
  Cache cache(layout_, costs);
  const auto apply = [&](const Operation& operation) {
    Progress progress;
    return cache.Apply(operation, progress, 0).code();
  };
  for (int i = 0; i < kMaxSequences; ++i) {
    ASSERT_EQ(apply(CreateOp{std::to_string(i)}), StatusCode::kOk);
  }
  EXPECT_EQ(apply(CreateOp{"more"}), StatusCode::kResourceExhausted);
  EXPECT_EQ(apply(ForkOp{"0", "more"}), StatusCode::kResourceExhausted);
  ASSERT_EQ(apply(ReleaseOp{"1"}), StatusCode::kOk);
  EXPECT_EQ(apply(ForkOp{"0", "more"}), StatusCode::kOk);
}

TEST(QueueBudget, RefusesWhatDoesNotFitUnlessItIsAlone) {
  QueueBudget budget(100);
  absl::StatusOr<QueueBudget::Reservation> first = budget.Reserve(60);
  EXPECT_TRUE(absl::IsResourceExhausted(budget.Reserve(41).status()));
  EXPECT_TRUE(budget.Reserve(40).ok());
  first->reset();
  EXPECT_TRUE(budget.Reserve(1000).ok());
  EXPECT_EQ(budget.used_bytes(), 0);
}

TEST(QueueBudget, LargeCallsCannotShutOutSmallOnes) {
  QueueBudget budget(1280);
  std::vector<QueueBudget::Reservation> held;
  held.push_back(budget.Reserve(5000).value());
  EXPECT_FALSE(budget.TakeOverflow());
  EXPECT_FALSE(budget.Reserve(11).ok());
  for (int i = 0; i < 16; ++i) held.push_back(budget.Reserve(10).value());
  EXPECT_FALSE(budget.Reserve(1).ok());
  EXPECT_TRUE(budget.TakeOverflow());
  held.clear();
  EXPECT_EQ(budget.used_bytes(), 0);
}

}  // namespace
}  // namespace mla
