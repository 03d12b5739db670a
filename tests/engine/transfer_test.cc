// Large writes and reads, which pass through several steps while other calls go by.
#include "tests/engine/engine_fixture.h"

namespace mla {
namespace {

class LargeTransfers : public EngineTest {
 protected:
  static constexpr int64_t kStepRows = Batcher::kStepTransferBytes / 1152;
  static constexpr int64_t kRows = 5 * kStepRows + 7;
  static constexpr int kMostPolls = 1000;

  LargeTransfers() : EngineTest({KvFormat::kBf16, 1, 64, 400, 1024, 4 << 20}, {}) {
    std::vector<float> values(kRows * kRowValues);
    for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(i % 251);
    written_ = EncodeRows(KvFormat::kBf16, values);
    for (const char* id : {"long", "other"}) Do(CreateOp{id});
    backend_.allowed = 0;
  }

  Call& Write(SequenceId id, int64_t count, int64_t position = 0) {
    return Submit(WriteOp{id, 0, {position, count, 0, {.data = std::span(written_.data)}}});
  }

  EncodedRows written_;
};

class KeyedTransfers : public EngineTest {
 protected:
  KeyedTransfers()
      : EngineTest({.format = KvFormat::kBf16,
                    .layers = 2,
                    .page_tokens = 4,
                    .pages = 8,
                    .table_entries = 256,
                    .staging_bytes = 2 << 20,
                    .index_layers = {1}},
                   {}) {}
};

TEST_F(KeyedTransfers, KeysThatMoveDoNotDisturbAReadInTheSameStep) {
  WriteOp keyed("a", 1, Rows(0, {1, 2}));
  keyed.keys = {.data = std::span(zeros_), .shape = kIndexKeyRows};
  Do(keyed);
  Do(WriteOp{"b", 0, Rows(0, {7})});
  const std::array<uint32_t, 1> path = {1};
  std::vector<uint8_t> row(1152);
  Submit(Keep({{"a", 0, path, 1}}, {1}));
  Do(ReadOp{{"b", 0, 1}, 0, std::span(row)});
  EXPECT_FALSE(backend_.steps.back().moves.empty());
  EXPECT_EQ(Bf16ToFloat(LoadU16(row.data())), 7);
}

TEST_F(LargeTransfers, OtherSequencesPassAndItsOwnWaits) {
  const Call& write = Write("long", kRows);
  RunSteps(0);
  std::vector<uint8_t> stored(written_.data.size());
  const Call& get = Submit(GetOp{"long"});
  const Call& fork = Submit(ForkOp{"long", "child"});
  const Call& read = Submit(ReadOp{{"child", 0, kRows}, 0, std::span(stored)});
  const Call& release = Submit(ReleaseOp{"child"});
  const Call& small = Write("other", 1);
  const Call& decode = Submit(Decode({{"other"}}));
  RunSteps(2);
  EXPECT_EQ(small.code, StatusCode::kOk);
  EXPECT_EQ(decode.code, StatusCode::kOk);
  EXPECT_FALSE(write.code || get.code || fork.code || read.code || release.code);

  DrainWithin(kMostPolls);
  for (const Call& call : calls_) EXPECT_EQ(call.code, StatusCode::kOk);
  EXPECT_EQ(get.lengths[0], kRows);
  EXPECT_TRUE(stored == written_.data);
  for (const Step& step : backend_.steps) {
    for (const RowWrite& part : step.writes) EXPECT_LE(part.count, kStepRows);
    for (const RowRead& part : step.reads) EXPECT_LE(part.count, kStepRows);
  }
}

TEST_F(LargeTransfers, OneThatHasBegunFinishesThroughCancellationAndShutdown) {
  Call& begun = Write("long", kRows);
  const Call& behind = Write("other", kRows);
  RunSteps(1);
  begun.request.cancelled = true;
  engine_.Close(now_);
  DrainWithin(kMostPolls);
  EXPECT_EQ(begun.code, StatusCode::kOk);
  EXPECT_EQ(begun.request.progress.rows, kRows);
  EXPECT_EQ(behind.code, StatusCode::kUnavailable);
}

TEST_F(LargeTransfers, OneIsRefusedWholeOrFailedOnce) {
  const Call& past_the_end = Write("other", kRows, 1);
  const Call& write = Write("long", kRows);
  RunSteps(1);
  EXPECT_EQ(past_the_end.code, StatusCode::kFailedPrecondition);
  backend_.fault = absl::InternalError("injected");
  DrainWithin(kMostPolls);
  EXPECT_EQ(write.code, StatusCode::kUnavailable);
}

}  // namespace
}  // namespace mla
