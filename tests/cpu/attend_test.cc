// The edges of the CPU kernels' own tiling and conversions, on every kernel set that runs here and
// on emulations of the wide ones. What all backends promise is tested in tests/kernels.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>

#include "kernels/cpu/cpu_device.h"
#include "kernels/rows/codec.h"
#include "kernels/rows/host_rows.h"
#include "kernels/rows/names.h"
#include "kernels/rows/reference.h"
#include "tests/cpu/sets.h"
#include "tests/kernels/index_problem.h"
#include "tests/kernels/long_context.h"

namespace mla::cpu {
namespace {

// One item. Its cache is contiguous, or has pages of one row in reverse order.
struct Item {
  EncodedRows rows;
  std::vector<float> query;
  std::vector<int32_t> visible;
  int heads;
  bool scattered = false;
  int split_count = 1;
  float softmax_scale = 0.135f;
};

class CpuAttendTest : public testing::TestWithParam<std::tuple<std::string, KvFormat>> {
 protected:
  void SetUp() override {
    auto device = OpenSet(std::get<0>(GetParam()));
    if (absl::IsUnavailable(device.status())) GTEST_SKIP() << device.status().message();
    ASSERT_TRUE(device.ok()) << device.status();
    device_ = *std::move(device);
  }

  std::vector<float> Normal(int rows, float deviation = 1) {
    std::vector<float> values(rows * shape_.key_width);
    std::normal_distribution<float> normal(0, deviation);
    for (float& value : values) value = Bf16ToFloat(FloatToBf16(normal(random_)));
    return values;
  }

  Item RandomItem(int heads, std::vector<int32_t> visible) {
    return {EncodeRows(format_, Normal(std::ranges::max(visible)), shape_),
            Normal(heads * visible.size()), visible, heads};
  }

  reference::Answer Attend(const Item& item) {
    const int length = item.rows.data.size() / PackedLayout(format_, shape_).data_bytes();
    const int queries = item.heads * item.visible.size();
    EncodedRows cache = item.rows;
    std::vector<int32_t> table(length);
    for (int row = 0; item.scattered && row < length; ++row) {
      table[row] = length - 1 - row;
      for (const auto array : {&EncodedRows::data, &EncodedRows::scales}) {
        const size_t bytes = (cache.*array).size() / length;
        std::copy_n((item.rows.*array).data() + row * bytes, bytes,
                    (cache.*array).data() + table[row] * bytes);
      }
    }
    const KernelModel model =
        device_->Model(PackedLayout(format_, shape_), Precision::kDefault, queries);
    const PlanItem plan_item = {{}, length, queries};
    Plan plan;
    PlanFixedSplits({&plan_item, 1}, model, item.split_count, plan);

    std::vector<uint16_t> query(item.query.size()), output(queries * shape_.value_width, 0x7fc0);
    std::ranges::transform(item.query, query.begin(), FloatToBf16);
    std::vector<float> lse(queries, NAN);
    std::vector<float> scratch(ScratchBytes(shape_, plan) / sizeof(float), NAN);
    const AttendArgs args = {
        .cache = {cache.data.data(), cache.scales.data(), item.scattered ? table.data() : nullptr,
                  PackedLayout(format_, shape_)},
        .plan = {plan, plan.splits.data(), plan.merges.data(), scratch.data()},
        .query = query.data(),
        .visible = item.visible.data(),
        .output = output.data(),
        .lse = lse.data(),
        .heads = item.heads,
        .softmax_scale = item.softmax_scale};
    EXPECT_TRUE(device_->Attend({}, args).ok());
    reference::Answer answer = {std::vector<double>(output.size()), {lse.begin(), lse.end()}};
    std::ranges::transform(output, answer.output.begin(), Bf16ToFloat);
    return answer;
  }

  // Compares the first `tokens` query tokens with the reference.
  void ExpectRight(const Item& item, const reference::Answer& actual, size_t tokens) const {
    const auto rows = reference::Decode(item.rows.dtype, item.rows.data, item.rows.scales, shape_);
    const std::vector<double> query(item.query.begin(), item.query.end());
    for (size_t token = 0; token < tokens; ++token) {
      const size_t first = token * item.heads;
      const reference::Answer expected = reference::Attend(
          std::span(query).subspan(first * shape_.key_width, item.heads * shape_.key_width),
          std::span(rows).first(item.visible[token] * shape_.key_width), item.softmax_scale,
          shape_);
      const auto output = std::span(actual.output)
                              .subspan(first * shape_.value_width, item.heads * shape_.value_width);
      EXPECT_LE(reference::WorstQueryError(output, expected.output, shape_),
                reference::kDefaultBound)
          << item.heads << " heads over " << item.visible[token] << " rows";
      for (int head = 0; head < item.heads; ++head) {
        EXPECT_PRED2(reference::LseMatches, actual.lse[first + head], expected.lse[head]);
      }
    }
  }

  void Check(const Item& item) { ExpectRight(item, Attend(item), item.visible.size()); }

  const KvFormat format_ = std::get<1>(GetParam());
  RowShape shape_ = kDefaultShape;
  std::unique_ptr<Device> device_;
  std::mt19937 random_{1};
};

TEST_P(CpuAttendTest, OtherRowShapes) {
  for (const RowShape shape : std::span(kRowShapes).subspan(1)) {
    SCOPED_TRACE(shape.key_width);
    shape_ = shape;
    Check(RandomItem(17, {150, 0, 33}));
    Item item = RandomItem(3, {1, 200});
    item.scattered = true;
    item.split_count = 3;
    item.softmax_scale = 2;
    Check(item);
  }
}

TEST_P(CpuAttendTest, EitherSideOfEveryStripTileAndPanel) {
  for (const int length : {1, 2, 5, 7, 9, 31, 32, 33, 47, 49, 63, 64, 65, 127, 129, 257, 530}) {
    Item item = RandomItem(16, {length});
    item.scattered = length % 3 == 0 || length > 64;
    Check(item);
  }
  for (const int heads : {1, 3, 5, 8, 9, 13, 17, 33, 65, 128}) Check(RandomItem(heads, {35}));
}

TEST_P(CpuAttendTest, TokensOfOnePanelSeeDifferentRows) {
  for (const int split_count : {1, 3, 8}) {
    Item item = RandomItem(19, {140, 0, 1, 64, 65, 97, 140, 139});
    item.split_count = split_count;
    item.scattered = split_count == 3;
    Check(item);
  }
}

TEST_P(CpuAttendTest, ScaledAndPeakedInputs) {
  for (const float row_size : {0x1p-20f, 1.0f, 0x1p20f}) {
    for (const float query_size : {0x1p-20f, 8.0f, 0x1p20f}) {
      Item item = {EncodeRows(format_, Normal(150, row_size)), Normal(9, query_size), {150}, 9};
      item.split_count = 2;
      Check(item);
    }
  }
}

// Of 128 heads, some get weights under which the outliers all but cancel.
TEST_P(CpuAttendTest, OutlierColumnThatCancelsBetweenRows) {
  for (const float outlier : {10.0f, 30.0f, 1000.0f}) {
    for (const int length : {2, 100}) {
      std::vector<float> rows = Normal(length);
      for (int row = 0; row < length; ++row) {
        rows[row * kRowValues + 77] = row % 2 == 0 ? outlier : -outlier;
      }
      Item item = {EncodeRows(format_, rows), Normal(128, 0.1f), {length}, 128};
      for (int head = 0; head < 128; ++head) item.query[head * kRowValues + 77] = 0;
      Check(item);
    }
  }
}

TEST_P(CpuAttendTest, OutliersInJustTwoRowsOfALaterTile) {
  std::vector<float> rows = Normal(200);
  rows[150 * kRowValues + 77] = 4096;
  rows[171 * kRowValues + 77] = -4096;
  Item item = {EncodeRows(format_, rows), Normal(128, 0.02f), {200}, 128};
  for (int head = 0; head < 128; ++head) item.query[head * kRowValues + 77] = 0;
  Check(item);
}

TEST_P(CpuAttendTest, EveryFiniteCodeComesBackExactly) {
  Item item = RandomItem(1, {1});
  for (size_t i = 0; i < item.rows.data.size(); ++i) {
    const uint8_t code = i + i / 256;
    item.rows.data[i] = format_ == KvFormat::kBf16                              ? code % 32 + 0x30
                        : (code & 0x7f) == kFp8Nan && format_ == KvFormat::kFp8 ? 0
                                                                                : code;
  }
  std::iota(item.rows.scales.begin(), item.rows.scales.end(), 118);
  const float scale = -0.25f;
  if (format_ == KvFormat::kFp8) std::memcpy(item.rows.scales.data(), &scale, sizeof(scale));
  auto expected = reference::Decode(item.rows.dtype, item.rows.data, item.rows.scales);
  expected.resize(kLatentValues);
  EXPECT_EQ(Attend(item).output, expected);
}

// Just below a power of two, half of a bf16's last place is as small as it gets.
TEST_P(CpuAttendTest, EqualValuesComeBackExactlyWhateverTheWeights) {
  const float value = format_ == KvFormat::kMxfp4 ? 6 : 1.9921875f;
  std::vector<float> rows = Normal(3, 0.3f);
  for (int row = 0; row < 3; ++row) std::fill_n(&rows[row * kRowValues], kLatentValues, value);
  const Item item = {EncodeRows(format_, rows), Normal(128), {3}, 128};
  EXPECT_EQ(Attend(item).output, std::vector<double>(128 * kLatentValues, value));
}

TEST_P(CpuAttendTest, RowsOfZerosStillCount) {
  std::vector<float> rows = Normal(40);
  std::fill_n(rows.begin(), 39 * kRowValues, 0);
  Check({EncodeRows(format_, rows), Normal(16), {40}, 16});
}

TEST_P(CpuAttendTest, NanReachesExactlyTheTokensThatSeeIt) {
  for (const int column : {0, 301, 575}) {
    Item item = RandomItem(3, {41, 42, 100});
    item.split_count = 1 + column % 2;
    uint8_t* data = &item.rows.data[41 * DataBytes(format_)];
    if (format_ == KvFormat::kBf16) std::memset(data + 2 * column, 0xff, 2);
    if (format_ == KvFormat::kFp8) data[column] = kFp8Nan | (column % 2) << 7;
    if (format_ == KvFormat::kMxfp4) {
      item.rows.scales[41 * kMxGroups + column / kMxGroupValues] = kE8m0Nan;
    }
    const reference::Answer answer = Attend(item);
    ExpectRight(item, answer, /*tokens=*/1);
    const auto is_nan = [](double value) { return std::isnan(value); };
    EXPECT_EQ(std::ranges::count_if(answer.output, is_nan), 6 * kLatentValues);
    EXPECT_EQ(std::ranges::count_if(answer.lse, is_nan), 6);
  }
}

// Every second row is hidden from one token, and a run that holds a NaN from the other.
TEST_P(CpuAttendTest, AHiddenRowLeavesNoTraceEvenAsNan) {
  std::vector<float> rows = Normal(150);
  rows[140 * kRowValues + 7] = NAN;
  for (const int heads : {3, 20}) {
    const test::Item item = {.rows = EncodeRows(format_, rows),
                             .query = Normal(3 * heads),
                             .visible = {150, 149, 3},
                             .hidden = {0xaaaa'aaaa'aaaa'aaaa, 0xff'ffff'fff0, 0b111}};
    EXPECT_TRUE(test::SolvesAccurately(*device_, {format_, heads, {item}})) << heads << " heads";
  }
}

// With large pages, bf16 rows are multiplied where they lie; with small ones, they are copied.
TEST_P(CpuAttendTest, BitsDoNotDependOnThePageSize) {
  test::Problem problem = {format_, 16, {test::NormalItem(format_, 150, 16, 1, 1)}};
  problem.output_type = OutputType::kF32;
  const reference::Answer on_large_pages = *test::Solve(*device_, problem);
  problem.page_tokens = 2;
  EXPECT_TRUE(test::Solve(*device_, problem)->output == on_large_pages.output);
}

// The sets that this machine has meet a million rows in tests/kernels. For the others, this is as
// many as their emulation affords.
TEST(EmulatedSets, ASinkDoesNotSwallowALongContext) {
  const test::Problem problem = test::SinkProblem(KvFormat::kFp8, 8, 1 << 18);
  for (const KernelSet* set : kEmulatedSets) {
    EXPECT_TRUE(test::SolvesAccurately(**OpenDeviceWith(*set, 1), problem, test::kSinkBound))
        << set->name;
  }
}

TEST(EmulatedSets, ChooseTheBestRows) {
  for (const KernelSet* set : kEmulatedSets) {
    for (const int heads : {1, 17, 64}) {
      test::IndexProblem problem = test::WholeKeys(heads, 30, {300, 31, 65});
      problem.keys.data[100] = kFp8Nan;
      EXPECT_EQ(test::Choose(**OpenDeviceWith(*set, 2), problem), absl::OkStatus())
          << set->name << ", " << heads << " heads";
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, CpuAttendTest,
                         testing::Combine(testing::ValuesIn(NativeAndEmulatedSets()),
                                          testing::Values(KvFormat::kBf16, KvFormat::kFp8,
                                                          KvFormat::kMxfp4)),
                         [](const auto& info) {
                           std::string name = std::get<0>(info.param);
                           std::ranges::replace(name, '-', '_');
                           return name + "_" + NameOf(std::get<1>(info.param));
                         });

}  // namespace
}  // namespace mla::cpu
