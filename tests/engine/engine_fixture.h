// An engine over the cpu backend, which the test steps by hand.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <deque>

#include "kernels/rows/codec.h"
#include "kernels/rows/host_rows.h"
#include "server/base/errors.h"
#include "server/engine/engine.h"
#include "tests/engine/held_backend.h"

namespace mla {

using absl::StatusCode;
using std::chrono::seconds;
using ::testing::ElementsAre;

// Pages of four tokens in two layers. The query is 0, so an output is the mean of the visible rows.
class EngineTest : public ::testing::Test {
 protected:
  static constexpr int kPages = 8;

  struct Call {
    float Mean(int query = 0) const { return Bf16ToFloat(LoadU16(&output[query * 1024])); }

    Request request;
    std::optional<StatusCode> code;
    std::vector<uint8_t> output;
    std::array<uint32_t, 2> lengths = {};
    Owner owner = Owner::kNone;
    Reason reason = Reason::kUnspecified;
  };

  explicit EngineTest(EngineOptions options = {}, int32_t pages = kPages)
      : EngineTest({KvFormat::kBf16, 2, 4, pages, 32 * pages, 2 << 20}, options) {}

  EngineTest(const BackendOptions& layout, EngineOptions options)
      : layout_(layout), options_(options) {
    for (const char* id : {"a", "b", "c"}) Do(CreateOp{id});
  }

  // Rows that hold `values`, one each.
  NewRows Rows(int64_t position, const std::vector<float>& values, uint64_t revision = 0) {
    std::vector<float> wide;
    for (const float value : values) wide.insert(wide.end(), kRowValues, value);
    rows_.push_back(EncodeRows(KvFormat::kBf16, wide));
    return {position, std::ssize(values), revision, {.data = std::span(rows_.back().data)}};
  }

  DecodeOp Decode(std::vector<DecodeOp::Item> items, int heads = 1, int layer = 0) const {
    return {.layer = layer,
            .heads = heads,
            .softmax_scale = 1,
            .items = std::move(items),
            .query = {.data = std::span(zeros_)}};
  }

  Call& Submit(Operation operation) {
    Call& call = calls_.emplace_back();
    if (auto* op = std::get_if<DecodeOp>(&operation)) {
      size_t tokens = 0;
      for (const DecodeOp::Item& item : op->items) tokens += item.query_tokens;
      call.output.resize(tokens * op->heads * kDefaultShape.output_bytes(op->output_type));
      op->output = std::span(call.output);
    }
    const auto keep_state = [&call](const SequenceState& state) {
      std::ranges::copy(state.lengths, call.lengths.begin());
      call.owner = state.owner;
    };
    if (auto* op = std::get_if<GetOp>(&operation)) op->on_state = keep_state;
    if (auto* op = std::get_if<AttachOp>(&operation)) op->on_state = keep_state;
    if (auto* op = std::get_if<Batched<CreateOp>>(&operation)) op->items[0].on_state = keep_state;
    call.request.operation = std::move(operation);
    call.request.on_done = [&call](const absl::Status& status) {
      EXPECT_FALSE(call.code) << "answered twice";
      call.code = status.code();
      call.reason = ReasonOf(status);
      EXPECT_EQ(call.reason == Reason::kUnspecified, status.ok()) << status;
    };
    engine_.Submit(call.request, now_);
    return call;
  }

  void RunSteps(int steps) {
    backend_.allowed = steps;
    for (int i = 0; i <= steps; ++i) engine_.Poll(now_);
  }

  void DrainWithin(int most_polls) {
    backend_.allowed = HeldBackend::kAll;
    for (int polls = 0; engine_.Poll(now_); ++polls) ASSERT_LT(polls, most_polls);
  }

  void Drain() { DrainWithin(10000); }

  Call& Finish(Operation operation) {
    Call& call = Submit(std::move(operation));
    Drain();
    return call;
  }

  void Do(Operation operation) { EXPECT_EQ(Finish(std::move(operation)).code, StatusCode::kOk); }

  // Starts a step that does not finish until the test lets it.
  Call& Occupy(Operation operation) {
    backend_.allowed = 0;
    Call& call = Submit(std::move(operation));
    engine_.Poll(now_);
    return call;
  }

  float Mean(SequenceId id, int layer = 0) { return Finish(Decode({{id}}, 1, layer)).Mean(); }
  std::array<uint32_t, 2> Lengths(SequenceId id) { return Finish(GetOp{id}).lengths; }

  // The value that each row of the layer holds.
  std::vector<float> Values(SequenceId id, int layer = 0) {
    std::vector<float> values(Lengths(id)[layer]);
    std::vector<uint8_t> data(values.size() * 1152);
    Do(ReadOp{{id, 0, std::ssize(values)}, layer, std::span(data)});
    for (size_t i = 0; i < values.size(); ++i) values[i] = Bf16ToFloat(LoadU16(&data[i * 1152]));
    return values;
  }

  template <typename Item>
  static Batched<Item> All(std::vector<Item> items) {
    Batched<Item> op;
    op.items = std::move(items);
    return op;
  }

  static KeepOp Keep(const std::vector<KeptPath>& items, std::vector<int32_t> layers = {0, 1}) {
    KeepOp op;
    op.layers = std::move(layers);
    for (const KeptPath& item : items) op.Add(item);
    return op;
  }

  void FillCache() {
    Do(WriteOp{"c", 0, Rows(0, std::vector<float>(4 * engine_.stats().free_pages))});
    ASSERT_EQ(engine_.stats().free_pages, 0);
  }

  const BackendOptions layout_;
  const EngineOptions options_;
  const std::vector<uint8_t> zeros_ = std::vector<uint8_t>(1024 * 1152);
  HeldBackend backend_{layout_};
  std::vector<StepReport> reports_;
  int faults_ = 0;
  std::vector<std::string> expired_;
  Engine engine_{
      backend_,
      layout_,
      {.on_step = [this](const StepReport& step) { reports_.push_back(step); },
       .on_fault = [this](const absl::Status&) { ++faults_; },
       .on_expired =
           [this](const auto& ids) { expired_.insert(expired_.end(), ids.begin(), ids.end()); }},
      options_};
  TimePoint now_;
  std::deque<Call> calls_;
  std::deque<EncodedRows> rows_;
};

}  // namespace mla
