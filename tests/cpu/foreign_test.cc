// Rows that bf16 cannot hold, on every kernel set. tests/c_api/package has pages, lists and masks.
#include <gtest/gtest.h>

#include <cmath>
#include <cstring>
#include <random>

#include "kernels/rows/host_rows.h"
#include "tests/cpu/sets.h"
#include "tests/kernels/problem.h"

namespace mla::cpu {
namespace {

class ForeignCacheTest : public testing::TestWithParam<std::string> {
 protected:
  static constexpr int kRows = 100;
  static constexpr int kQueries = 70;  // More than one group of the set that stands in for AMX.
  static constexpr float kScale = 0.135f;
  // Float32 alone. Rounding either the rows or the queries to bf16 costs over 0.001.
  static constexpr double kBound = 1e-4;

  void SetUp() override {
    auto device = OpenSet(GetParam());
    if (absl::IsUnavailable(device.status())) GTEST_SKIP() << device.status().message();
    device_ = std::move(device).value();
  }

  // Finite, below 2, of either sign, and now and then subnormal.
  std::vector<uint8_t> RandomF16(int rows) {
    std::vector<uint8_t> bytes(rows * kRowValues * 2);
    for (size_t i = 0; i < bytes.size(); ++i) bytes[i] = random_() & (i % 2 == 0 ? 0xff : 0xbf);
    return bytes;
  }

  reference::Answer Attend(ForeignCache foreign, std::vector<uint8_t>& rows,
                           const std::vector<uint8_t>& query, int splits) {
    const RowLayout layout = foreign == ForeignCache::kF16 ? kBf16Rows : kFlashMlaRows;
    const PlanItem item = {{}, kRows, kQueries};
    Plan plan;
    PlanFixedSplits({&item, 1}, device_->Model(layout, Precision::kDefault, kQueries), splits,
                    plan);
    std::vector<float> scratch(ScratchBytes(layout, plan) / sizeof(float), NAN);
    std::vector<float> output(kQueries * kLatentValues), lse(kQueries);
    const AttendArgs args = {.cache = {.rows = rows.data(), .layout = layout},
                             .plan = {plan, plan.splits.data(), plan.merges.data(), scratch.data()},
                             .query = reinterpret_cast<const uint16_t*>(query.data()),
                             .visible = &kRows,
                             .output = output.data(),
                             .lse = lse.data(),
                             .output_type = OutputType::kF32,
                             .heads = kQueries,
                             .softmax_scale = kScale};
    EXPECT_EQ(device_->AttendForeign({}, args, foreign), absl::OkStatus());
    return {{output.begin(), output.end()}, {lse.begin(), lse.end()}};
  }

  // Then byte `nan_at` of the last row becomes 0xff, which must spoil every output.
  void Check(ForeignCache foreign, std::vector<uint8_t> rows, const std::vector<double>& values,
             DType query_dtype, const std::vector<uint8_t>& query, int nan_at) {
    const auto expected = reference::Attend(reference::Decode(query_dtype, query), values, kScale);
    for (const int splits : {1, 2}) {
      EXPECT_TRUE(test::IsAccurate(Attend(foreign, rows, query, splits), expected, kBound));
    }
    rows[rows.size() / kRows * (kRows - 1) + nan_at] = 0xff;
    EXPECT_TRUE(std::ranges::all_of(Attend(foreign, rows, query, 1).output,
                                    [](double value) { return std::isnan(value); }));
  }

  std::unique_ptr<Device> device_;
  std::mt19937 random_{1};
};

TEST_P(ForeignCacheTest, Float16IsNotRounded) {
  const std::vector<uint8_t> rows = RandomF16(kRows);
  Check(ForeignCache::kF16, rows, reference::Decode(DType::kF16, rows), DType::kF16,
        RandomF16(kQueries), /*nan_at=*/1101);
}

// Every group of every row has a scale of its own, which is no power of two.
TEST_P(ForeignCacheTest, FlashMlasRowsAreNotRounded) {
  const std::vector<uint8_t> rows = EncodeRows(KvFormat::kFlashMla, test::Normal(kRows, 1)).data;
  Check(ForeignCache::kNone, rows, reference::Decode(DType::kFlashMla, rows), DType::kBf16,
        EncodeRows(KvFormat::kBf16, test::Normal(kQueries, kRows)).data, /*nan_at=*/511);
}

INSTANTIATE_TEST_SUITE_P(, ForeignCacheTest, testing::ValuesIn(NativeAndEmulatedSets()),
                         [](const auto& info) {
                           std::string name = info.param;
                           std::ranges::replace(name, '-', '_');
                           return name;
                         });

}  // namespace
}  // namespace mla::cpu
