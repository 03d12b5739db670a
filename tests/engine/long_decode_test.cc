// Decodes that take several steps, and the refusal of those that would wait too long.
#include "tests/engine/engine_fixture.h"

namespace mla {
namespace {

// Each step is reported to take a second, so a step's work stays at its least.
class LongDecodes : public EngineTest {
 protected:
  static constexpr int kLength = 4000;  // Four items of it make a step.

  explicit LongDecodes(EngineOptions options = {}) : EngineTest(options, 5200) {
    backend_.kernel_seconds = 1;
    Do(WriteOp{"a", 0, Rows(0, std::vector<float>(kLength, 3))});
    Do(WriteOp{"b", 0, Rows(0, {5})});
    reports_.clear();
  }

  DecodeOp Huge(int items, SequenceId id = "a") const {
    return Decode(std::vector<DecodeOp::Item>(items, {id}));
  }
};

TEST_F(LongDecodes, SmallCallsPassEvenWithAnotherKernelAndBehindManyThatCannot) {
  Call& huge = Occupy(Huge(100));
  for (int i = 0; i < 300; ++i) Submit(GetOp{"a"});
  Call& rollback = Submit(TruncateOp{"a", 0});
  Call& small = Submit(Decode({{"b"}}, 3));
  RunSteps(3);
  EXPECT_EQ(small.code, StatusCode::kOk);
  EXPECT_FALSE(huge.code || rollback.code);
  Drain();
  EXPECT_EQ(small.Mean(), 5);
  for (int item = 0; item < 100; ++item) ASSERT_EQ(huge.Mean(item), 3) << item;
  EXPECT_EQ(rollback.code, StatusCode::kOk);
  const int64_t step_work = CostModel(backend_).LeastStepWork();
  for (const StepReport& step : reports_) EXPECT_LE(step.work, 2 * step_work);
}

TEST_F(LongDecodes, OneLargeItemIsCutByToken) {
  const Call& call = Finish(Decode({{"a", 4, Rows(0, {2, 4, 6, 8})}}, 128));
  EXPECT_EQ(reports_.size(), 1) << "a short one is not";
  EXPECT_EQ(call.Mean(3 * 128), 5);

  Do(WriteOp{"a", 0, Rows(0, std::vector<float>(2046))});
  reports_.clear();
  const Call& large = Finish(Decode({{"a", 3, Rows(2046, {0, 2048, 6147})}}, 128));
  EXPECT_EQ(reports_.size(), 3);
  EXPECT_THAT((std::array{large.Mean(0), large.Mean(128), large.Mean(3 * 128 - 1)}),
              ElementsAre(0, 1, 4));
}

TEST_F(LongDecodes, TokensThatShareAPassOverTheRowsAreNotCutApart) {
  Do(WriteOp{"a", 0, Rows(0, std::vector<float>(20000, 3))});
  const auto tokens_by_step = [&](int heads) {
    backend_.steps.clear();
    EXPECT_EQ(Finish(Decode({{"a", 8}}, heads)).Mean(8 * heads - 1), 3);
    std::vector<int32_t> tokens;
    tokens.reserve(backend_.steps.size());
    for (const Step& step : backend_.steps) tokens.push_back(step.items.at(0).query_tokens);
    return tokens;
  };
  EXPECT_THAT(tokens_by_step(2), ElementsAre(8));
  EXPECT_THAT(tokens_by_step(4), ElementsAre(4, 4));
}

TEST_F(LongDecodes, AnExtendLetsOthersPassAndSkipsTheRowsThatItsTokensCannotSee) {
  constexpr int kTokens = 1024;
  std::vector<float> values(kTokens);
  for (int i = 0; i < kTokens; ++i) values[i] = static_cast<float>(2 * (i % 100));
  const Call& extend = Occupy(Decode({{"c", kTokens, Rows(0, values)}}));
  const Call& small = Submit(Decode({{"b"}}));
  RunSteps(2);
  EXPECT_EQ(small.code, StatusCode::kOk);
  EXPECT_FALSE(extend.code);
  Drain();
  float sum = 0;
  for (int i = 0; i < kTokens; ++i) {
    const float mean = (sum += values[i]) / static_cast<float>(i + 1);
    ASSERT_NEAR(extend.Mean(i), mean, mean / 128) << i;
  }
  int64_t pairs = 0;
  for (const Step& step : backend_.steps) {
    for (const AttendItem& item : step.items) {
      pairs += int64_t{item.query_tokens} * std::ranges::max(step.VisibleTo(item));
    }
  }
  EXPECT_LT(pairs, kTokens * kTokens * 3 / 4);
}

TEST_F(LongDecodes, AnyNumberOfCallsOnOneSequenceNeitherDelaysNorRefusesAnother) {
  Do(Huge(4));
  const std::vector<DecodeOp> kinds = {Huge(4), Decode({{"a", 1, Rows(kLength - 1, {3})}})};
  for (const DecodeOp& kind : kinds) {
    const size_t first = calls_.size();
    Occupy(Huge(4));
    for (int i = 0; i < 600; ++i) Submit(kind);
    Call& small = Submit(Decode({{"b"}}));
    Call& next = Submit(Decode({{"b", 1, Rows(1, {7})}}));
    small.request.deadline = next.request.deadline = now_ + seconds(9);
    RunSteps(6);
    EXPECT_EQ(small.code, StatusCode::kOk);
    EXPECT_EQ(next.code, StatusCode::kOk);
    for (size_t i = first; i < calls_.size(); ++i) calls_[i].request.cancelled = true;
    Drain();
  }
}

TEST_F(LongDecodes, SeveralTakeTurns) {
  Do(ForkOp{"a", "d"});
  Call& longer = Occupy(Huge(200));
  Call& shorter = Submit(Huge(12, "d"));
  RunSteps(12);
  EXPECT_EQ(shorter.code, StatusCode::kOk);
  EXPECT_FALSE(longer.code);
  Drain();
}

TEST_F(LongDecodes, OneThatNobodyWaitsForIsLeftUnfinished) {
  Call& cancelled = Occupy(Huge(200));
  Call& behind = Submit(Decode({{"a"}}));
  cancelled.request.cancelled = true;
  engine_.Poll(now_);
  EXPECT_FALSE(cancelled.code) << "a step is still writing its output";
  Drain();
  EXPECT_EQ(cancelled.code, StatusCode::kCancelled);
  EXPECT_EQ(behind.Mean(), 3);
  EXPECT_LE(reports_.size(), 3);
}

TEST_F(LongDecodes, ClosingAndFaultsAnswerThemAndThoseBehind) {
  Call& closed = Occupy(Huge(200));
  Call& behind = Submit(GetOp{"a"});
  RunSteps(1);
  engine_.Close(now_);
  engine_.Poll(now_);
  EXPECT_EQ(behind.code, StatusCode::kUnavailable);
  engine_.Abandon(absl::InternalError("stuck"));
  EXPECT_FALSE(engine_.Poll(now_));
  EXPECT_EQ(closed.code, StatusCode::kUnavailable);
  EXPECT_EQ(faults_, 1);
}

TEST_F(LongDecodes, ACallThatWouldMissItsDeadlineIsRefusedAtOnce) {
  Do(Huge(4));  // Now it knows that four items take a second.
  Occupy(Huge(4));
  std::vector<Call*> calls;
  for (int i = 0; i < 10; ++i) {
    calls.push_back(&Submit(Huge(4)));
    calls.back()->request.deadline = now_ + seconds(9);
  }
  Call& patient = Submit(Huge(4));
  Call& release = Submit(ReleaseOp{"c"});
  release.request.deadline = now_ + seconds(1);
  engine_.Poll(now_);
  for (int i = 0; i < 10; ++i) {
    EXPECT_EQ(calls[i]->code == StatusCode::kResourceExhausted, i > 5) << i;
  }
  Drain();
  EXPECT_EQ(patient.code, StatusCode::kOk);
  EXPECT_EQ(release.code, StatusCode::kOk);
}

TEST(Pace, ARunOfSmallCallsDoesNotMakeALargeOneDear) {
  Pace pace(3000);
  for (int i = 0; i < 100'000; ++i) pace.RecordStep(200, 12.2e-6);
  EXPECT_NEAR(pace.SecondsFor(1'600'000), 1.6e-3, 0.2e-3);

  // The device turns out to be half as fast as its model.
  pace.RecordStep(1'600'000, 3.212e-3);
  for (int i = 0; i < 100'000; ++i) pace.RecordStep(200, 12.4e-6);
  EXPECT_NEAR(pace.SecondsFor(1'600'000), 3.212e-3, 1e-5);
  EXPECT_NEAR(pace.SecondsFor(pace.step_work()), Pace::kStepSeconds, 1e-4);
}

TEST(Pace, StepsStayShortOnADeviceFarSlowerThanItsModel) {
  Pace pace(3000);
  pace.RecordStep(200, 0.02);
  EXPECT_EQ(pace.step_work(), 3000);
}

class LimitedWait : public LongDecodes {
 protected:
  LimitedWait() : LongDecodes({.max_queue_wait = std::chrono::milliseconds(2500)}) {}
};

TEST_F(LimitedWait, HeavyCallsDoNotCountAgainstLightOnes) {
  Do(Huge(4));
  Occupy(Decode({{"c"}}));
  Call& first = Submit(Huge(40));
  Call& second = Submit(Huge(40));
  Call& light = Submit(Decode({{"b"}}));
  Drain();
  EXPECT_EQ(first.code, StatusCode::kOk);
  EXPECT_EQ(second.code, StatusCode::kResourceExhausted);
  EXPECT_EQ(light.code, StatusCode::kOk);
  Occupy(Decode({{"c"}}));
  EXPECT_EQ(Finish(Huge(40)).code, StatusCode::kOk) << "the backlog is empty again";
}

}  // namespace
}  // namespace mla
