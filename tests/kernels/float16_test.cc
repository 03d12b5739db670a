// Float16 rows under float16 queries, on each device that reads them.
#include <cmath>

#include "kernels/self_test.h"
#include "tests/kernels/devices.h"
#include "tests/kernels/long_context.h"
#include "tests/kernels/problem.h"

namespace mla::test {
namespace {

class Float16 : public DeviceTest {
 protected:
  // Counts that select each of the device's kernels.
  static std::vector<int> HeadCounts() {
    if (!HasPrecisions()) return {5};
    return GetParam().backend == "cuda" ? std::vector{5, 17, 33, 65} : std::vector{5, 17, 65};
  }

  // One item whose first row scores `gap` above the others, and has values of size `sink`.
  static Problem WithSink(int heads, float gap, float sink, float others) {
    constexpr int kRows = 150;
    constexpr int kColumn = kRowValues - 1;
    std::vector<float> rows = Normal(kRows, 1, others);
    const std::vector<float> first = Normal(1, 2, sink);
    std::ranges::copy(first, rows.begin());
    std::vector<float> query = Normal(heads, 3, 0.1f / std::max(others, sink));
    for (int row = 0; row < kRows; ++row) rows[row * kRowValues + kColumn] = row == 0 ? gap : 0;
    for (int head = 0; head < heads; ++head) query[head * kRowValues + kColumn] = 8;
    return {.format = KvFormat::kBf16,
            .heads = heads,
            .items = {{EncodeF16(rows), query, {kRows}}},
            .softmax_scale = 0.125f,
            .foreign = ForeignCache::kF16,
            .fixed_splits = 1};
  }
};

// Weights of 11 bits cost about 0.0002. Rounding the rows or the queries to bf16 costs over 0.001.
TEST_P(Float16, NeitherRowsNorQueriesAreRounded) {
  for (const int heads : HeadCounts()) {
    Problem problem = {.format = format(), .heads = heads, .output_type = OutputType::kF32};
    for (const int rows : {Sized(70, 300, 3000), 0, 3}) {
      problem.items.push_back(NormalItem(format(), rows, heads, 1, rows));
    }
    for (const auto& [page_tokens, splits] : {std::pair{64, 1}, {1, 2}}) {
      problem.page_tokens = page_tokens;
      problem.fixed_splits = splits;
      EXPECT_TRUE(SolvesAccurately(*device_, InFloat16(problem), 0.0007))
          << heads << " heads, pages of " << page_tokens;
    }
  }
}

TEST_P(Float16, EveryRowShapeWithSeveralTokens) {
  for (const RowShape shape : kRowShapes) {
    const Problem problem = {.format = format(),
                             .heads = 6,
                             .items = {NormalItem(format(), 66, 6, 3, 1, shape)},
                             .shape = shape};
    EXPECT_TRUE(SolvesAccurately(*device_, InFloat16(problem))) << shape.key_width;
  }
}

// The other rows' weights would vanish in a float16 beside the sink's, yet they are most of the
// answer.
TEST_P(Float16, ASinkWithLittleOrNoValue) {
  for (const int heads : HeadCounts()) {
    EXPECT_TRUE(SolvesAccurately(*device_, WithSink(heads, 35, 0, 1))) << heads << " heads";
    EXPECT_TRUE(SolvesAccurately(*device_, WithSink(heads, 17, 1e-6f, 1))) << heads << " heads";
    EXPECT_TRUE(SolvesAccurately(*device_, WithSink(heads, 14, 0.1f, 8000))) << heads << " heads";
  }
}

TEST_P(Float16, SubnormalRows) {
  for (const int heads : HeadCounts()) {
    EXPECT_TRUE(SolvesAccurately(*device_, WithSink(heads, 1, 2e-5f, 2e-5f))) << heads << " heads";
  }
}

TEST_P(Float16, ASinkDoesNotSwallowALongContext) {
  const int rows = Sized(kLapRows + 1000, kLapRows + 1000, 1 << 20);
  EXPECT_TRUE(SolvesAccurately(*device_, InFloat16(SinkProblem(format(), 2, rows)), kSinkBound));
}

TEST_P(Float16, NanReachesEveryOutput) {
  for (const int heads : HeadCounts()) {
    Problem problem = InFloat16({format(), heads, {NormalItem(format(), 40, heads, 1, 1)}});
    problem.items[0].rows.data[35 * kBf16Rows.data_bytes() + 1101] = 0xff;
    const absl::StatusOr<reference::Answer> actual = Solve(*device_, problem);
    ASSERT_TRUE(actual.ok()) << actual.status();
    EXPECT_TRUE(std::ranges::all_of(actual->output, [](double x) { return std::isnan(x); }));
  }
}

TEST_P(Float16, TheSelfTestPasses) {
  EXPECT_EQ(SelfTest(*device_, kBf16Rows.Paged(64), ForeignCache::kF16), absl::OkStatus());
}

INSTANTIATE_TEST_SUITE_P(On, Float16, testing::ValuesIn(TargetsOf(KvFormat::kBf16)),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace mla::test
