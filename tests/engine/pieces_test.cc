// How the executor cuts a step into pieces, on a cpu that claims a GPU's streams.
#include <gtest/gtest.h>

#include "kernels/open_device.h"
#include "kernels/rows/codec.h"
#include "kernels/rows/host_rows.h"
#include "server/executor/backend.h"
#include "tests/support/streamed_device.h"

namespace mla {
namespace {

class Pieces : public ::testing::Test {
 protected:
  static constexpr int kItems = 64;

  struct Rows {
    int batch;                   // Each of the two has pages of its own.
    bool spares_last_attention;  // Otherwise the step also enters both in the table.
  };

  void TearDown() override { EXPECT_EQ(device_->races() > 0, expects_races_); }

  // Item i writes one row that holds `first` + i, and sees only that. Returns the launches.
  int Submit(int heads, int64_t work, int first, std::vector<uint8_t>& output,
             Rows rows_of = {0, false}) {
    const size_t item_bytes = heads * kDefaultShape.output_bytes(OutputType::kBf16);
    output.assign(kItems * item_bytes, 0xff);
    const size_t query_bytes = heads * kDefaultShape.query_bytes();
    std::vector<EncodedRows> rows(kItems);
    Step step = {
        .visible = std::vector(kItems, 1), .work = work, .heads = heads, .softmax_scale = 1};
    step.spares_last_attention = rows_of.spares_last_attention;
    for (int i = 0; i < 2 * kItems && !step.spares_last_attention; ++i) {
      step.table_updates.push_back({i, i});
    }
    for (int i = 0; i < kItems; ++i) {
      const SequenceLayer where = {rows_of.batch * kItems + i, 0};
      rows[i] = EncodeRows(KvFormat::kBf16, std::vector(kRowValues, static_cast<float>(first + i)));
      step.writes.push_back({where, 0, 1, {.data = std::span(rows[i].data)}});
      step.items.push_back({.where = where,
                            .query_tokens = 1,
                            .first_token = i,
                            .query = {queries_.subspan(i * query_bytes, query_bytes)},
                            .output = std::span(output).subspan(i * item_bytes, item_bytes)});
    }
    launches_ = 0;
    EXPECT_TRUE(backend_->Submit(step).ok());
    return launches_;
  }

  void ExpectFinished(int first, const std::vector<uint8_t>& output) {
    ASSERT_TRUE(backend_->Poll().value());
    for (size_t byte = 0; byte < output.size(); byte += 2) {
      const size_t item = byte / (output.size() / kItems);
      ASSERT_EQ(Bf16ToFloat(LoadU16(&output[byte])), first + item);
    }
  }

  const std::vector<uint8_t> zeros_ =
      std::vector<uint8_t>(kItems * 128 * kDefaultShape.query_bytes());
  const HostSpan<const uint8_t> queries_ = {std::span(zeros_), /*pinned=*/true};
  int launches_ = 0;
  bool expects_races_ = false;
  const DeviceFaults counter_ = {.before = [this](std::string_view call) {
    launches_ += call == "Attend";
    return absl::OkStatus();
  }};
  StreamedDevice* const device_ =
      new StreamedDevice(OpenDevice({.backend = "cpu", .cpu_threads = 1}).value(), counter_);
  const std::unique_ptr<Backend> backend_ =
      CreateBackend(std::unique_ptr<Device>(device_),
                    {KvFormat::kBf16, 1, 1, 2 * kItems, 2 * kItems})
          .value();
};

TEST_F(Pieces, MoreQueriesOrLongerKernelsMakeMore) {
  std::vector<uint8_t> output;
  for (const auto [heads, work, pieces] :
       {std::array{16, 20'000, 1}, {16, 100'000, 2}, {64, 70'000, 2}, {64, 130'000, 3}}) {
    EXPECT_EQ(Submit(heads, work, pieces, output), pieces);
    ExpectFinished(pieces, output);
  }
}

TEST_F(Pieces, ABusyDeviceGetsFewerAndNoStepOverwritesAnothers) {
  std::array<std::vector<uint8_t>, 4> outputs;
  for (int i = 0; i < 4; ++i) EXPECT_EQ(Submit(128, 240'000, 50 * i, outputs[i]), i == 0 ? 4 : 2);
  for (int i = 0; i < 4; ++i) ExpectFinished(50 * i, outputs[i]);
  EXPECT_EQ(device_->early_launches(), 3);
}

TEST_F(Pieces, TakeTurnsOnTwoStreamsAfterAPrefetch) {
  std::array<std::vector<uint8_t>, 2> outputs;
  backend_->Prefetch(zeros_);
  for (int i = 0; i < 2; ++i) Submit(128, 240'000, 50 * i, outputs[i]);
  for (int i = 0; i < 2; ++i) ExpectFinished(50 * i, outputs[i]);
  EXPECT_EQ(device_->early_launches(), 3);
}

TEST_F(Pieces, TwoBatchesInFlightOverlapUntilOneComesTwice) {
  std::array<std::vector<uint8_t>, 2> outputs;
  Submit(128, 240'000, 0, outputs[0]);
  int last_batch = 0;
  int step = 0;
  for (const auto [batch, early] : {std::array{1, 2}, {0, 2}, {1, 2}, {1, 0}, {0, 1}, {0, 0}}) {
    const bool spares = batch != std::exchange(last_batch, batch);
    const int before = device_->early_launches();
    if (++step != 3) backend_->Prefetch(zeros_);
    EXPECT_EQ(Submit(128, 240'000, 20 * step, outputs[step % 2], {batch, spares}), 2);
    EXPECT_EQ(device_->early_launches() - before, early);
    ExpectFinished(20 * (step - 1), outputs[1 - step % 2]);
  }
  ExpectFinished(20 * step, outputs[step % 2]);
}

TEST_F(Pieces, AStepThatSparesTheLastStillWaitsForTheOneBefore) {
  std::array<std::vector<uint8_t>, 3> outputs;
  for (int i = 0; i < 3; ++i) Submit(128, 240'000, 50 * i, outputs[i], {i % 2, i > 0});
  for (int i = 0; i < 3; ++i) ExpectFinished(50 * i, outputs[i]);
}

TEST_F(Pieces, AStepThatWronglyClaimsToSpareTheLastIsARace) {
  std::array<std::vector<uint8_t>, 2> outputs;
  for (int i = 0; i < 2; ++i) Submit(128, 240'000, 0, outputs[i], {0, i > 0});
  expects_races_ = true;
}

}  // namespace
}  // namespace mla
