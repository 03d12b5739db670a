// The accuracy bounds hold on data that breaks fast kernels.
#include <cmath>
#include <cstring>

#include "kernels/base/status_macros.h"
#include "kernels/rows/codec.h"
#include "kernels/rows/judge.h"
#include "tests/kernels/devices.h"
#include "tests/kernels/long_context.h"
#include "tests/kernels/problem.h"

namespace mla::test {
namespace {

class Accuracy : public DeviceTest {
 protected:
  static constexpr int kLength = 300;

  // Tests change these, and then call Holds.
  RowShape shape_ = kDefaultShape;
  std::vector<float> rows_ = Normal(kLength, 1);
  std::vector<float> query_ = Normal(16, 2);
  float softmax_scale_ = 0.135234f;

  float* Row(int row) { return &rows_[static_cast<size_t>(row) * shape_.key_width]; }

  // Starts afresh.
  void Reshape(RowShape shape) {
    shape_ = shape;
    rows_ = Normal(kLength, 1, 1, shape);
    query_ = Normal(16, 2, 1, shape);
    lifted_ = false;
  }

  // Our writer gives FlashMLA's rows scales that are powers of two, and other engines' do not. So
  // every second tile gets others.
  EncodedRows Encoded() const {
    EncodedRows rows = EncodeRows(format(), rows_, shape_);
    for (size_t i = 0; format() == KvFormat::kFlashMla && i < size_t{kLength} * 4; ++i) {
      if (i / 4 / 64 % 2 == 0) continue;
      uint8_t* at =
          &rows.data[i / 4 * kFlashMlaRows.data_bytes() + kFlashMlaScalesOffset + i % 4 * 4];
      const float scale = LoadF32(at) * (0.75f + static_cast<float>(i * 37 % 101) / 199);
      std::memcpy(at, &scale, sizeof(scale));
    }
    return rows;
  }

  Problem Make() const {
    return {.format = format(),
            .items = {{Encoded(), query_, {kLength}}},
            .softmax_scale = softmax_scale_,
            .shape = shape_};
  }

  // A count of queries that fills each of the device's kernels, and on a GPU two groups too.
  std::vector<int> Widths() const {
    if (device_->info().capabilities.asynchronous) return {16, 32, 64, 128};
    if (GetParam().kernels == "plain") return {16};
    return HasPrecisions() ? std::vector{16, 64, 128} : std::vector{16, 64};
  }

  // For long problems, which only a GPU can afford at every width.
  std::vector<int> LongWidths() const {
    return device_->info().capabilities.asynchronous ? Widths() : std::vector{Sized(4, 8, 0)};
  }

  // The precisions that could select a kernel of their own.
  std::vector<Precision> Precisions() const {
    using enum Precision;
    if (device_->info().capabilities.asynchronous) return {kDefault, kBf16, kFp8, kMxfp4};
    if (!HasPrecisions() || shape_ != kDefaultShape) return {kDefault};
    switch (format()) {
      case KvFormat::kBf16:
        return {kDefault, kBf16};
      case KvFormat::kFp8:
      case KvFormat::kMxfp4:
        return {kDefault, kFp8};
      case KvFormat::kFlashMla:
        return {kDefault};
    }
    return {};
  }

  // With a rounded query, no bound holds on such data. The answer must still be made of numbers.
  static ::testing::AssertionResult Keeps(Precision precision, const reference::Answer& actual,
                                          const reference::Answer& expected) {
    if (precision == Precision::kDefault) return IsAccurate(actual, expected);
    if (precision == Precision::kBf16)
      return IsAccurate(actual, expected, reference::kBf16QueryBound);
    const auto finite = [](double value) { return std::isfinite(value); };
    if (std::ranges::all_of(actual.output, finite) && std::ranges::all_of(actual.lse, finite)) {
      return ::testing::AssertionSuccess();
    }
    return ::testing::AssertionFailure() << "the answer is not finite";
  }

  // The same 16 heads, over and over.
  static Problem Widened(Problem problem, int heads) {
    const size_t width = problem.shape.key_width;
    for (Item& item : problem.items) {
      item.query.resize(heads * width);
      for (size_t i = 16 * width; i < item.query.size(); ++i) {
        item.query[i] = item.query[i - 16 * width];
      }
    }
    if (!problem.query_scales.empty()) problem.query_scales.resize(heads, 1);
    problem.heads = heads;
    return problem;
  }

  // With every kernel, in one pass and in three splits.
  ::testing::AssertionResult Holds(const Problem& narrow) {
    for (const int heads : Widths()) {
      Problem problem = Widened(narrow, heads);
      const reference::Answer expected = Expected(problem);
      for (const Precision precision : Precisions()) {
        for (const int splits : {1, 3}) {
          problem.precision = precision;
          problem.fixed_splits = splits;
          const absl::StatusOr<reference::Answer> actual = Solve(*device_, problem);
          if (!actual.ok()) return ::testing::AssertionFailure() << actual.status();
          ::testing::AssertionResult result = Keeps(precision, *actual, expected);
          if (!result) {
            return result << " (" << heads << " heads, " << splits << " splits, "
                          << NameOf(precision) << " precision)";
          }
        }
      }
    }
    return ::testing::AssertionSuccess();
  }
  ::testing::AssertionResult Holds() { return Holds(Make()); }

  // Gives `row` a score `gap` above the typical one, for every head, through a column that is
  // rotary if any is.
  void Lift(int row, float gap) {
    const int column = shape_.key_width - 6;
    for (int head = 0; head < 16; ++head) query_[head * shape_.key_width + column] = 16;
    if (!lifted_) {
      for (int other = 0; other < kLength; ++other) Row(other)[column] = 0;
    }
    lifted_ = true;
    Row(row)[column] = gap / 16 / softmax_scale_;
  }

  // Holds N(0,1) data to all that `precision` promises.
  absl::Status JudgeNormal(Precision precision, int heads, int length, float scale) {
    const Problem problem{
        format(), heads, {NormalItem(format(), length, heads, 1, 3)}, scale, precision};
    MLA_ASSIGN_OR_RETURN(const reference::Answer actual, Solve(*device_, problem));
    return reference::Judge(actual, Expected(problem), precision);
  }

 private:
  bool lifted_ = false;
};

TEST_P(Accuracy, FlatAndPeakedScores) {
  for (const float scale : {1e-4f, 1.0f / 24, 2.0f}) {
    softmax_scale_ = scale;
    EXPECT_TRUE(Holds()) << "scale " << scale;
  }
}

TEST_P(Accuracy, MaximumInTheLastPage) {
  Lift(kLength - 2, 60);
  Lift(kLength - 1, 59);
  EXPECT_TRUE(Holds());
}

// Slopes on either side of the point at which a kernel that rescales lazily has to.
TEST_P(Accuracy, ScoresThatKeepRisingOrFalling) {
  softmax_scale_ = 0.02f;
  for (const float slope : {0.05f, 0.12f, -0.5f}) {
    for (int row = 0; row < kLength; ++row) Lift(row, slope * row);
    EXPECT_TRUE(Holds()) << "slope " << slope;
  }
}

TEST_P(Accuracy, AllScoresFarBelowZero) {
  for (int row = 0; row < kLength; ++row) Lift(row, -300);
  EXPECT_TRUE(Holds());
}

// Every row has the same score, whose last place is worth far more than the logarithm of a split's
// rows. So the splits can be weighed only by their sums.
TEST_P(Accuracy, HugeScoresThatTie) {
  std::ranges::fill(query_, 0);
  for (int head = 0; head < 16; ++head)
    query_[head * kRowValues + 570] = head % 2 ? 0x1p24f : -0x1p24f;
  for (int row = 0; row < kLength; ++row) Row(row)[570] = 448;
  EXPECT_TRUE(Holds());
}

TEST_P(Accuracy, ASinkDoesNotSwallowALongContext) {
  const int cpu_rows = format() == KvFormat::kFp8 ? 1 << 20 : 1 << 18;  // The sums are alike.
  for (const int heads : LongWidths()) {
    Problem problem = SinkProblem(format(), heads, Sized(kLapRows + 1000, cpu_rows, 1 << 20));
    EXPECT_TRUE(SolvesAccurately(*device_, problem, kSinkBound)) << heads << " heads";
    if (!device_->info().capabilities.asynchronous) continue;
    problem.precision = Precision::kBf16;
    EXPECT_TRUE(SolvesAccurately(*device_, problem, reference::kBf16QueryBound))
        << heads << " heads";
  }
}

TEST_P(Accuracy, LapsOfUnevenWeight) {
  for (const int queries : LongWidths()) {
    Problem problem = UnevenLapsProblem(format(), queries / 2);
    for (problem.fixed_splits = 1; problem.fixed_splits <= Sized(1, 2, 2); ++problem.fixed_splits) {
      EXPECT_TRUE(SolvesAccurately(*device_, problem))
          << queries << " queries, " << problem.fixed_splits << " splits";
    }
  }
}

// The sink takes nearly all the weight and adds nothing, so the tiny weights are the whole answer.
TEST_P(Accuracy, SinkWithNoValue) {
  std::fill_n(Row(0), kLatentValues, 0);
  for (const float gap : {12, 35}) {
    Lift(0, gap);
    EXPECT_TRUE(Holds()) << "gap " << gap;
  }
}

TEST_P(Accuracy, OutlierColumns) {
  for (int row = 0; row < kLength; ++row) {
    Row(row)[7] *= 100;
    Row(row)[530] = 50 + Row(row)[530];
    Row(row)[300] /= 2000;
  }
  for (int head = 0; head < 16; ++head) {
    query_[head * kRowValues + 7] /= 100;
    query_[head * kRowValues + 300] *= 2000;
  }
  EXPECT_TRUE(Holds());
}

TEST_P(Accuracy, InputsScaledByLargePowersOfTwo) {
  const auto scale = [](std::vector<float> values, int exponent) {
    for (float& value : values) value = std::ldexp(value, exponent);
    return values;
  };
  const std::vector<float> rows = rows_;
  const std::vector<float> query = query_;
  for (const auto& [of_rows, of_query] : {std::pair{-20, -20}, {-20, 20}, {20, -20}, {20, 20}}) {
    rows_ = scale(rows, of_rows);
    query_ = scale(query, of_query);
    softmax_scale_ = std::ldexp(0.1f, -of_rows - of_query);
    EXPECT_TRUE(Holds()) << "rows 2^" << of_rows << ", query 2^" << of_query;
  }
  softmax_scale_ = 0.1f;  // Scores of about 2^40: the best row alone counts.
  EXPECT_TRUE(Holds());
}

TEST_P(Accuracy, RowsGroupsAndHeadsOfDifferentSizes) {
  for (size_t i = 0; i < rows_.size(); ++i) {
    const auto row = static_cast<int>(i / kRowValues);
    const auto group = static_cast<int>(i / kMxGroupValues);
    rows_[i] = row % 50 == 9 ? 0 : std::ldexp(rows_[i], -(row * 7 % 24) + group * 3 % 5);
  }
  for (size_t i = 0; i < query_.size(); ++i) {
    query_[i] = std::ldexp(query_[i], -2 * static_cast<int>(i / kRowValues));
  }
  std::fill_n(query_.begin() + kRowValues, kRowValues, 0);
  EXPECT_TRUE(Holds());
}

// A caller's own encoder may use every finite code, and fp8 scales of any sign.
TEST_P(Accuracy, CodesThatOurWriterWouldNotChoose) {
  Problem problem = Make();
  EncodedRows& rows = problem.items[0].rows;
  if (format() == KvFormat::kFp8) {
    for (size_t i = 0; i < rows.data.size(); ++i) {
      if (i / kRowValues % 2 == 0) rows.data[i] &= 0x87;  // Subnormals.
    }
    for (size_t row = 0; row < kLength; ++row) {
      const float scale = (row % 2 == 0 ? 97.0f : 0.0051f) * (static_cast<int>(row % 3) - 1.0f);
      std::memcpy(&rows.scales[row * sizeof(float)], &scale, sizeof(float));
    }
  } else if (format() == KvFormat::kMxfp4) {
    for (uint8_t& pair : rows.data) pair &= 0x99;  // Zeros and halves.
    for (size_t i = 0; i < rows.scales.size(); ++i) rows.scales[i] = i % 7 == 0 ? 0 : 127 + i % 3;
  } else if (format() == KvFormat::kFlashMla) {
    for (size_t group = 0; group < size_t{kLength} * kFlashMlaGroups; ++group) {
      uint8_t* row = &rows.data[group / 4 * kFlashMlaRows.data_bytes()];
      const bool subnormal = group % 5 < 2;
      for (size_t i = 0; subnormal && i < 128; ++i) row[group % 4 * 128 + i] &= 0x87;
      const float scale = (subnormal ? 97.0f : 0.0051f) * (static_cast<int>(group % 3) - 1.0f);
      std::memcpy(row + 512 + group % 4 * sizeof(float), &scale, sizeof(float));
    }
  } else {
    for (size_t i = 1; i < rows.data.size(); i += 6) rows.data[i] &= 0x80;  // Subnormals.
  }
  EXPECT_TRUE(Holds(problem));
}

// As in real models, the last columns are far larger than the rest. The parts of a row differ in
// size too, in ways that the query makes up for, so that every part counts in the scores.
TEST_P(Accuracy, PartsOfARowFarApartInSize) {
  if (format() != KvFormat::kFlashMla) GTEST_SKIP() << "only FlashMLA's rows have such parts";
  const auto exponent = [](size_t i) {
    return std::array{0, -9, 3, -14, 11}[i % kRowValues / 128];
  };
  for (size_t i = 0; i < rows_.size(); ++i) rows_[i] = std::ldexp(rows_[i], exponent(i));
  for (size_t i = 0; i < query_.size(); ++i) query_[i] = std::ldexp(query_[i], -exponent(i));
  EXPECT_TRUE(Holds());
}

TEST_P(Accuracy, QueryScales) {
  Problem problem = Make();
  for (int head = 0; head < 16; ++head) problem.query_scales.push_back(0.37f * (head - 5));
  EXPECT_TRUE(Holds(problem));
}

TEST_P(Accuracy, NanReachesItsOwnItemAndNoOther) {
  for (const int column : {3, 575}) {
    Row(200)[column] = NAN;
    Problem narrow = Make();
    Row(200)[column] = 0;
    narrow.items.push_back(NormalItem(format(), 70, 16, 1, 5));
    narrow.fixed_splits = column == 3 ? 1 : 3;
    for (const int heads : Widths()) {
      SCOPED_TRACE(::testing::Message() << heads << " heads, column " << column);
      Problem problem = Widened(narrow, heads);
      absl::StatusOr<reference::Answer> actual = Solve(*device_, problem);
      ASSERT_TRUE(actual.ok()) << actual.status();
      const auto second = actual->output.begin() + heads * kLatentValues;
      EXPECT_TRUE(
          std::all_of(actual->output.begin(), second, [](double x) { return std::isnan(x); }));
      actual->output.erase(actual->output.begin(), second);
      actual->lse.erase(actual->lse.begin(), actual->lse.begin() + heads);
      problem.items.erase(problem.items.begin());
      EXPECT_TRUE(IsAccurate(*actual, Expected(problem)));
    }
  }
}

TEST_P(Accuracy, OtherRowShapes) {
  for (const RowShape shape : std::span(kRowShapes).subspan(1)) {
    if (!HasShape(format(), shape)) {
      EXPECT_EQ(CheckHasShape("the width", shape, format()).message(),
                absl::StrCat("the width is ", shape.key_width, ", but flashmla rows are 576 wide"));
      continue;
    }
    SCOPED_TRACE(shape.key_width);
    Reshape(shape);
    for (size_t i = 0; i < rows_.size(); ++i) {
      rows_[i] = std::ldexp(rows_[i], static_cast<int>(i / kMxGroupValues * 5 % 7) - 3);
    }
    EXPECT_TRUE(Holds()) << "groups of uneven size, which make scores peaked";

    Reshape(shape);
    for (int row = 1; row < kLength; ++row) Lift(row, 0.05f * row - 35);
    std::fill_n(Row(0), shape.key_width, 0);
    EXPECT_TRUE(Holds()) << "scores that rise towards a sink with no value";
  }
}

TEST_P(Accuracy, CoarserPrecisionsKeepTheirBounds) {
  for (const int heads : {16, Sized(17, 32, 32), Sized(0, 0, 100)}) {
    if (heads == 0) continue;
    SCOPED_TRACE(::testing::Message() << heads << " heads");
    EXPECT_EQ(JudgeNormal(Precision::kFp8, heads, 1024, 1.0f / 24), absl::OkStatus());
    EXPECT_EQ(JudgeNormal(Precision::kMxfp4, heads, 1024, 1.0f / 24), absl::OkStatus());
    for (const float scale : {1.0f / 24, 0.135234f}) {
      EXPECT_EQ(JudgeNormal(Precision::kBf16, heads, Sized(200, 1024, 1024), scale),
                absl::OkStatus());
    }
  }
}

MLA_ON_EVERY_TARGET(Accuracy);

}  // namespace
}  // namespace mla::test
