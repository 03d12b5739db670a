// Large writes and reads, which pass through several steps while other calls go by.
#include <gmock/gmock.h>

#include <deque>

#include "kernels/host_rows.h"
#include "server/engine/engine.h"
#include "tests/engine/held_backend.h"

namespace mla {
namespace {

class LargeTransfers : public ::testing::Test {
 protected:
  static constexpr int64_t kStepRows = Batcher::kStepTransferBytes / 1152;
  static constexpr int64_t kRows = 5 * kStepRows + 7;

  struct Call {
    Request request;
    std::optional<absl::StatusCode> code;
  };

  LargeTransfers() {
    std::vector<float> values(kRows * kRowValues);
    for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(i % 251);
    rows_ = EncodeRows(KvFormat::kBf16, values);
    for (const char* id : {"long", "other"}) Submit(CreateOp{id});
    Drain();
    backend_.allowed = 0;
  }

  Call& Submit(Operation operation) {
    Call& call = calls_.emplace_back();
    call.request.operation = std::move(operation);
    call.request.on_done = [&call](const absl::Status& status) {
      EXPECT_FALSE(call.code) << "answered twice";
      call.code = status.code();
    };
    engine_.Submit(call.request, now_);
    return call;
  }

  Call& Write(SequenceId id, int64_t count, int64_t position = 0) {
    return Submit(WriteOp{id, 0, {position, count, 0, {.data = rows_.data.data()}}});
  }

  void RunSteps(int steps) {
    backend_.allowed = steps;
    for (int i = 0; i <= steps; ++i) engine_.Poll(now_);
  }

  void Drain() {
    backend_.allowed = HeldBackend::kAll;
    for (int polls = 0; engine_.Poll(now_); ++polls) ASSERT_LT(polls, 1000);
  }

  const BackendOptions layout_ = {KvFormat::kBf16, 1, 64, 400, 1024, 4 << 20};
  HeldBackend backend_{layout_};
  Engine engine_{backend_, layout_};
  TimePoint now_;
  EncodedRows rows_;
  std::deque<Call> calls_;
};

TEST_F(LargeTransfers, OtherSequencesPassAndItsOwnWaits) {
  const Call& write = Write("long", kRows);
  RunSteps(0);
  std::vector<uint8_t> stored(rows_.data.size());
  uint32_t length = 0;
  const Call& get = Submit(GetOp{"long", &length});
  const Call& fork = Submit(ForkOp{"long", "child"});
  const Call& read = Submit(ReadOp{"child", 0, 0, kRows, stored.data()});
  const Call& release = Submit(ReleaseOp{"child"});
  const Call& small = Write("other", 1);
  std::vector<uint8_t> output(1024);
  const Call& decode = Submit(DecodeOp{.heads = 1,
                                       .softmax_scale = 1,
                                       .items = {{"other"}},
                                       .query = {.data = rows_.data.data()},
                                       .output = output.data()});
  RunSteps(2);
  EXPECT_EQ(small.code, absl::StatusCode::kOk);
  EXPECT_EQ(decode.code, absl::StatusCode::kOk);
  EXPECT_FALSE(write.code || get.code || fork.code || read.code || release.code);

  Drain();
  for (const Call& call : calls_) EXPECT_EQ(call.code, absl::StatusCode::kOk);
  EXPECT_EQ(length, kRows);
  EXPECT_TRUE(stored == rows_.data);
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
  Drain();
  EXPECT_EQ(begun.code, absl::StatusCode::kOk);
  EXPECT_EQ(begun.request.progress.rows, kRows);
  EXPECT_EQ(behind.code, absl::StatusCode::kUnavailable);
}

TEST_F(LargeTransfers, OneIsRefusedWholeOrFailedOnce) {
  const Call& past_the_end = Write("other", kRows, 1);
  const Call& write = Write("long", kRows);
  RunSteps(1);
  EXPECT_EQ(past_the_end.code, absl::StatusCode::kFailedPrecondition);
  backend_.fault = absl::InternalError("injected");
  Drain();
  EXPECT_EQ(write.code, absl::StatusCode::kUnavailable);
}

}  // namespace
}  // namespace mla
