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

  void TearDown() override { EXPECT_EQ(device_->races(), 0); }

  // Item i writes one row that holds `first` + i, and sees only that. Returns the launches.
  int Submit(int heads, int64_t work, int first, std::vector<uint8_t>& output) {
    const size_t item_bytes = heads * kDefaultShape.output_bytes(OutputType::kBf16);
    output.assign(kItems * item_bytes, 0xff);
    const size_t query_bytes = heads * kDefaultShape.query_bytes();
    std::vector<EncodedRows> rows(kItems);
    Step step = {
        .visible = std::vector(kItems, 1), .work = work, .heads = heads, .softmax_scale = 1};
    for (int i = 0; i < kItems; ++i) {
      rows[i] = EncodeRows(KvFormat::kBf16, std::vector(kRowValues, static_cast<float>(first + i)));
      step.table_updates.push_back({i, i});
      step.writes.push_back({{i, 0}, 0, 1, {.data = std::span(rows[i].data)}});
      step.items.push_back({.where = {i, 0},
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
  const DeviceFaults counter_ = {.before = [this](std::string_view call) {
    launches_ += call == "Attend";
    return absl::OkStatus();
  }};
  StreamedDevice* const device_ =
      new StreamedDevice(OpenDevice({.backend = "cpu", .cpu_threads = 1}).value(), counter_);
  const std::unique_ptr<Backend> backend_ =
      CreateBackend(std::unique_ptr<Device>(device_), {KvFormat::kBf16, 1, 1, kItems, kItems})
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
  EXPECT_EQ(device_->second_stream_launches(), 2);
}

TEST_F(Pieces, TakeTurnsOnTwoStreamsAfterAPrefetch) {
  std::array<std::vector<uint8_t>, 2> outputs;
  backend_->Prefetch(zeros_);
  for (int i = 0; i < 2; ++i) Submit(128, 240'000, 50 * i, outputs[i]);
  for (int i = 0; i < 2; ++i) ExpectFinished(50 * i, outputs[i]);
  EXPECT_EQ(device_->second_stream_launches(), 2);
}

}  // namespace
}  // namespace mla
