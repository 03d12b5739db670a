// An error at each call of the device in turn, under the real backend and engine.
#include <gmock/gmock.h>

#include <deque>
#include <set>

#include "kernels/open_device.h"
#include "kernels/rows/codec.h"
#include "kernels/rows/host_rows.h"
#include "server/engine/engine.h"
#include "tests/support/faulty_device.h"

namespace mla {
namespace {

// A history that makes every kind of call, with a device that fails at its `fail_at`th, and only
// then: an engine that carried on would get plausible answers.
class FaultAtOneCall {
 public:
  FaultAtOneCall(const std::string& backend, int fail_at) {
    const auto before = [this, fail_at](std::string_view call) {
      if (device_calls_++ != fail_at) return absl::OkStatus();
      failed_call_ = call;
      return absl::InternalError("injected");
    };
    backend_ = CreateBackend(std::make_unique<FaultyDevice>(
                                 OpenDevice({.backend = backend, .cpu_threads = 1}).value(),
                                 DeviceFaults{before}),
                             layout_)
                   .value();
    engine_.emplace(*backend_, layout_, EngineObserver{.on_fault = [this](auto&) { ++faults_; }});
  }

  // Returns the call that failed. Empty if the history is shorter than that.
  std::string Run() {
    const auto rows = [&](int64_t position, int64_t count) {
      return NewRows{position, count, 0, {.data = std::span(twos_.data)}};
    };
    const std::array<int32_t, 4> positions = {1, 0};
    const ListedRows listed = {std::span(positions), 2, 1};
    Submit(CreateOp{"a"});
    Submit(WriteOp{"a", 0, rows(0, 3)});
    Submit(ForkOp{"a", "b"});
    SubmitDecode({{"b", 1, rows(3, 1)}});
    Submit(ReadOp{{"b", 0, 4}, 0, std::span(read_)});
    Finish();
    // These take several chunks and several steps.
    std::vector<DecodeOp::Item> sparse(backend_->info().backend == "cpu" ? 900 : 1,
                                       {.id = "a", .listed_rows = {&listed, 1}});
    sparse.push_back({"b"});
    SubmitDecode(sparse);
    Finish();

    Submit(CreateOp{"later"});
    Finish();
    bool lost = false;
    for (const Call& call : calls_) {
      EXPECT_EQ(call.answers, 1);
      lost = lost || call.code != absl::StatusCode::kOk;
      EXPECT_EQ(call.code, lost ? absl::StatusCode::kUnavailable : absl::StatusCode::kOk);
      for (size_t at = 0; !lost && at < call.output.size(); at += 1024) {
        EXPECT_EQ(Bf16ToFloat(LoadU16(&call.output[at])), 2);
      }
    }
    EXPECT_EQ(lost, !failed_call_.empty());
    EXPECT_EQ(faults_, lost ? 1 : 0);
    EXPECT_EQ(engine_->serving().ok(), !lost);
    return failed_call_;
  }

 private:
  struct Call {
    Request request;
    int answers = 0;
    absl::StatusCode code{};
    std::vector<uint8_t> output;
  };

  void Submit(Operation operation, std::vector<uint8_t> output = {}) {
    Call& call = calls_.emplace_back();
    call.output = std::move(output);
    call.request.operation = std::move(operation);
    call.request.on_done = [&call](const absl::Status& status) {
      ++call.answers;
      call.code = status.code();
    };
    engine_->Submit(call.request, {});
  }

  void SubmitDecode(const std::vector<DecodeOp::Item>& items) {
    std::vector<uint8_t> output(items.size() * 1024);
    const DecodeOp op = {.heads = 1,
                         .softmax_scale = 1,
                         .items = items,
                         .query = {.data = std::span(zeros_)},
                         .output = std::span(output)};
    Submit(op, std::move(output));
  }

  void Finish() {
    while (engine_->Poll({})) continue;
  }

  const BackendOptions layout_ = {KvFormat::kBf16, 1, 4, 8, 64, 2 << 20};
  const EncodedRows twos_ = EncodeRows(KvFormat::kBf16, std::vector<float>(3 * kRowValues, 2));
  const std::vector<uint8_t> zeros_ = std::vector<uint8_t>(901 * 1152);
  std::vector<uint8_t> read_ = std::vector<uint8_t>(4 * 1152);
  std::deque<Call> calls_;
  int device_calls_ = 0;
  int faults_ = 0;
  std::string failed_call_;
  std::unique_ptr<Backend> backend_;
  std::optional<Engine> engine_;
};

std::set<std::string> FailEachCall(const std::string& backend) {
  std::set<std::string> failed;
  for (int index = 0; !::testing::Test::HasFailure(); ++index) {
    SCOPED_TRACE(index);
    const std::string call = FaultAtOneCall(backend, index).Run();
    if (call.empty()) break;
    failed.insert(call);
  }
  return failed;
}

TEST(DeviceFault, AtEachCallInTurnFailsAllThatFollowsAndNothingBefore) {
  EXPECT_THAT(
      FailEachCall("cpu"),
      ::testing::IsSupersetOf({"Record", "CopyPinned", "UpdateTable", "CopyPages", "WriteRows",
                               "ReadRows", "LocateRows", "Attend", "Done", "SecondsSince"}));
}

// Its work is asynchronous, and its copies have streams of their own.
TEST(DeviceFault, LikewiseOnTheSimulatedGpu) {
  EXPECT_THAT(FailEachCall("gfx950-sim"), ::testing::Contains("Precede"));
}

}  // namespace
}  // namespace mla
